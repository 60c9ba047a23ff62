//! What flows between operators, and the function that an operator is compiled to.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context as _, bail};
use smallvec::{SmallVec, smallvec};

use super::arena::Charge;
use super::array::Array;
use super::context::Context;

#[derive(Clone)]
pub(super) enum Value {
    Tensor(Array),
    Sequence(Arc<Sequence>),
}

impl Value {
    pub(super) fn into_array(self) -> anyhow::Result<Array> {
        match self {
            Self::Tensor(array) => Ok(array),
            Self::Sequence(_) => bail!("expected a tensor, got a sequence"),
        }
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        Self::Tensor(array)
    }
}

impl From<Sequence> for Value {
    fn from(sequence: Sequence) -> Self {
        Self::Sequence(Arc::new(sequence))
    }
}

/// A list of arrays whose own size counts against the call's memory, as a request can set its length.
pub(super) struct Sequence {
    items: Vec<Array>,
    charge: Charge,
}

impl Sequence {
    pub(super) fn new(cx: Context<'_>) -> anyhow::Result<Self> {
        Ok(Self { items: Vec::new(), charge: cx.arena.charge(0)? })
    }

    pub(super) fn collect(
        cx: Context<'_>,
        items: impl IntoIterator<Item = Array>,
    ) -> anyhow::Result<Self> {
        let mut sequence = Self::new(cx)?;
        items.into_iter().try_for_each(|item| sequence.push(item))?;
        Ok(sequence)
    }

    pub(super) fn push(&mut self, item: Array) -> anyhow::Result<()> {
        self.insert(self.items.len(), item)
    }

    pub(super) fn insert(&mut self, at: usize, item: Array) -> anyhow::Result<()> {
        if self.items.len() == self.items.capacity() {
            let more = self.items.len().max(4);
            self.charge.grow((more * size_of::<Array>()) as u64)?;
            self.items.reserve_exact(more);
        }
        self.items.insert(at, item);
        Ok(())
    }

    pub(super) fn remove(&mut self, at: usize) {
        self.items.remove(at);
    }

    pub(super) fn items(&self) -> &[Array] {
        &self.items
    }
}

/// An operator's inputs. It takes each once, and owns it if no later operator reads it.
pub(super) struct Inputs<'a>(pub(super) &'a mut [Option<Value>]);

impl Inputs<'_> {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn value(&mut self, index: usize) -> anyhow::Result<Value> {
        let given = self.0.get_mut(index).and_then(Option::take);
        given.with_context(|| format!("input {index} is missing"))
    }

    pub(super) fn array(&mut self, index: usize) -> anyhow::Result<Array> {
        self.value(index)?.into_array()
    }

    pub(super) fn optional(&mut self, index: usize) -> anyhow::Result<Option<Array>> {
        self.0.get_mut(index).and_then(Option::take).map(Value::into_array).transpose()
    }

    pub(super) fn all(&mut self) -> anyhow::Result<Vec<Array>> {
        (0..self.len()).map(|index| self.array(index)).collect()
    }

    pub(super) fn all_optional(&mut self) -> anyhow::Result<Vec<Option<Array>>> {
        (0..self.len()).map(|index| self.optional(index)).collect()
    }

    pub(super) fn values(&mut self, indices: Range<usize>) -> anyhow::Result<Vec<Value>> {
        indices.map(|index| self.value(index)).collect()
    }

    pub(super) fn sequence(&mut self, index: usize) -> anyhow::Result<Arc<Sequence>> {
        match self.value(index)? {
            Value::Sequence(sequence) => Ok(sequence),
            Value::Tensor(array) => bail!("expected a sequence, got {array}"),
        }
    }

    /// A list of integers that was an attribute in older opsets, and is an input in newer ones.
    pub(super) fn ints_or(
        &mut self,
        index: usize,
        attribute: &Option<Vec<i64>>,
    ) -> anyhow::Result<Option<SmallVec<[i64; 8]>>> {
        match self.optional(index)? {
            Some(list) => list.to_ints().map(Some),
            None => Ok(attribute.as_deref().map(SmallVec::from)),
        }
    }
}

pub(super) type Outputs = SmallVec<[Value; 1]>;

type Compute = dyn Fn(Context<'_>, Inputs<'_>) -> anyhow::Result<Outputs> + Send + Sync;

/// One operator, with its attributes read and its weights prepared.
pub(super) struct Kernel {
    /// How many of the operator's outputs it computes.
    pub(super) outputs: usize,
    pub(super) compute: Box<Compute>,
}

impl Kernel {
    /// Computes the first output only.
    pub(super) fn new<V: Into<Value>>(
        compute: impl Fn(Context<'_>, Inputs<'_>) -> anyhow::Result<V> + Send + Sync + 'static,
    ) -> Self {
        Self::with_outputs(1, move |cx, inputs| Ok(smallvec![compute(cx, inputs)?.into()]))
    }

    /// Computes the first `outputs` outputs.
    pub(super) fn with_outputs(
        outputs: usize,
        compute: impl Fn(Context<'_>, Inputs<'_>) -> anyhow::Result<Outputs> + Send + Sync + 'static,
    ) -> Self {
        Self { outputs, compute: Box::new(compute) }
    }

    /// From the first input to the first output.
    pub(super) fn unary(
        compute: impl Fn(Context<'_>, Array) -> anyhow::Result<Array> + Send + Sync + 'static,
    ) -> Self {
        Self::new(move |cx, mut inputs| compute(cx, inputs.array(0)?))
    }

    /// From the first two inputs to the first output.
    pub(super) fn binary(
        compute: impl Fn(Context<'_>, Array, Array) -> anyhow::Result<Array> + Send + Sync + 'static,
    ) -> Self {
        Self::new(move |cx, mut inputs| compute(cx, inputs.array(0)?, inputs.array(1)?))
    }
}

pub(super) fn outputs(arrays: impl IntoIterator<Item = Array>) -> Outputs {
    arrays.into_iter().map(Value::Tensor).collect()
}
