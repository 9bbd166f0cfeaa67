//! The executable and the libraries that are loaded.

use std::ops::Range;
use std::ptr::null_mut;

use windows_sys::Win32::Foundation::HMODULE;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN,
    GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT, GetModuleFileNameW, GetModuleHandleExW,
};

use super::memory::Region;

/// A module's handle is the address of its image.
fn module_at(address: usize, flags: u32) -> Option<HMODULE> {
    let mut module = null_mut();
    // SAFETY: with this flag the name is an address, which is not read.
    let found = unsafe {
        GetModuleHandleExW(
            GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | flags,
            address as *const _,
            &raw mut module,
        )
    };
    (found != 0).then_some(module)
}

/// Keeps our own module loaded, since the executable will call into it, and returns it.
pub fn pin_own() -> Option<HMODULE> {
    module_at((pin_own as *const ()).addr(), GET_MODULE_HANDLE_EX_FLAG_PIN)
}

/// Whether std's code is in another module than ours.
pub fn std_is_shared() -> bool {
    let module_of =
        |code: *const ()| module_at(code.addr(), GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT);
    let mut code = (std::process::abort as *const ()).cast::<u8>();
    // SAFETY: an imported function's address may be that of a stub, `jmp [rip + distance]`, which
    // is six bytes long and reads an address that the loader has filled in.
    unsafe {
        if code.cast::<[u8; 2]>().read() == [0xFF, 0x25] {
            let distance = code.add(2).cast::<i32>().read_unaligned();
            code = code.wrapping_offset(6 + distance as isize).cast::<*const u8>().read_unaligned();
        }
    }
    module_of(code.cast()) != module_of(std_is_shared as *const ())
}

/// Our own module's statics.
pub fn visit_nearby_roots(visit: &mut dyn FnMut(Range<usize>)) {
    // The data follows the code. Asking the loader would take its lock.
    let mut regions = Region::all_from((pin_own as *const ()).addr());
    let image = regions.next().map(|code| code.allocation());
    let own = regions.take_while(|region| Some(region.allocation()) == image);
    own.filter(Region::may_hold_pointers).for_each(|region| visit(region.range()));
}

/// The path of the module that holds `address`, and the offset in it. This allocates, and takes the
/// loader's lock.
pub fn module_of(address: usize) -> Option<(String, usize)> {
    let module = module_at(address, GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT)?;
    let mut path = [0; 1024];
    // SAFETY: the buffer has this length.
    let length = unsafe { GetModuleFileNameW(module, path.as_mut_ptr(), path.len() as u32) };
    Some((String::from_utf16_lossy(&path[..length as usize]), address.checked_sub(module.addr())?))
}
