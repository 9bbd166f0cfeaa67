//! Where a local variable lies, as far as a stopped thread's stack can tell.

use gimli::{Encoding, Expression, Operation, Reader, Register};

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Location {
    /// It counts from the frame's stack pointer.
    pub in_frame: usize,
    /// The frame may have only a pointer, and then this counts from its target. So it is with what a
    /// closure has captured, and with a large argument.
    pub behind_pointer: Option<usize>,
}

impl Location {
    /// The function's frame base must be the stack pointer.
    pub fn parse(
        expression: Expression<impl Reader>,
        encoding: Encoding,
        stack_pointer: Register,
    ) -> Option<Self> {
        let mut operations = expression.operations(encoding);
        let in_frame = match operations.next().ok()?? {
            Operation::FrameOffset { offset } => offset,
            Operation::RegisterOffset { register, offset, .. } if register == stack_pointer => {
                offset
            }
            _ => return None,
        };
        let mut behind_pointer = None;
        while let Some(operation) = operations.next().ok()? {
            behind_pointer = match (operation, behind_pointer) {
                (Operation::Deref { .. }, None) => Some(0),
                (Operation::PlusConstant { value }, Some(0)) => Some(value.try_into().ok()?),
                _ => return None,
            };
        }
        Some(Self { in_frame: in_frame.try_into().ok()?, behind_pointer })
    }
}

#[test]
fn only_a_place_in_the_frame_or_one_pointer_away_is_known() {
    use gimli::{DW_OP_breg5, DW_OP_breg7, DW_OP_deref, DW_OP_fbreg, DW_OP_plus_uconst};
    let parse = |bytes: &[u8]| {
        let encoding = Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
        let expression = Expression(gimli::EndianSlice::new(bytes, gimli::NativeEndian));
        Location::parse(expression, encoding, Register(7))
            .map(|it| (it.in_frame, it.behind_pointer))
    };
    let (base, deref) = (DW_OP_fbreg.0, DW_OP_deref.0);
    assert_eq!(parse(&[base, 48]), Some((48, None)));
    assert_eq!(parse(&[DW_OP_breg7.0, 8, deref]), Some((8, Some(0))));
    assert_eq!(parse(&[base, 8, deref, DW_OP_plus_uconst.0, 24]), Some((8, Some(24))));
    let value = gimli::DW_OP_stack_value.0;
    for unknown in [&[DW_OP_breg5.0, 0][..], &[base, 8, deref, deref], &[base, 8, value], &[base]] {
        assert_eq!(parse(unknown), None);
    }
}
