//! How to step from a frame to its caller's.

/// A frame's *base* is its caller's stack pointer. Saved values lie at fixed distances below it.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[allow(dead_code, reason = "only Linux reads unwind rules")]
pub enum Rule {
    Step {
        /// Whether `base_offset` counts from the frame pointer, not from the stack pointer.
        from_frame_pointer: bool,
        base_offset: u32,
        return_address_below: u16,
        /// 0 if the function leaves the frame pointer alone.
        frame_pointer_below: u16,
    },
    Outermost,
    /// Only the platform's own unwinder understands this frame.
    Unusual,
}
