//! What a thread holds outside the heap and the statics.

use super::platform::visit_frames;

const MAX_REGISTERS: usize = 32;

/// One frame of a thread: enough to unwind from it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Frame {
    /// Like a return address, it lies just after an instruction of the function.
    pub address: usize,
    pub stack_pointer: usize,
    pub frame_pointer: usize,
    /// The link register, on a CPU where a leaf function keeps its return address there; else 0.
    pub link: usize,
}

#[derive(Clone)]
pub struct Context {
    pub frame: Frame,
    /// The stack in use is live from here up.
    pub live_from: usize,
    registers: [usize; MAX_REGISTERS],
}

impl Context {
    /// `red_zone` is how many bytes below the stack pointer may be in use.
    pub fn new(frame: Frame, red_zone: usize, values: impl IntoIterator<Item = usize>) -> Self {
        let mut registers = [0; MAX_REGISTERS];
        // It keeps alive a stack that is itself a block, as a coroutine's may be.
        let values = [frame.stack_pointer].into_iter().chain(values);
        registers.iter_mut().zip(values).for_each(|(register, value)| *register = value);
        Self { frame, live_from: frame.stack_pointer.saturating_sub(red_zone), registers }
    }

    pub fn registers(&self) -> &[usize] {
        &self.registers
    }
}

/// Where the roots of the thread that asks for a scan start. The frames below are left out, since
/// their unused slots hold stale pointers.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "the portable layer has no scan")]
pub enum RootFrame {
    /// At the caller of the function that has a local at this address.
    Above(usize),
    /// At the caller of the function `exit`, or of std's. Where neither is recognised, as `Above`.
    CallerOfExit { exit: usize, above: usize },
}

impl RootFrame {
    /// Unwinds to that frame.
    pub fn context(self) -> Option<Context> {
        /// A frame that is further above the local than this lies on a side stack.
        const MAX_FRAME_BYTES: usize = 64 << 10;
        /// The C library's `exit` is never further away than this many frames.
        const MAX_DEPTH: usize = 24;
        let (above, exits, max_depth) = match self {
            Self::Above(above) => (above, [0; 2], 1),
            Self::CallerOfExit { exit, above } => {
                (above, [exit, (std::process::exit as *const ()).addr()], MAX_DEPTH)
            }
        };
        let (mut found, mut callee_exits, mut depth) = (None, false, 0);
        visit_frames(&mut |context, function| {
            let height = context.frame.stack_pointer.wrapping_sub(above);
            if callee_exits || (found.is_none() && (1..MAX_FRAME_BYTES).contains(&height)) {
                found = Some(context);
            }
            callee_exits = function != 0 && exits.contains(&function);
            depth += usize::from(found.is_some());
            depth < max_depth
        });
        found
    }
}
