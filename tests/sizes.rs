//! A suite in which every other test plainly loses one block. Each test's thread follows others that
//! have left stale pointers behind.
#![cfg(all(not(leakhound_portable), any(target_os = "linux", windows)))]

use std::hint::black_box;

use leakhound::{Options, Tracker, check, find_leaks};

#[global_allocator]
static ALLOC: Tracker = Tracker::new().with_options(Options::new().symbolize(false));

fn work() {
    let items = Vec::from_iter((0..20).map(|n| format!("item {n}")));
    println!("{}", items.join(","));
}

macro_rules! pair {
    ($name:ident, $size:expr) => {
        mod $name {
            use super::*;

            #[test]
            fn is_caught() {
                let ((), report) = find_leaks(|| _ = black_box(vec![1_u8; $size].leak()));
                assert_eq!(report.bytes(), $size);
            }

            #[test]
            fn stays_clean() {
                check(work);
            }
        }
    };
}

pair!(a_64_bytes, 64);
pair!(b_1000_bytes, 1000);
pair!(c_2000_bytes, 2000);
pair!(d_8_kib, 8 << 10);
pair!(e_64_kib, 64 << 10);
pair!(f_1_mib, 1 << 20);
