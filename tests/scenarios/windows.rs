//! What a debugger sees on Windows.

use std::os::windows::io::AsRawHandle;
use std::os::windows::process::CommandExt;
use std::process::Stdio;

use windows_sys::Win32::Foundation::{
    DBG_CONTINUE, DBG_EXCEPTION_NOT_HANDLED, EXCEPTION_BREAKPOINT,
};
use windows_sys::Win32::System::Diagnostics::Debug::{
    ContinueDebugEvent, DEBUG_EVENT, EXCEPTION_DEBUG_EVENT, EXIT_PROCESS_DEBUG_EVENT,
    OUTPUT_DEBUG_STRING_EVENT, ReadProcessMemory, WaitForDebugEvent,
};
use windows_sys::Win32::System::Threading::DEBUG_ONLY_THIS_PROCESS;

use crate::harness::Need::Scan;
use crate::harness::{Program, Test, leak_once};
use crate::support::TIMEOUT;

/// Debugs `program`, and returns its debug output with `<break>` for each breakpoint.
fn debug(mut program: Program) -> String {
    let mut child = program
        .command
        .creation_flags(DEBUG_ONLY_THIS_PROCESS)
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (mut seen, mut event) = (String::new(), DEBUG_EVENT::default());
    while event.dwDebugEventCode != EXIT_PROCESS_DEBUG_EVENT {
        let mut reply = DBG_CONTINUE;
        // SAFETY: the event's code tells which member of its union is set.
        unsafe {
            assert_ne!(WaitForDebugEvent(&raw mut event, TIMEOUT.as_millis() as u32), 0);
            match event.dwDebugEventCode {
                OUTPUT_DEBUG_STRING_EVENT => {
                    let text = event.u.DebugString;
                    let mut bytes = vec![0_u8; text.nDebugStringLength.into()];
                    ReadProcessMemory(
                        child.as_raw_handle(),
                        text.lpDebugStringData.cast(),
                        bytes.as_mut_ptr().cast(),
                        bytes.len(),
                        &mut 0,
                    );
                    seen += String::from_utf8_lossy(&bytes).trim_end_matches('\0');
                }
                EXCEPTION_DEBUG_EVENT
                    if event.u.Exception.ExceptionRecord.ExceptionCode == EXCEPTION_BREAKPOINT =>
                {
                    seen += "<break>"
                }
                EXCEPTION_DEBUG_EVENT => reply = DBG_EXCEPTION_NOT_HANDLED,
                _ => {}
            }
            ContinueDebugEvent(event.dwProcessId, event.dwThreadId, reply);
        }
    }
    assert_eq!(child.wait().unwrap().code(), Some(23), "{seen}");
    // The first is the loader's.
    seen.replacen("<break>", "", 1)
}

pub const TESTS: &[Test] = &[
    test!(a_thread_allocates_while_it_holds_the_heaps_lock, Scan),
    test!(the_dump_and_the_break_reach_a_debugger, Scan),
];

fn a_thread_allocates_while_it_holds_the_heaps_lock() {
    use windows_sys::Win32::System::Memory::{GetProcessHeap, HeapLock, HeapUnlock};
    let program = Program::new(|| {
        leak_once();
        std::thread::spawn(|| {
            loop {
                // SAFETY: the lock is released again, by the same thread.
                unsafe {
                    HeapLock(GetProcessHeap());
                    (0..100).for_each(|n| drop(std::hint::black_box(Box::new(n))));
                    HeapUnlock(GetProcessHeap());
                }
                std::thread::sleep(std::time::Duration::from_micros(10));
            }
        });
        (0..20).for_each(|_| assert_eq!(leakhound::leaks().bytes(), 33));
    });
    program.run().leaks(33, 1);
}

fn the_dump_and_the_break_reach_a_debugger() {
    let dump = debug(Program::new(leak_once).options("format=crt"));
    assert!(
        dump.starts_with("Detected memory leaks!\n") && dump.ends_with("Object dump complete.\n"),
        "{dump}"
    );
    assert!(!dump.contains("<break>"));

    let number = dump.split(['{', '}']).nth(1).unwrap();
    let seen = debug(Program::new(leak_once).options(&format!("format=crt break_alloc={number}")));
    let (before, _) = seen.split_once("<break>").unwrap();
    assert!(before.contains(": 33 bytes at"), "{seen}");
}
