//! A lock-free cache of the unwind rule for each return address.

use std::sync::atomic::Ordering::Relaxed;

use crate::base::LazyWords;
use crate::sys::{self, Rule};
use crate::thread;

impl Rule {
    const OUTERMOST: u64 = 0;
    const UNUSUAL: u64 = 1;

    fn pack(self) -> u64 {
        match self {
            Self::Step {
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
            Self::Outermost => Self::OUTERMOST,
            _ => Self::UNUSUAL,
        }
    }

    #[inline(always)]
    fn unpack(word: u64) -> Self {
        match word {
            Self::OUTERMOST => Self::Outermost,
            Self::UNUSUAL => Self::Unusual,
            _ => Self::Step {
                from_frame_pointer: word & 1 != 0,
                base_offset: word as u32 >> 1,
                return_address_below: (word >> 48) as u16,
                frame_pointer_below: (word >> 32) as u16,
            },
        }
    }
}

const SETS: usize = 1 << 14;
const WAYS: usize = 2;

/// Entries are a rule and its key XOR a hash of the rule, so a torn entry matches no key.
static CACHE: LazyWords<{ SETS * WAYS * 2 }> = LazyWords::new();

#[inline(always)]
fn seal(rule: u64) -> u64 {
    rule.wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(32)
}

/// The rule of the frame that `return_address` is in.
#[inline(always)]
pub fn rule_for(return_address: usize) -> Rule {
    // Another library may come to be at this address, so its key includes its unwind data.
    let version =
        if sys::is_permanent_code(return_address) { 0 } else { sys::code_version(return_address) };
    let key = return_address as u64 ^ version;
    let Some(cache) = CACHE.get() else { return Rule::Unusual };
    let set = ((key >> 2) ^ (key >> 16)) as usize % SETS * WAYS * 2;
    let (words, mut way) = (&raw const *cache as usize, set);
    while way < set + WAYS * 2 {
        let at = words + 8 * way;
        // SAFETY: both words lie in the cache. An atomic load is two calls in a debug build.
        let (rule, sealed) = unsafe { (sys::load_word(at) as u64, sys::load_word(at + 8) as u64) };
        if sealed == key ^ seal(rule) {
            return Rule::unpack(rule);
        }
        way += 2;
    }
    let rule = thread::on_side_stack(|| sys::read_rule(return_address)).pack();
    // The newest entry goes first, and pushes the older one along.
    cache[set + 2].store(cache[set].load(Relaxed), Relaxed);
    cache[set + 3].store(cache[set + 1].load(Relaxed), Relaxed);
    cache[set].store(rule, Relaxed);
    cache[set + 1].store(key ^ seal(rule), Relaxed);
    Rule::unpack(rule)
}
