//! Joins calls' rows, and takes them apart again.

use std::ops::Range;

use super::layout::{Axes, BatchShape, Input, Kind, Layout, extent_in};
use crate::base::error;
use crate::layer::copy::{Extents, Side, Stack, assemble, stack};
use crate::{Call, Data, Error, Port, Reply, Result, Signature, Spec, Tensor};

const NO_AXES: &Axes = &Vec::new();

fn input_or_absent(call: &Call, index: usize) -> Data {
    call.data(index).cloned().unwrap_or_else(|_| Data::absent())
}

impl Layout {
    /// The inputs of a batch shaped as `batch`.
    pub(super) fn join(&self, members: &[Call], batch: &BatchShape) -> anyhow::Result<Vec<Data>> {
        let join = |(index, input): (usize, &Input)| {
            let Some(first) = self.rows_at(&members[0], index) else {
                let is_own = input.kind == Kind::Channel;
                return Ok(if is_own {
                    Data::absent()
                } else {
                    input_or_absent(&members[0], index)
                });
            };
            let shape = batch.apply(first.shape(), &input.axes);
            let mut joined = members[0].alloc_input(index, first.dtype(), shape)?;
            if let Some(filler) = &input.filler {
                joined.fill(filler)?;
            }
            stack(
                joined,
                members.iter().filter_map(|member| self.rows_at(member, index)),
                self.side,
            )
        };
        self.inputs.iter().enumerate().map(join).collect()
    }

    /// The same call without its channels, for rows whose items have been sent already.
    pub(super) fn muted(&self, call: &Call) -> Call {
        call.with_inputs(self.inputs.iter().enumerate().map(|(index, input)| match input.kind {
            Kind::Channel => Data::absent(),
            _ => input_or_absent(call, index),
        }))
    }

    /// A call for some of the `count` rows of `call`.
    pub(super) fn piece(
        &self,
        call: &Call,
        count: usize,
        rows: Range<usize>,
    ) -> anyhow::Result<Call> {
        let input = |index| match self.rows_at(call, index) {
            Some(tensor) => tensor.rows(rows.clone()).map(Data::from),
            None => Ok(input_or_absent(call, index)),
        };
        let piece =
            call.with_inputs((0..self.inputs.len()).map(input).collect::<Result<Vec<_>, _>>()?);
        Ok(match call.stated_size() {
            Some(size) => piece.with_size(size.div_ceil(count).saturating_mul(rows.len())),
            None => piece,
        })
    }

    /// The outputs, if they follow a call shaped as `batch`.
    pub(super) fn check(&self, reply: Reply, batch: &BatchShape) -> Result<Vec<Data>> {
        let check = |(index, data): (usize, Data)| {
            let shape = data.get::<Tensor>().map(Tensor::shape).filter(|shape| !shape.is_empty());
            let expected = shape.map(|shape| batch.apply(shape, self.output_axes(index, batch)));
            if data.is_absent() || shape.is_some() && shape == expected.as_deref() {
                return Ok(data);
            }
            let expected = match expected {
                Some(expected) if expected[1..] != shape.unwrap_or_default()[1..] => {
                    format!("shape {expected:?}")
                }
                _ => format!("{} rows", batch.rows),
            };
            let got = data.ty();
            Err(error!(
                InvalidReply,
                "output {index} does not follow the batch: expected {expected}, got {got}"
            ))
        };
        reply.into_iter().enumerate().map(check).collect()
    }

    /// One member's part of a batch's outputs. Only what was padded is copied.
    pub(super) async fn share(
        &self,
        call: Call,
        batch: &BatchShape,
        first_row: usize,
        outputs: &[Data],
    ) -> anyhow::Result<Reply> {
        let (mut parts, mut trims) = (Vec::new(), Vec::new());
        for (index, output) in outputs.iter().enumerate() {
            let Some(tensor) = output.get::<Tensor>() else {
                parts.push(output.clone());
                continue;
            };
            let rows = tensor.rows(first_row..first_row + batch.rows)?;
            let shape = batch.apply(rows.shape(), self.output_axes(index, batch));
            if *shape != *rows.shape() {
                trims.push(Stack { index, shape, parts: vec![rows.clone()] });
            }
            parts.push(rows.into());
        }
        assemble(call, parts, trims, self.side).await
    }

    fn output_axes(&self, index: usize, batch: &BatchShape) -> &Axes {
        self.outputs.get(index).filter(|_| !batch.extents.is_empty()).unwrap_or(NO_AXES)
    }
}

/// The outputs of a call that was split into `pieces`.
pub(super) async fn rejoin(
    call: Call,
    rows: usize,
    pieces: Vec<Vec<Data>>,
) -> anyhow::Result<Reply> {
    let row_types = |piece: &Vec<Data>| -> Vec<_> {
        let row_type = |tensor: &Tensor| (tensor.dtype(), Extents::from(&tensor.shape()[1..]));
        piece.iter().map(|output| output.get().map(row_type)).collect()
    };
    if let Some(other) = pieces.iter().find(|piece| row_types(piece) != row_types(&pieces[0])) {
        let first = &pieces[0];
        let unlike = error!(
            InvalidReply,
            "the parts of a split call cannot be rejoined: one gave {first:?}, another {other:?}"
        );
        return Err(unlike.into());
    }
    let batch = BatchShape::of_rows(rows);
    let stacks = pieces[0].iter().enumerate().filter_map(|(index, output)| {
        let shape = batch.apply(output.get::<Tensor>()?.shape(), NO_AXES);
        let parts = pieces.iter().filter_map(|piece| piece[index].get().cloned()).collect();
        Some(Stack { index, shape, parts })
    });
    assemble(call, pieces[0].clone(), stacks.collect(), Side::End).await
}

/// The outputs for a call without rows. An extent that only the kernel could tell is zero.
pub(super) fn none(call: &Call, signature: Option<&Signature>) -> Result<Reply> {
    let undeclared = || -> Error {
        error!(InvalidInput, "the inputs have no rows, and the kernel does not declare its outputs")
    };
    let signature = signature.ok_or_else(undeclared)?;
    let output = |(index, port): (usize, &Port)| {
        let dtype = port.ty().spec().and_then(Spec::dtype);
        let (dtype, dims) = dtype.zip(port.dims()).ok_or_else(undeclared)?;
        let others = dims.iter().skip(1).map(|dim| extent_in(call, signature, dim));
        let shape: Extents = [0].into_iter().chain(others).collect();
        call.alloc_output(index, dtype, shape)
    };
    signature.outputs().iter().enumerate().map(output).collect()
}
