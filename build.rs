//! Tells the library whether it is built unoptimised, when its frames are larger and its calls are slow.
//! A profile sets that apart from `debug_assertions`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("OPT_LEVEL").is_ok_and(|level| level == "0") {
        println!("cargo::rustc-cfg=leakhound_unoptimised");
    }
}
