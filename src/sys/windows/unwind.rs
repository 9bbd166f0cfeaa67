//! Registers, of a stopped thread or of a frame.

use std::ptr::null_mut;

use windows_sys::Win32::System::Diagnostics::Debug::{
    CONTEXT, RtlCaptureContext, RtlLookupFunctionEntry, RtlVirtualUnwind, UNW_FLAG_NHANDLER,
};

use crate::sys::{Context, Frame};

/// Windows needs this alignment, which the binding lacks.
#[repr(C, align(16))]
#[derive(Default)]
struct Registers(CONTEXT);

/// The low halves of the vector registers from number `first` on.
pub fn vectors(registers: &CONTEXT, first: usize) -> impl Iterator<Item = u64> {
    // SAFETY: both members of the union are plain numbers.
    let vectors = unsafe { &registers.Anonymous.FltSave.XmmRegisters[first..] };
    vectors.iter().flat_map(|vector| [vector.Low, vector.High as u64])
}

/// The general registers that a call preserves, and `others`.
pub fn context(registers: &CONTEXT, others: impl IntoIterator<Item = u64>) -> Context {
    let CONTEXT { Rsp, Rbx, Rbp, Rsi, Rdi, R12, R13, R14, R15, .. } = *registers;
    let values = [Rbx, Rbp, Rsi, Rdi, R12, R13, R14, R15].into_iter().chain(others);
    let frame = Frame { stack_pointer: Rsp as usize, ..Frame::default() };
    Context::new(frame, 0, values.map(|value| value as usize))
}

/// Passes on each frame's context, and the start of its function, while `visit` returns true.
pub fn visit_frames(visit: &mut dyn FnMut(Context, usize) -> bool) {
    let mut registers = Registers::default();
    // SAFETY: the frames that are unwound are the current thread's own, and live.
    unsafe {
        RtlCaptureContext(&raw mut registers.0);
        loop {
            let (address, mut image) = (registers.0.Rip, 0);
            let Some(function) =
                RtlLookupFunctionEntry(address, &raw mut image, null_mut()).as_ref()
            else {
                return;
            };
            if !visit(
                context(&registers.0, vectors(&registers.0, 6)),
                image as usize + function.BeginAddress as usize,
            ) {
                return;
            }
            RtlVirtualUnwind(
                UNW_FLAG_NHANDLER,
                image,
                address,
                function,
                &raw mut registers.0,
                &mut null_mut(),
                &mut 0,
                null_mut(),
            );
        }
    }
}
