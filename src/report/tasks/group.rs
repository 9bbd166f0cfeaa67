//! Tasks as a report shows them: those of one kind together.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use super::{Task, Tasks};
use crate::base::{Count, Escaped, Size, sort_by_key};
use crate::report::live_graph::LiveGraph;
use crate::report::path::describe;
use crate::scan::ScanError;
use crate::symbols::{Frame, Stack, Stacks};
use crate::trend::Course;

/// Async tasks that were spawned at one line, and wait at one place.
///
/// It displays as in a report; that wording may improve between releases.
#[derive(Clone, Debug)]
pub struct TaskGroup {
    count: usize,
    bytes: usize,
    is_stuck: bool,
    spawned_at: Option<Frame>,
    awaits: Vec<Frame>,
    waits_on: Option<String>,
    /// That of its count, in a live report after the first.
    pub(crate) course: Option<Course>,
}

/// Why [`stuck_tasks`](crate::stuck_tasks) cannot say that no task is stuck.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotExamined(&'static str);

impl NotExamined {
    pub(crate) const NO_RUNTIME: Self = Self("the program's symbols show no tokio");
    pub(crate) const OTHER_RUNTIME: Self = Self("the program has a runtime other than tokio");
    pub(crate) const NO_TYPES: Self = Self("types are turned off, or could not be read");
    pub(crate) const UNREADABLE: Self = Self(
        "their layout could not be read; that needs tokio 1.x, a stack for each block, and `debug = true` in the profile",
    );

    pub(crate) fn reason(self) -> &'static str {
        self.0
    }

    pub(crate) fn for_lack_of_scan(error: ScanError) -> Self {
        Self(error.reason())
    }
}

impl fmt::Display for NotExamined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tasks were not examined: {}", self.0)
    }
}

impl std::error::Error for NotExamined {}

#[derive(Clone, Debug, Default)]
pub struct TaskList {
    /// Stuck ones come first, and then the most numerous.
    pub groups: Vec<TaskGroup>,
    pub gap: Option<NotExamined>,
}

impl TaskList {
    /// A gap, unless nothing suggests that the program has any task.
    pub fn notable_gap(&self) -> Option<NotExamined> {
        self.gap.filter(|gap| ![NotExamined::NO_RUNTIME, NotExamined::NO_TYPES].contains(gap))
    }
}

impl Task {
    /// The user's own line in the stack of its block, or else the first outside the runtime.
    pub fn spawned_at<'a>(&self, stack: &'a Stack) -> Option<&'a Frame> {
        let is_outside =
            |it: &&Frame| !it.is_std() && it.crate_name() != Some(self.runtime.crate_name);
        stack.users_frame().or_else(|| stack.shown().find(is_outside))
    }
}

impl Tasks {
    /// The tasks whose nodes are `chosen`. `retained` has the bytes that each node keeps alive.
    pub fn list(
        live: &mut LiveGraph<'_>,
        retained: &[usize],
        chosen: impl Fn(usize) -> bool,
    ) -> TaskList {
        let mut kinds = BTreeMap::new();
        for (&node, task) in live.tasks.all.iter().filter(|it| chosen(*it.0)) {
            let (_, count, bytes) = kinds
                .entry((live.stack_id(node), &task.chain, task.is_stuck))
                .or_insert((task, 0, 0));
            (*count, *bytes) = (*count + 1, *bytes + retained[node]);
        }
        let stacks = Stacks::resolve(live.may_allocate, kinds.keys().map(|key| key.0));
        let mut groups = BTreeMap::new();
        for ((stack, chain, is_stuck), (task, count, bytes)) in kinds {
            let (awaits, waits_on) =
                live.typer.types.as_mut().map(|types| types.describe(chain)).unwrap_or_default();
            let spawned_at = task.spawned_at(stacks.get(stack)).cloned();
            let group = TaskGroup {
                count: 0,
                bytes: 0,
                is_stuck,
                spawned_at,
                awaits,
                waits_on,
                course: None,
            };
            let group = groups.entry(group.kind()).or_insert(group);
            (group.count, group.bytes) = (group.count + count, group.bytes + bytes);
        }
        let mut groups = Vec::from_iter(groups.into_values());
        sort_by_key(&mut groups, |it| Reverse((it.is_stuck, it.count)));
        TaskList { groups, gap: live.tasks.gap }
    }
}

impl TaskGroup {
    /// It is the same in the next report.
    pub(crate) fn kind(&self) -> String {
        let lines = Vec::from_iter(
            self.spawned_at.iter().chain(&self.awaits).map(|it| (it.file(), it.line())),
        );
        format!("{:?}", (self.is_stuck, lines, &self.waits_on))
    }

    /// How many tasks it stands for.
    #[must_use]
    pub fn count(&self) -> usize {
        self.count
    }

    /// The bytes that only they keep alive, with their own.
    #[must_use]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether nothing could ever wake them. They could still be aborted.
    #[must_use]
    pub fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    /// The async function that they run, or the function that has their async block.
    #[must_use]
    pub fn function(&self) -> Option<&str> {
        self.awaits.first()?.function()
    }

    /// The call that spawned them.
    #[must_use]
    pub fn spawned_at(&self) -> Option<&Frame> {
        self.spawned_at.as_ref()
    }

    /// The `.await`s at which they wait, outermost first. Tasks that are running have none.
    #[must_use]
    pub fn awaits(&self) -> &[Frame] {
        &self.awaits
    }

    /// The library's function or future that the program's own code awaits.
    #[must_use]
    pub fn waits_on(&self) -> Option<&str> {
        let after_users =
            self.awaits.iter().rposition(Frame::is_users).map_or(self.awaits.len(), |at| at + 1);
        self.awaits.get(after_users).and_then(Frame::function).or(self.waits_on.as_deref())
    }
}

impl fmt::Display for TaskGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_AWAITS: usize = 4;
        write!(f, "{}", Count(self.count, "task"))?;
        self.function().iter().try_for_each(|name| write!(f, " of {}", Escaped(name)))?;
        write!(
            f,
            "{} ({})",
            if self.is_stuck { " can never be woken" } else { "" },
            Size(self.bytes)
        )?;
        self.course
            .iter()
            .filter(|it| it.has_grown())
            .try_for_each(|it| write!(f, ", {:+} since the first report", it.since_first))?;
        let has_users = self.awaits.iter().any(Frame::is_users);
        let mut awaits =
            self.awaits.iter().rev().filter(|it| it.is_users() || !has_users).take(MAX_AWAITS);
        match (awaits.next(), self.waits_on()) {
            (Some(innermost), _) => write!(f, "\n     waits in {}", describe(innermost))?,
            (None, Some(_)) => write!(f, "\n     waits")?,
            (None, None) => write!(f, "\n     is running, or about to")?,
        }
        self.waits_on().iter().try_for_each(|name| write!(f, " on {}", Escaped(name)))?;
        awaits.try_for_each(|it| write!(f, "\n     awaited by {}", describe(it)))?;
        self.spawned_at.iter().try_for_each(|it| write!(f, "\n     spawned by {}", describe(it)))
    }
}
