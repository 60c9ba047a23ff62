//! What a kernel's replies have shown about shapes that its signature only hints at.
//!
//! Trimming by a wrong hint would cut real elements off, or leave padding in. One reply that fits proves
//! little, as a fixed extent may happen to equal a padded one. Two that fit at different extents tell the
//! axes that follow a dimension from those that do not. The same holds for rows.

use parking_lot::Mutex;

use super::layout::{BatchShape, Layout, extent_in};
use crate::layer::copy::Extents;
use crate::{Call, Port, Reply, Signature, Tensor};

pub(super) struct Evidence {
    node: String,
    signature: Signature,
    state: Mutex<State>,
    /// The numbers of rows that the outputs have followed.
    rows: Mutex<Seen>,
}

enum State {
    /// For each padded dimension, the extents at which the hints have held.
    Holding(Vec<Seen>),
    /// Calls may be joined, but not padded.
    WrongShapes,
    /// Calls may not be joined.
    WrongRows,
}

#[derive(Clone, Copy, PartialEq)]
enum Seen {
    Never,
    At(usize),
    AtSeveral,
}

impl Seen {
    fn add(&mut self, extent: usize) {
        let is_new = *self != Self::Never && *self != Self::At(extent);
        *self = if is_new { Self::AtSeveral } else { Self::At(extent) };
    }
}

impl Evidence {
    /// `None` if no output is a hint.
    pub(super) fn new(node: &str, signature: &Signature, padded_dims: usize) -> Option<Self> {
        signature.outputs().iter().any(Port::is_hinted).then(|| Self {
            node: node.into(),
            signature: signature.clone(),
            state: State::Holding(vec![Seen::Never; padded_dims]).into(),
            rows: Seen::Never.into(),
        })
    }

    pub(super) fn allows_batches(&self) -> bool {
        !matches!(*self.state.lock(), State::WrongRows)
    }

    /// Whether the outputs' first axes are known to be the rows, so that they may be divided or joined there.
    pub(super) fn proves_rows(&self) -> bool {
        self.allows_batches() && *self.rows.lock() == Seen::AtSeveral
    }

    /// Whether calls of these two shapes may be padded to one.
    pub(super) fn allows_padding(&self, ours: &BatchShape, theirs: &BatchShape) -> bool {
        let state = self.state.lock();
        let is_proven =
            |dim: usize| matches!(&*state, State::Holding(seen) if seen[dim] == Seen::AtSeveral);
        (0..ours.extents.len())
            .all(|dim| ours.extents[dim] == theirs.extents[dim] || is_proven(dim))
    }

    /// The shapes that the hints promise for a call shaped as `batch`, which `member` is or is in. There are none
    /// unless a dimension is padded, as nothing else relies on them.
    pub(super) fn expect(
        &self,
        layout: &Layout,
        member: &Call,
        batch: &BatchShape,
    ) -> Vec<Extents> {
        if batch.extents.is_empty() {
            return Vec::new();
        }
        let shape = |(port, axes): (&Port, _)| {
            let dims = port.dims().unwrap_or_default().iter();
            let own: Extents = dims.map(|dim| extent_in(member, &self.signature, dim)).collect();
            batch.apply(&own, axes)
        };
        self.signature.outputs().iter().zip(&layout.outputs).map(shape).collect()
    }

    /// Learns from the reply to a call shaped as `batch`, and says whether it is as `expected`.
    pub(super) fn weigh(&self, batch: &BatchShape, expected: &[Extents], reply: &Reply) -> bool {
        let shapes = || reply.as_slice().iter().map(|output| output.get().map(Tensor::shape));
        let has_rows = shapes().flatten().all(|shape| shape.first() == Some(&batch.rows));
        let is_as_hinted =
            shapes().zip(expected).all(|(got, expected)| got.is_none_or(|got| *got == **expected));

        if has_rows {
            self.rows.lock().add(batch.rows);
        }
        let (node, mut state) = (&self.node, self.state.lock());
        match &mut *state {
            State::WrongRows => {}
            _ if !has_rows => {
                tracing::warn!(node, "its outputs do not follow its rows, so calls go in alone");
                *state = State::WrongRows;
            }
            State::Holding(seen) if is_as_hinted => {
                seen.iter_mut().zip(&batch.extents).for_each(|(seen, &extent)| seen.add(extent));
            }
            State::Holding(_) => {
                tracing::warn!(
                    node,
                    "its outputs are not of the declared shapes, so calls are not padded; give it a \
                     signature with the right ones"
                );
                *state = State::WrongShapes;
            }
            State::WrongShapes => {}
        }
        has_rows && is_as_hinted
    }
}
