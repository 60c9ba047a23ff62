//! Brings tensors to the host for those who cannot read them where they are.

use std::pin::pin;
use std::sync::Arc;

use futures::future::{Either, select, try_join_all};

use super::{Lease, Span, wait};
use crate::error::error;
use crate::{Call, Data, MemorySpace, Result, Tensor};

/// Replaces each input that is neither on the host nor readable where it is with its download.
pub(super) async fn fetch_inputs(
    call: &mut Call,
    can_read: impl Fn(&MemorySpace) -> bool,
) -> Result<()> {
    let is_remote = |data: &Data| data.space().is_some_and(|space| !can_read(space));
    if call.inputs_mut().iter().flatten().any(is_remote) {
        let _copying = Span::download_inputs(call);
        let remote = call.inputs_mut().iter_mut().flatten().filter(|data| is_remote(data));
        // Boxed, to keep every call's future small.
        Box::pin(try_join_all(remote.map(download))).await?;
    }
    Ok(())
}

/// How many elements of the call's inputs are in `space`.
pub(super) fn elements_in(call: &Call, space: &MemorySpace) -> usize {
    let tensors = (0..call.input_count()).filter_map(|index| call.input(index).ok());
    tensors.filter(|tensor| tensor.space() == Some(space)).map(Tensor::len).sum()
}

/// Downloads an output in a task of its own, so that the nodes that read it need not wait.
#[cold]
pub(super) fn fetch_output(lease: &Arc<Lease>, index: usize, mut data: Data) {
    let run = lease.clone();
    lease.state().spawn_for_run(async move {
        let producer = run.schedule.producer(&run.plan.graph, run.schedule.outputs()[index]);
        let copying = Span::download_output(&run, producer);
        let ending = wait::ending(run.token(), run.deadline);
        let fetched = match select(pin!(download(&mut data)), pin!(ending)).await {
            Either::Left((fetched, _)) => fetched,
            Either::Right(_) => {
                run.has_ended();
                return;
            }
        };
        drop(copying);
        match fetched {
            Ok(()) => run.set_output(index, data),
            Err(error) => run.fail(error),
        }
    });
}

pub(super) async fn download(data: &mut Data) -> Result<()> {
    if let Some(tensor) = data.get::<Tensor>() {
        *data = tensor.to_host().await.map_err(|cause| error!(TransferFailed, "{cause}"))?.into();
    }
    Ok(())
}
