//! The format's numbers for element types.

use fanin::DType;

pub(crate) const F32: i32 = 1;
pub(crate) const U8: i32 = 2;
pub(crate) const I8: i32 = 3;
pub(crate) const I32: i32 = 6;
pub(crate) const I64: i32 = 7;
pub(crate) const STRING: i32 = 8;
pub(crate) const BOOL: i32 = 9;
pub(crate) const F16: i32 = 10;
pub(crate) const BF16: i32 = 16;
pub(crate) const F64: i32 = 11;
pub(crate) const U4: i32 = 21;
pub(crate) const I4: i32 = 22;

/// Those that a fanin tensor can have.
const DTYPES: [(i32, DType); 14] = [
    (F32, DType::F32),
    (U8, DType::U8),
    (I8, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (I32, DType::I32),
    (I64, DType::I64),
    (STRING, DType::Bytes),
    (BOOL, DType::Bool),
    (F16, DType::F16),
    (F64, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (BF16, DType::BF16),
];

pub(crate) fn dtype(element: i32) -> Option<DType> {
    DTYPES.iter().find(|(number, _)| *number == element).map(|(_, dtype)| *dtype)
}

/// Zero, which is "undefined", for none.
pub(crate) fn number(dtype: Option<DType>) -> i32 {
    DTYPES.iter().find(|(_, known)| Some(*known) == dtype).map_or(0, |(number, _)| *number)
}

/// Bytes for each element, for the types of a tensor that have a size.
pub(crate) fn size(element: i32) -> Option<u64> {
    let dtype = dtype(element).filter(|&dtype| dtype != DType::Bytes)?;
    Some(fanin::with_element!(dtype, T => size_of::<T>() as u64))
}
