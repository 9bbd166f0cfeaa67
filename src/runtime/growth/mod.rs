//! Runs a growth check: it reads the levels after each round, until it has a verdict.

mod gauges;
mod trial;

use std::time::Duration;

use gauges::Gauges;
use trial::{Outcome, Trial};

use crate::base::notice;
use crate::report::{self, GrowthReport, Item, Resource, Rising, Suspects};
use crate::scan::ScanError;
use crate::sys::{self, RootFrame};
use crate::thread::{self, MayAllocate};
use crate::trend::{Rise, Schedule};
use crate::{config, stack};

/// Before any blame, queues get this long to drain, and longer while they do.
const REST: Duration = Duration::from_millis(500);
const MAX_RESTS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub schedule: Schedule,
    pub allowed_bytes: f64,
}

enum Phase {
    Watching,
    /// Something rises, and has had its rest. A few more rounds let it clean up what has expired.
    Rested {
        until: u64,
    },
    OnTrial(Trial),
}

pub struct Judge {
    settings: Settings,
    round: u64,
    gauges: Gauges,
    phase: Phase,
    /// The descriptors and mappings that a trial has found to be the rounds' own.
    guilty: Vec<Item>,
}

impl GrowthReport {
    fn without_verdict(error: ScanError) -> Self {
        report::notice_incomplete(error);
        Self { gap: Some((error.reason(), error.fails())), ..Self::default() }
    }
}

impl Judge {
    /// Fails with the report, if no round could change that.
    pub fn begin(settings: Settings) -> Result<Box<Self>, Box<GrowthReport>> {
        let local = thread::local();
        local.busy(|_| local.register());
        thread::internally(|may_allocate| {
            let gap = super::why_not_exact()
                .or((!config::options().detect_leaks).then_some(ScanError::TurnedOff));
            let gauges = gap.map_or_else(|| Gauges::start(may_allocate), Err);
            let gauges = gauges.map_err(|error| Box::new(GrowthReport::without_verdict(error)))?;
            Ok(Box::new(Self {
                settings,
                round: 0,
                gauges,
                phase: Phase::Watching,
                guilty: Vec::new(),
            }))
        })
    }

    /// Gives the report once there is a verdict.
    pub fn after_round(&mut self, roots: RootFrame) -> Option<GrowthReport> {
        self.round += 1;
        let verdict = thread::internally(|may_allocate| self.judge(may_allocate, roots));
        let report = verdict.unwrap_or_else(|error| Some(GrowthReport::without_verdict(error)))?;
        Some(GrowthReport { rounds: self.round, ..report })
    }

    fn judge(
        &mut self,
        may_allocate: &MayAllocate,
        roots: RootFrame,
    ) -> Result<Option<GrowthReport>, ScanError> {
        let (round, schedule) = (self.round, self.settings.schedule);
        let changes = self.gauges.read_heap(round)?;
        let was_on_trial = matches!(self.phase, Phase::OnTrial(_));
        let is_due = match &mut self.phase {
            Phase::OnTrial(trial) => {
                match trial.after_round(may_allocate, changes) {
                    Outcome::Undecided => {}
                    Outcome::Guilty(items) => self.end_trial(items),
                    Outcome::Unknown => {
                        notice(format_args!(
                            "descriptors or mappings kept rising, but other threads may have caused that; run this test alone"
                        ));
                        self.end_trial(Vec::new());
                    }
                }
                !matches!(self.phase, Phase::OnTrial(_))
            }
            Phase::Rested { until } => round >= *until,
            Phase::Watching => false,
        };
        if !is_due && !schedule.looks_at(round) {
            return Ok(None);
        }
        if !matches!(self.phase, Phase::OnTrial(_)) {
            trial::wait_for_others();
        }
        self.gauges.read_others(may_allocate, round)?;
        if is_due {
            self.phase = Phase::Watching;
            // The heap may have begun to rise only since the last look, and a trial takes many rounds.
            self.leave_out_excused(may_allocate)?;
            if was_on_trial && self.heap_rise().is_some() {
                self.rest()?;
            } else if let Some(report) = self.blame(may_allocate, roots) {
                return Ok(Some(report));
            }
        }
        if !matches!(self.phase, Phase::Watching) {
            return Ok(None);
        }
        let may_blame = round >= schedule.horizon
            || (round >= Schedule::LEAST / 2 && self.gauges.are_near_a_limit());
        if may_blame && round <= schedule.most && self.has_suspects(may_allocate)? {
            self.rest()?;
            return Ok(None);
        }
        let is_over =
            round >= schedule.most || (round >= schedule.earliest_pass && !self.is_undecided());
        Ok(is_over.then(GrowthReport::default))
    }

    fn is_undecided(&self) -> bool {
        let (round, Settings { schedule, allowed_bytes }) = (self.round, &self.settings);
        let is_allowed = round >= schedule.horizon
            && *allowed_bytes > 0.0
            && self.gauges.heap.total.rate(round) <= *allowed_bytes;
        (!is_allowed && self.gauges.heap.is_undecided(round, schedule))
            || self.gauges.others.iter().any(|it| it.is_undecided(round, schedule))
    }

    fn heap_rise(&self) -> Option<Rise<stack::StackId>> {
        let rise = self.gauges.heap.rise(self.round, self.settings.schedule.horizon);
        rise.filter(|it| it.rate > self.settings.allowed_bytes)
    }

    fn rise_of(&self, resource: Resource) -> Option<Rise<usize>> {
        self.gauges.others[resource as usize].rise(self.round, self.settings.schedule.horizon)
    }

    fn leave_out_excused(&mut self, may_allocate: &MayAllocate) -> Result<(), ScanError> {
        if self.heap_rise().is_some() {
            let excused = report::excused_stacks(may_allocate, self.gauges.heap.keys().collect())?;
            self.gauges.heap.leave_out(excused);
        }
        Ok(())
    }

    fn has_suspects(&mut self, may_allocate: &MayAllocate) -> Result<bool, ScanError> {
        self.leave_out_excused(may_allocate)?;
        Ok(self.heap_rise().is_some() || Resource::ALL.iter().any(|&it| self.rise_of(it).is_some()))
    }

    fn rest(&mut self) -> Result<(), ScanError> {
        for rests in 1..=MAX_RESTS {
            let before = self.gauges.heap.total.level();
            sys::sleep(REST);
            self.gauges.read_heap(self.round)?;
            if rests > 1 && self.gauges.heap.total.level() >= before {
                break;
            }
        }
        self.phase = Phase::Rested { until: self.round + (self.round / 16).clamp(1, 64) };
        Ok(())
    }

    /// Those suspects that are not `guilty` are left out from now on.
    fn end_trial(&mut self, guilty: Vec<Item>) {
        for (place, item) in self.suspects_of_a_trial() {
            if !guilty.contains(&item) {
                self.gauges.others[item.resource() as usize].leave_out([place]);
            }
        }
        (self.phase, self.guilty) = (Phase::Watching, guilty);
    }

    fn suspects_of_a_trial(&self) -> Vec<(usize, Item)> {
        // Threads have stacks, and an inner allocator has mappings.
        let is_explained = self.heap_rise().is_some() || self.rise_of(Resource::Threads).is_some();
        let rises = [
            self.rise_of(Resource::Descriptors),
            self.rise_of(Resource::Mappings).filter(|_| !is_explained),
        ];
        rises
            .into_iter()
            .flatten()
            .flat_map(|it| it.parts)
            .map(|(place, _)| (place, self.gauges.items[place].clone()))
            .collect()
    }

    /// Gives `None` if nothing is to blame, or if a trial has to come first.
    fn blame(&mut self, may_allocate: &MayAllocate, roots: RootFrame) -> Option<GrowthReport> {
        let (round, head) = (self.round, self.gauges.head);
        let suspects = Vec::from_iter(self.suspects_of_a_trial().into_iter().map(|it| it.1));
        if self.guilty.is_empty() && !suspects.is_empty() {
            self.phase =
                Phase::OnTrial(Trial::begin(may_allocate, head, suspects, (round / 16).max(2)));
            return None;
        }
        let mut report = GrowthReport::default();
        while let Some(Rise { rate, parts }) = self.heap_rise() {
            let suspects = Suspects { stacks: parts, head, epoch: self.gauges.epoch };
            match super::with_snapshot(roots, |may_allocate, snapshot| {
                suspects.blame(may_allocate, snapshot)
            }) {
                Ok(blame) => {
                    (report.rises, report.blame) =
                        (vec![Rising::new(None, rate, &self.gauges.heap.total, round)], blame);
                    break;
                }
                Err(excused) => self.gauges.heap.leave_out(excused),
            }
        }
        for resource in Resource::ALL {
            let Some(Rise { rate, parts }) = self.rise_of(resource) else { continue };
            let Gauges { items, first, last, others, .. } = &self.gauges;
            let items = parts
                .iter()
                .map(|it| &items[it.0])
                .filter(|it| resource == Resource::Threads || self.guilty.contains(it));
            let mut rising =
                Rising::new(Some(resource), rate, &others[resource as usize].total, round);
            rising.what.extend(items.take(2).map(|item| last.describe(may_allocate, item, first)));
            report.rises.extend((!rising.what.is_empty()).then_some(rising));
        }
        report.grows().then_some(report)
    }
}
