//! Runs the exit report while the other threads are still alive.
//!
//! `ExitProcess`, which `std::process::exit` calls, runs no `atexit` handler, and ends the other
//! threads before it runs any callback: by then their registers are lost, and our locks may be
//! held for ever. Nor does a callback learn the status. So the imports of `ExitProcess` and `exit`
//! are redirected, in the executable and in our own module.

use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use windows_sys::Win32::System::Diagnostics::Debug::{
    IMAGE_DIRECTORY_ENTRY_IMPORT, IMAGE_NT_HEADERS64,
};
use windows_sys::Win32::System::LibraryLoader::GetModuleHandleW;
use windows_sys::Win32::System::Memory::{PAGE_READWRITE, VirtualProtect};
use windows_sys::Win32::System::SystemServices::{IMAGE_DOS_HEADER, IMAGE_IMPORT_DESCRIPTOR};

use crate::sys::{RootFrame, hooks};

type Exit = unsafe extern "system" fn(i32) -> !;

const NAMES: [&CStr; 2] = [c"ExitProcess", c"exit"];
const REPLACEMENTS: [Exit; 2] = [replacement::<0>, replacement::<1>];
static ORIGINALS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

unsafe extern "system" fn replacement<const WHICH: usize>(status: i32) -> ! {
    let marker = 0_u8;
    let roots = RootFrame::CallerOfExit {
        exit: REPLACEMENTS[WHICH] as usize,
        above: (&raw const marker).addr(),
    };
    let failing = hooks::exit().and_then(|exit| exit(Some(roots)));
    // SAFETY: the original was stored before this could be called, and has this signature.
    unsafe {
        std::mem::transmute::<usize, Exit>(ORIGINALS[WHICH].load(Relaxed))(
            failing.filter(|_| status == 0).unwrap_or(status),
        )
    }
}

pub fn intercept() {
    // SAFETY: null names the executable. Both are loaded images, which stay loaded.
    unsafe {
        let executable = GetModuleHandleW(std::ptr::null());
        redirect_imports(executable.cast());
        if let Some(own) = super::modules::pin_own().filter(|&own| own != executable) {
            redirect_imports(own.cast());
        }
    }
}

/// # Safety
/// `image` is a loaded 64-bit module.
unsafe fn redirect_imports(image: *mut u8) {
    // SAFETY: the loader has checked these tables. Each offset counts from the image's start, and
    // each list ends with a zero.
    unsafe {
        let headers = image
            .add(image.cast::<IMAGE_DOS_HEADER>().read().e_lfanew as usize)
            .cast::<IMAGE_NT_HEADERS64>();
        let directory = headers.read_unaligned().OptionalHeader.DataDirectory
            [IMAGE_DIRECTORY_ENTRY_IMPORT as usize];
        let table = image.add(directory.VirtualAddress as usize).cast::<IMAGE_IMPORT_DESCRIPTOR>();
        let libraries =
            (0..).map_while(|at| (directory.Size != 0).then(|| table.add(at).read_unaligned()));
        for library in libraries
            .take_while(|library| library.Name != 0)
            .filter(|library| library.Anonymous.OriginalFirstThunk != 0)
        {
            let names = image.add(library.Anonymous.OriginalFirstThunk as usize).cast::<isize>();
            let slots = image.add(library.FirstThunk as usize).cast::<usize>();
            let entries = (0..)
                .map(|at| (at, names.add(at).read_unaligned()))
                .take_while(|&(_, entry)| entry != 0);
            // A negative entry is an import by ordinal. A name follows a two-byte hint.
            for (at, entry) in entries.filter(|&(_, entry)| entry > 0) {
                let name = CStr::from_ptr(image.offset(entry + 2).cast());
                if let Some(which) = NAMES.iter().position(|&wanted| wanted == name) {
                    redirect(slots.add(at), which);
                }
            }
        }
    }
}

/// # Safety
/// `slot` holds the address of the import `NAMES[which]`.
unsafe fn redirect(slot: *mut usize, which: usize) {
    let mut protection = 0;
    // SAFETY: the slot is made writable first, and the replacement has the import's signature.
    unsafe {
        if VirtualProtect(slot.cast(), size_of::<usize>(), PAGE_READWRITE, &raw mut protection) != 0
        {
            let _ = ORIGINALS[which].compare_exchange(0, slot.read_unaligned(), Relaxed, Relaxed);
            slot.write_unaligned(REPLACEMENTS[which] as usize);
            VirtualProtect(slot.cast(), size_of::<usize>(), protection, &mut 0);
        }
    }
}
