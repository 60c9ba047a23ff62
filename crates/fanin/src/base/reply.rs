use crate::{Data, Tensor, TensorMut};

/// A kernel's outputs, in order. Made from one tensor, an array or `Vec` of them, or `()`.
#[derive(Clone, Debug)]
pub struct Reply(pub(crate) Replied);

/// Not a `SmallVec`, whose moves cost more than the rest of a fused node.
#[derive(Clone, Debug)]
pub(crate) enum Replied {
    One(Data),
    Other(Vec<Data>),
}

impl Reply {
    /// One output of any type.
    #[inline]
    pub fn value<T: Send + Sync + 'static>(value: T) -> Self {
        Data::new(value).into()
    }

    #[inline]
    pub(crate) fn as_slice(&self) -> &[Data] {
        match &self.0 {
            Replied::One(data) => std::slice::from_ref(data),
            Replied::Other(list) => list,
        }
    }
}

impl From<Data> for Reply {
    #[inline]
    fn from(data: Data) -> Self {
        Self(Replied::One(data))
    }
}

impl From<Tensor> for Reply {
    #[inline]
    fn from(tensor: Tensor) -> Self {
        Data::from(tensor).into()
    }
}

impl From<TensorMut> for Reply {
    fn from(tensor: TensorMut) -> Self {
        tensor.freeze().into()
    }
}

impl From<()> for Reply {
    fn from((): ()) -> Self {
        Self(Replied::Other(Vec::new()))
    }
}

impl<T: Into<Data>, const N: usize> From<[T; N]> for Reply {
    fn from(outputs: [T; N]) -> Self {
        outputs.into_iter().collect()
    }
}

impl<T: Into<Data>> From<Vec<T>> for Reply {
    fn from(outputs: Vec<T>) -> Self {
        outputs.into_iter().collect()
    }
}

impl<T: Into<Data>> FromIterator<T> for Reply {
    fn from_iter<I: IntoIterator<Item = T>>(outputs: I) -> Self {
        Self(Replied::Other(outputs.into_iter().map(Into::into).collect()))
    }
}

impl IntoIterator for Reply {
    type Item = Data;
    type IntoIter = std::vec::IntoIter<Data>;

    fn into_iter(self) -> Self::IntoIter {
        match self.0 {
            Replied::One(data) => vec![data].into_iter(),
            Replied::Other(list) => list.into_iter(),
        }
    }
}
