//! A cache of the unwind rule for each return address.

use super::memo::Memo;
use crate::sys::{self, Rule};
use crate::thread;

static RULES: Memo<{ 1 << 16 }> = Memo::new();

/// A [`Rule`] in one word, which is not 0. A debug build is slow to copy and match an enum.
#[derive(Clone, Copy)]
pub struct Step(u64);

impl Step {
    const OUTERMOST: u64 = 1;
    const UNUSUAL: u64 = 2;

    fn of(rule: Rule) -> Self {
        Self(match rule {
            Rule::Step {
                from_frame_pointer,
                base_offset,
                return_address_below,
                frame_pointer_below,
            } if base_offset >> 31 == 0 && return_address_below != 0 => {
                u64::from(return_address_below) << 48
                    | u64::from(frame_pointer_below) << 32
                    | u64::from(base_offset) << 1
                    | u64::from(from_frame_pointer)
            }
            Rule::Outermost => Self::OUTERMOST,
            _ => Self::UNUSUAL,
        })
    }

    /// Whether it leads to a caller, so that the methods below apply.
    #[inline(always)]
    pub fn has_caller(self) -> bool {
        self.0 > Self::UNUSUAL
    }

    #[inline(always)]
    pub fn is_outermost(self) -> bool {
        self.0 == Self::OUTERMOST
    }

    #[inline(always)]
    pub fn is_from_frame_pointer(self) -> bool {
        self.0 & 1 != 0
    }

    #[inline(always)]
    pub fn base_offset(self) -> usize {
        (self.0 as u32 >> 1) as usize
    }

    #[inline(always)]
    pub fn return_address_below(self) -> usize {
        (self.0 >> 48) as usize
    }

    #[inline(always)]
    pub fn frame_pointer_below(self) -> usize {
        (self.0 >> 32) as u16 as usize
    }
}

/// The rule of the frame that `return_address` is in.
#[inline(always)]
pub fn step_from(return_address: usize) -> Step {
    match RULES.get(return_address) {
        0 => look_up(return_address),
        rule => Step(rule as u64),
    }
}

#[cold]
#[inline(never)]
fn look_up(return_address: usize) -> Step {
    // Another library may come to be at this address, so its key includes its unwind data.
    let is_permanent = sys::is_permanent_code(return_address);
    let key = if is_permanent {
        return_address
    } else {
        !return_address ^ sys::code_version(return_address) as usize
    };
    if let rule @ 1.. = RULES.get(key) {
        return Step(rule as u64);
    }
    let step = Step::of(thread::on_side_stack(|| sys::read_rule(return_address)));
    RULES.put(key, step.0 as usize);
    step
}
