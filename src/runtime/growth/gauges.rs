//! The levels that a growth check reads.

use crate::base::HashMap;
use crate::heap::Ledger;
use crate::report::{Census, Item, Resource};
use crate::scan::ScanError;
use crate::stack::StackId;
use crate::sys::{self, resources};
use crate::thread::{self, MayAllocate};
use crate::trend::Sum;

pub struct Gauges {
    /// The thread whose family they answer for, and the epoch at which they began.
    pub head: u32,
    pub epoch: u64,
    ledger: Ledger,
    pub heap: Sum<StackId>,
    /// For each resource, by place in `items`.
    pub others: [Sum<usize>; 3],
    pub items: Vec<Item>,
    places: HashMap<Item, usize>,
    pub first: Census,
    pub last: Census,
    /// The most descriptors that the process may have.
    descriptor_limit: usize,
}

impl Gauges {
    pub fn start(may_allocate: &MayAllocate) -> Result<Self, ScanError> {
        let head = thread::local().serial();
        let (first, last) = (census(may_allocate, head)?, census(may_allocate, head)?);
        Ok(Self {
            head,
            ledger: Ledger::open(head)?,
            epoch: thread::advance_epoch(),
            heap: Sum::default(),
            others: Default::default(),
            items: Vec::new(),
            places: HashMap::default(),
            first,
            last,
            descriptor_limit: resources::descriptor_limit().unwrap_or(usize::MAX),
        })
    }

    /// Returns how many stacks have changed.
    pub fn read_heap(&mut self, round: u64) -> Result<usize, ScanError> {
        let changes = self.ledger.take_changes()?;
        self.heap.add(round, changes);
        Ok(changes.len())
    }

    /// These take far longer to read than the heap.
    pub fn read_others(&mut self, may_allocate: &MayAllocate, round: u64) -> Result<(), ScanError> {
        let now = census(may_allocate, self.head)?;
        let mut changes = now.levels.clone();
        self.last
            .levels
            .iter()
            .for_each(|(item, level)| *changes.entry(item.clone()).or_default() -= level);
        let mut by_resource: [Vec<_>; 3] = Default::default();
        for (item, change) in changes.into_iter().filter(|it| it.1 != 0) {
            let resource = item.resource();
            let place = *self.places.entry(item).or_insert_with_key(|item| {
                self.items.push(item.clone());
                self.items.len() - 1
            });
            by_resource[resource as usize].push((place, change));
        }
        self.others.iter_mut().zip(by_resource).for_each(|(sum, changes)| sum.add(round, &changes));
        self.last = now;
        Ok(())
    }

    /// Whether thousands of rounds more could run the process out of something.
    pub fn are_near_a_limit(&self) -> bool {
        let level = |resource: Resource| self.others[resource as usize].total.level();
        self.heap.total.level().max(level(Resource::Mappings)) > 1 << 30
            || level(Resource::Threads) > 1000
            || level(Resource::Descriptors) > (self.descriptor_limit / 4).min(4096) as i64
    }
}

fn census(may_allocate: &MayAllocate, head: u32) -> Result<Census, ScanError> {
    let why = || if sys::is_sandboxed() { ScanError::Sandboxed } else { ScanError::NoProcessInfo };
    Some(Census::take(may_allocate, Some(head))).filter(|it| it.is_whole).ok_or_else(why)
}
