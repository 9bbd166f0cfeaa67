//! Defines symbols of which the linker keeps one copy.
//!
//! A program may depend on two versions of this crate, and stable Rust cannot make a symbol weak.
//! Either version's copy may be kept, so a function's name ends in a number that has to change
//! whenever its code does. `.ifndef` is for link-time optimisation, which joins all the assembly.

/// Defines a function from lines of assembly, on Linux.
#[allow(unused_macros, reason = "only Linux needs it")]
macro_rules! weak_function {
    ($name:literal, $($line:literal),+ $(,)?) => {
        std::arch::global_asm!(
            concat!(".ifndef ", $name),
            concat!(".pushsection .text.", $name, ", \"ax\""),
            concat!(".weak ", $name),
            concat!(".hidden ", $name),
            concat!(".type ", $name, ", @function"),
            ".balign 16",
            concat!($name, ":"),
            ".cfi_startproc",
            $($line,)+
            ".cfi_endproc",
            concat!(".size ", $name, ", . - ", $name),
            ".popsection",
            ".endif",
        );
    };
}

macro_rules! declare_break_number {
    ($($declaration:tt)+) => {
        /// The number of the allocation to break on, or -1. It has this name in the executable, for
        /// debuggers to set:
        ///
        /// ```text
        /// (gdb) set language c
        /// (gdb) set var *(long long *)&leakhound_break_alloc = 3949
        /// ```
        ///
        /// Code calls [`set_break_alloc`](crate::set_break_alloc).
        #[allow(non_upper_case_globals)]
        $($declaration)+
    };
}

use std::sync::atomic::AtomicI64;

cfg_if::cfg_if! {
    if #[cfg(all(
        not(miri),
        any(unix, windows),
        any(target_arch = "x86_64", target_arch = "aarch64"),
    ))] {
        #[cfg(all(unix, not(target_vendor = "apple")))]
        std::arch::global_asm!(
            ".ifndef leakhound_break_alloc",
            ".pushsection .data.leakhound_break_alloc, \"aw\"",
            ".weak leakhound_break_alloc",
            ".type leakhound_break_alloc, @object",
            ".size leakhound_break_alloc, 8",
            ".balign 8",
            "leakhound_break_alloc: .quad -1",
            ".popsection",
            ".endif",
        );
        #[cfg(target_vendor = "apple")]
        std::arch::global_asm!(
            ".ifndef _leakhound_break_alloc",
            ".data",
            ".globl _leakhound_break_alloc",
            ".weak_definition _leakhound_break_alloc",
            ".balign 8",
            "_leakhound_break_alloc: .quad -1",
            ".text",
            ".endif",
        );
        #[cfg(windows)]
        std::arch::global_asm!(
            ".ifndef leakhound_break_alloc",
            ".section .data$leakhound_break_alloc, \"dw\", discard, leakhound_break_alloc",
            ".globl leakhound_break_alloc",
            ".balign 8",
            "leakhound_break_alloc: .quad -1",
            ".text",
            ".endif",
        );
        // SAFETY: it is defined above, as eight aligned and writable bytes.
        unsafe extern "C" {
            declare_break_number!(pub safe static leakhound_break_alloc: AtomicI64;);
        }
    } else {
        declare_break_number!(
            #[cfg_attr(not(miri), unsafe(no_mangle))]
            pub static leakhound_break_alloc: AtomicI64 = AtomicI64::new(-1);
        );
    }
}
