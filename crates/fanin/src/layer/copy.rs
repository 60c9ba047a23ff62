//! Copying tensors' rows, away from Tokio's workers if there are many.

use smallvec::SmallVec;

use crate::base::{Tasks, error};
use crate::{Call, Data, Reply, Tensor, TensorMut};

/// Copying more elements than this would hold up a Tokio worker for over about 100 µs.
pub(super) const COPIED_IN_PLACE: usize = 1 << 17;
/// Rows without elements take no memory, so nothing else limits how many calls or runs they could be split into.
pub(crate) const MOST_EMPTY_ROWS: usize = 1 << 16;

pub(crate) type Extents = SmallVec<[usize; 4]>;

/// Where an axis is padded, and so where it is trimmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Start,
    End,
}

/// One output, to be made of the rows of `parts`.
pub(crate) struct Stack {
    pub(crate) index: usize,
    pub(crate) shape: Extents,
    pub(crate) parts: Vec<Tensor>,
}

pub(super) async fn copying<T: Send + 'static>(
    tasks: &Tasks,
    elements: usize,
    copy: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    if elements <= COPIED_IN_PLACE { copy() } else { tasks.spawn_blocking(copy).await? }
}

/// `outputs`, with each of `stacks` in place of one.
pub(crate) async fn assemble(
    call: Call,
    mut outputs: Vec<Data>,
    mut stacks: Vec<Stack>,
    side: Side,
) -> anyhow::Result<Reply> {
    let mut elements = 0;
    for tensor in stacks.iter_mut().flat_map(|stack| &mut stack.parts) {
        elements += tensor.len();
        *tensor = tensor.to_host().await.map_err(|cause| error!(TransferFailed, "{cause}"))?;
    }
    let tasks = call.resources().tasks.clone();
    let copy = move || {
        for Stack { index, shape, parts } in stacks {
            outputs[index] =
                stack(call.alloc_output(index, parts[0].dtype(), shape)?, &parts, side)?;
        }
        Ok(outputs.into())
    };
    copying(&tasks, elements, copy).await
}

pub(super) fn stack<'a>(
    mut target: TensorMut,
    parts: impl IntoIterator<Item = &'a Tensor>,
    side: Side,
) -> anyhow::Result<Data> {
    let mut row = 0;
    for part in parts {
        match side {
            Side::Start => target.paste_at_end(row, part)?,
            Side::End => target.paste(row, part)?,
        }
        row += part.shape()[0];
    }
    Ok(target.into())
}
