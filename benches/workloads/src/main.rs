//! `workloads NAME SCALE` runs one workload, and prints the seconds that it took. The cargo
//! features choose the allocator.

#[cfg(feature = "c")]
mod c;
#[cfg(feature = "leakhound")]
mod costs;
mod programs;
mod resident;

use std::time::Instant;

#[cfg(feature = "leakhound")]
#[global_allocator]
static ALLOC: leakhound::Tracker = leakhound::Tracker::new();

#[cfg(all(feature = "dhat", not(feature = "leakhound")))]
#[global_allocator]
static ALLOC: dhat::Alloc = dhat::Alloc;

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

fn main() {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().expect("a workload's name");
    let scale: f64 = arguments.next().and_then(|text| text.parse().ok()).expect("a scale");
    let scaled = |count: usize| (count as f64 * scale).ceil() as usize;
    #[cfg(feature = "dhat")]
    let _profiler = dhat::Profiler::builder().testing().build();
    let figure = match name.as_str() {
        "churn" => seconds(|| programs::churn(1, scaled(10_000_000))),
        "churn2" => seconds(|| programs::churn(2, scaled(10_000_000))),
        "churn16" => seconds(|| programs::churn(16, scaled(1_250_000))),
        "handoff" => seconds(|| programs::handoff(scaled(3_000))),
        "retain" => seconds(|| drop(programs::retain(scaled(5_000_000)))),
        "json" => seconds(|| programs::json(scaled(100))),
        "syn" => seconds(|| programs::syn(scaled(300))),
        "regex" => seconds(|| programs::regex(scaled(1_000))),
        "trees" => seconds(|| programs::trees(scaled(1_000))),
        "buffers" => seconds(|| programs::buffers(scaled(20_000))),
        #[cfg(feature = "c")]
        "libxml" => seconds(|| c::libxml(scaled(500))),
        #[cfg(feature = "c")]
        "sqlite" => seconds(|| c::sqlite(scaled(500_000))),
        "bytewise" => seconds(|| programs::grow_bytewise(scaled(1_000_000))),
        // These keep their blocks to the end, for the driver to measure the process.
        "keep" => seconds(|| programs::keep(scaled(1_000_000))),
        "keep_mixed" => seconds(|| programs::keep_mixed(scaled(1_000_000))),
        "leak" => seconds(|| programs::leak(scaled(1_000_000))),
        "untouched" => seconds(|| programs::untouched(scaled(1 << 30))),
        // These print the resident bytes.
        "free_all" => resident::after_freeing(scaled(1 << 30)),
        "threads" => resident::with_threads(scaled(1000)),
        #[cfg(feature = "leakhound")]
        other => costs::measure(other, scaled(1_000_000)),
        #[cfg(not(feature = "leakhound"))]
        other => panic!("no workload is named {other}"),
    };
    println!("{figure}");
}
