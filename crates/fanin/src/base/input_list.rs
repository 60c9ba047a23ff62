use std::ops::{Deref, DerefMut};

use crate::Data;

/// A node's inputs. One is `None` before it arrives and after it is taken.
///
/// It is not a `SmallVec`: the compiler builds one of those in memory and copies it whole, which stalls the CPU.
#[derive(Clone, Debug, Default)]
pub(crate) enum InputList {
    #[default]
    Zero,
    One([Option<Data>; 1]),
    Two([Option<Data>; 2]),
    Many(Vec<Option<Data>>),
}

impl InputList {
    #[inline(always)]
    pub(crate) fn is_on_host(&self) -> bool {
        let is_on_host = |input: &Option<Data>| input.as_ref().and_then(Data::space).is_none();
        match self {
            Self::One([only]) => is_on_host(only),
            _ => self.iter().all(is_on_host),
        }
    }

    /// Sets one of `count` inputs. The first makes room for them all.
    #[inline]
    pub(crate) fn put(&mut self, index: usize, count: usize, data: Data) {
        match self {
            Self::Zero if count == 1 => *self = Self::One([Some(data)]),
            Self::Zero => {
                *self = Self::awaiting(count);
                self[index] = Some(data);
            }
            _ => self[index] = Some(data),
        }
    }

    #[inline]
    pub(crate) fn awaiting(count: usize) -> Self {
        match count {
            0 => Self::Zero,
            1 => Self::One([None]),
            2 => Self::Two([None, None]),
            _ => Self::Many(vec![None; count]),
        }
    }
}

impl Deref for InputList {
    type Target = [Option<Data>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Zero => &[],
            Self::One(inputs) => inputs,
            Self::Two(inputs) => inputs,
            Self::Many(inputs) => inputs,
        }
    }
}

impl DerefMut for InputList {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Zero => &mut [],
            Self::One(inputs) => inputs,
            Self::Two(inputs) => inputs,
            Self::Many(inputs) => inputs,
        }
    }
}
