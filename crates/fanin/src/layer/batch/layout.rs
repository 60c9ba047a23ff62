//! Which of a kernel's inputs have rows, and which of its axes may be padded.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};

use super::Batching;
use crate::base::{error, listing};
use crate::layer::Site;
use crate::layer::copy::{Extents, Side};
use crate::{Call, Dim, Port, Result, Signature, Spec, Tensor, Type};

/// For each axis, which of the padded dimensions it is. Empty if that is not known.
pub(super) type Axes = Vec<Option<usize>>;

pub(super) struct Layout {
    pub(super) inputs: Vec<Input>,
    pub(super) outputs: Vec<Axes>,
    padded_dims: usize,
    pub(super) side: Side,
    /// Whether an output is hinted to have a number of rows that could be mistaken for a batch's.
    pub(super) has_doubtful_rows: bool,
}

pub(super) struct Input {
    name: Arc<str>,
    pub(super) kind: Kind,
    pub(super) axes: Axes,
    pub(super) filler: Option<Tensor>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Rows,
    Shared,
    Constant,
    /// Each member keeps its own, and the batch has none.
    Channel,
}

/// How large a call or a batch is.
#[derive(Clone)]
pub(super) struct BatchShape {
    pub(super) rows: usize,
    /// One for each padded dimension.
    pub(super) extents: Extents,
}

impl BatchShape {
    /// Says nothing of the padded dimensions, so no output is checked or trimmed by them.
    pub(super) fn of_rows(rows: usize) -> Self {
        Self { rows, extents: Extents::new() }
    }

    pub(super) fn plus(&self, other: &Self) -> Self {
        let extents = self.extents.iter().zip(&other.extents).map(|(&a, &b)| a.max(b));
        Self { rows: self.rows + other.rows, extents: extents.collect() }
    }

    /// `shape`, with this many rows and these extents.
    pub(super) fn apply(&self, shape: &[usize], axes: &Axes) -> Extents {
        let extent = |(axis, &own): (usize, &usize)| match axes.get(axis) {
            _ if axis == 0 => self.rows,
            Some(&Some(dim)) => self.extents[dim],
            _ => own,
        };
        shape.iter().enumerate().map(extent).collect()
    }
}

/// The extent that `dim` has in `call`, or zero if only the kernel could tell.
pub(super) fn extent_in(call: &Call, signature: &Signature, dim: &Dim) -> usize {
    let in_input = |(index, port): (usize, &Port)| {
        let axis = port.dims()?.iter().position(|own| own == dim)?;
        Some(call.input(index).ok()?.shape()[axis])
    };
    match dim {
        Dim::Fixed(extent) => *extent,
        Dim::Named(_) => signature.inputs().iter().enumerate().find_map(in_input).unwrap_or(0),
        _ => 0,
    }
}

impl Layout {
    pub(super) fn new(
        options: &Batching,
        signature: Option<&Signature>,
        site: &Site,
    ) -> anyhow::Result<Self> {
        let axes = |port: &Port| -> Axes {
            let padded = |dim: &Dim| {
                options.padded_dims.iter().position(|name| *dim == Dim::Named(name.clone()))
            };
            port.dims().unwrap_or_default().iter().map(padded).collect()
        };
        let mut inputs = Vec::new();
        for (index, wired) in site.inputs().iter().enumerate() {
            let declared = signature.map(|signature| &signature.inputs()[index]);
            let port = declared.or(wired.as_ref().map(|wired| &wired.port));
            let port = port.context("an input is neither wired nor declared")?;
            let name: Arc<str> = port.name().into();
            let kind = match wired {
                Some(wired) if wired.is_constant => Kind::Constant,
                None => Kind::Constant,
                _ if matches!(port.ty(), Type::Channel(_)) => Kind::Channel,
                _ if port.ty().spec().is_none() => {
                    bail!("input {name:?} cannot be batched: it is {}", port.ty())
                }
                _ if options.shared.contains(&name) || port.dims() == Some(&[]) => Kind::Shared,
                _ => Kind::Rows,
            };
            if kind == Kind::Rows && declared.is_some() {
                check_rows("input", port)?;
            }
            let filler = options.fillers.iter().rev().find(|(input, _)| *input == name);
            let filler = filler.map(|(_, filler)| filler.clone());
            if let Some(dtype) = filler.as_ref().map(Tensor::dtype) {
                let fits = port.ty().spec().is_some_and(|spec| spec.overlaps(&Spec::of(dtype)));
                ensure!(fits, "input {name:?} is padded with {dtype}, but it is {}", port.ty());
            }
            inputs.push(Input { name, kind, axes: declared.map(axes).unwrap_or_default(), filler });
        }
        ensure!(inputs.iter().any(|input| input.kind == Kind::Rows), "no input has rows to batch");
        for name in options.shared.iter().chain(options.fillers.iter().map(|(name, _)| name)) {
            let known = || listing(inputs.iter().map(|input| &*input.name));
            let is_known = inputs.iter().any(|input| input.name == *name);
            ensure!(is_known, "its batching names no input {name:?} (inputs: {})", known());
        }

        let outputs = signature.map(Signature::outputs).unwrap_or_default();
        let is_hint = |port: &&Port| port.is_hinted() && port.ty().spec().is_some();
        let mut declared = outputs.iter().filter(|port| !is_hint(port));
        declared.try_for_each(|port| check_rows("output", port))?;
        // An export that was traced with one row says 1, and no batch has that many.
        let has_doubtful_rows = outputs.iter().filter(is_hint).any(|port| match port.dims() {
            Some([Dim::Fixed(1), ..]) => options.max_rows == 1,
            dims => matches!(dims, Some([] | [Dim::Fixed(_), ..])),
        });
        let (outputs, padded_dims) =
            (outputs.iter().map(axes).collect(), options.padded_dims.len());
        let layout = Self { inputs, outputs, padded_dims, side: options.side, has_doubtful_rows };
        if padded_dims > 0 && !has_doubtful_rows {
            let signature = signature.context("padding needs a kernel with a signature")?;
            layout.check_padding(options, signature)?;
        }
        Ok(layout)
    }

    fn check_padding(&self, options: &Batching, signature: &Signature) -> anyhow::Result<()> {
        for (dim, name) in options.padded_dims.iter().enumerate() {
            let mut having = self.inputs.iter().filter(|input| input.axes.contains(&Some(dim)));
            ensure!(having.clone().next().is_some(), "no input has a dimension {name:?} to pad");
            if let Some(input) = having.find(|it| it.kind != Kind::Rows || it.axes[0] == Some(dim))
            {
                bail!("dimension {name:?} cannot be padded in input {:?}", input.name);
            }
        }
        let named: Vec<_> = signature.inputs().iter().filter_map(Port::dims).flatten().collect();
        let is_known = |dim: &Dim| match dim {
            Dim::Fixed(_) => true,
            dim => *dim != Dim::Free && named.contains(&dim),
        };
        let is_unknown =
            |port: &&Port| !port.dims().is_some_and(|dims| dims[1..].iter().all(is_known));
        match signature.outputs().iter().find(is_unknown) {
            None => Ok(()),
            Some(port) => bail!(
                "output {:?} could not be trimmed after padding: it is {}, and each axis after the \
                 first must be fixed or named like an input's",
                port.name(),
                port.ty()
            ),
        }
    }

    /// The call's input at `index`, if it has rows.
    pub(super) fn rows_at<'a>(&self, call: &'a Call, index: usize) -> Option<&'a Tensor> {
        let has_rows = self.inputs[index].kind == Kind::Rows && call.has_input(index);
        has_rows.then(|| call.input(index).ok())?.filter(|tensor| !tensor.shape().is_empty())
    }

    fn with_rows<'a>(&'a self, call: &'a Call) -> impl Iterator<Item = (&'a Input, &'a Tensor)> {
        let inputs = self.inputs.iter().enumerate();
        inputs.filter_map(|(index, input)| Some((input, self.rows_at(call, index)?)))
    }

    pub(super) fn shape(&self, call: &Call) -> Result<BatchShape> {
        let (first, tensor) = (self.with_rows(call).next())
            .ok_or_else(|| error!(InvalidInput, "no input has rows to batch"))?;
        let mut batch = BatchShape {
            rows: tensor.shape()[0],
            extents: Extents::from_elem(0, self.padded_dims),
        };
        for (input, tensor) in self.with_rows(call) {
            if tensor.shape()[0] != batch.rows {
                return Err(error!(
                    InvalidInput,
                    "input {:?} is {tensor}, but {:?} has {} rows",
                    input.name,
                    first.name,
                    batch.rows
                ));
            }
            for (dim, &extent) in input.axes.iter().zip(tensor.shape()) {
                if let Some(dim) = *dim {
                    batch.extents[dim] = extent;
                }
            }
        }
        Ok(batch)
    }

    /// Whether every input has the extents of `batch`. Where names are hints, one may not.
    pub(super) fn is_regular(&self, call: &Call, batch: &BatchShape) -> bool {
        let mut inputs = self.with_rows(call);
        inputs.all(|(input, tensor)| *batch.apply(tensor.shape(), &input.axes) == *tensor.shape())
    }

    /// How many elements one row has in all inputs, in a batch shaped as `batch` that `call` is in.
    pub(super) fn width(&self, call: &Call, batch: &BatchShape) -> usize {
        let width = |(input, tensor): (&Input, &Tensor)| {
            let shape = batch.apply(tensor.shape(), &input.axes);
            shape[1..].iter().fold(1_usize, |width, &extent| width.saturating_mul(extent))
        };
        self.with_rows(call).map(width).fold(0, usize::saturating_add)
    }

    /// Whether the caller reads a channel of `call`.
    pub(super) fn is_streaming(&self, call: &Call) -> bool {
        let mut inputs = self.inputs.iter().enumerate();
        inputs.any(|(index, input)| input.kind == Kind::Channel && call.has_input(index))
    }

    /// Whether the two can be in one batch. Tensors on a device cannot be joined.
    pub(super) fn can_join(&self, ours: &Call, theirs: &Call, batch: &BatchShape) -> bool {
        self.inputs.iter().enumerate().all(|(index, input)| {
            let tensor =
                |call: &'_ Call| call.has_input(index).then(|| call.input(index).ok().cloned());
            match (self.rows_at(ours, index), self.rows_at(theirs, index)) {
                (Some(a), Some(b)) => {
                    (a.dtype(), a.space(), b.space()) == (b.dtype(), None, None)
                        && batch.apply(a.shape(), &input.axes)
                            == batch.apply(b.shape(), &input.axes)
                }
                _ => {
                    matches!(input.kind, Kind::Constant | Kind::Channel)
                        || tensor(ours) == tensor(theirs)
                }
            }
        })
    }
}

fn check_rows(side: &str, port: &Port) -> anyhow::Result<()> {
    let has_rows =
        port.ty().spec().is_some() && !matches!(port.dims(), Some([] | [Dim::Fixed(_), ..]));
    ensure!(has_rows, "{side} {:?} cannot follow a batch: it is {}", port.name(), port.ty());
    Ok(())
}
