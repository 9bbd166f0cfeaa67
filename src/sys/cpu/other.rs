//! Any other CPU, where nothing is scanned or unwound by rules. The functions are described in
//! `x86_64.rs`.

pub unsafe fn load_word(address: usize) -> usize {
    // SAFETY: the word is mapped. Without assembly, a volatile read is the nearest to a raw load.
    unsafe { std::ptr::with_exposed_provenance::<usize>(address).read_volatile() }
}

pub fn untagged(pointer: usize) -> usize {
    pointer
}

pub fn code_address(saved: usize) -> usize {
    saved
}

pub fn registers(_: &mut usize) -> (usize, usize) {
    (0, 0)
}

pub unsafe fn load_short(address: usize) -> usize {
    // SAFETY: as in `load_word`.
    unsafe { std::ptr::with_exposed_provenance::<u16>(address).read_volatile().into() }
}

pub fn opaque(value: usize) -> usize {
    value
}

pub unsafe fn weigh_stack(_: std::ops::Range<usize>, _: usize) -> usize {
    0
}

pub fn clear_scratch_registers() {}

pub fn stack_pointer() -> usize {
    let here = 0_u8;
    (&raw const here).addr()
}

pub fn is_under_valgrind() -> bool {
    false
}
