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

pub unsafe fn skip_matching_probes(
    _: usize,
    range: std::ops::Range<usize>,
    _: usize,
    _: usize,
) -> usize {
    range.start
}

pub fn clear_scratch_registers() {}

pub fn stack_pointer() -> usize {
    let here = 0_u8;
    (&raw const here).addr()
}

pub fn is_under_valgrind() -> bool {
    false
}
