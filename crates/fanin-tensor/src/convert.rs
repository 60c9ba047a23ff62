//! Conversions that make a tensor of rank one.

use crate::storage::{Storage, Store};
use crate::{Element, Tensor, TensorMut};

impl<T: Element> From<Vec<T>> for Tensor {
    fn from(elements: Vec<T>) -> Self {
        let len = elements.len();
        Self::assemble(T::DTYPE, &[len], len, Storage::owned(Store::Vec(elements)))
    }
}

impl<T: Element> From<Vec<T>> for TensorMut {
    fn from(elements: Vec<T>) -> Self {
        Self(elements.into())
    }
}

impl<T: Element, const N: usize> From<[T; N]> for Tensor {
    fn from(elements: [T; N]) -> Self {
        Vec::from(elements).into()
    }
}

impl From<TensorMut> for Tensor {
    fn from(tensor: TensorMut) -> Self {
        tensor.freeze()
    }
}

macro_rules! from_text {
    ($($text:ty),*) => {$(
        impl From<Vec<$text>> for Tensor {
            fn from(texts: Vec<$text>) -> Self {
                texts.into_iter().map(Vec::<u8>::from).collect::<Vec<_>>().into()
            }
        }

        impl<const N: usize> From<[$text; N]> for Tensor {
            fn from(texts: [$text; N]) -> Self {
                Vec::from(texts).into()
            }
        }
    )*};
}

from_text!(&str, String);
