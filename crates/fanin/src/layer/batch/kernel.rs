//! One call's way through the batcher.

use std::pin::pin;

use futures::future::{Either, select};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;

use super::evidence::Evidence;
use super::layout::BatchShape;
use super::queue::{BatchQueue, Waiter};
use super::rows;
use super::shared::{BatchKernel, BatchMember, Outcome};
use crate::base::error;
use crate::layer::ReservedSlot;
use crate::layer::copy::MOST_EMPTY_ROWS;
use crate::{Call, Data, Kernel, KernelInfo, Reply, async_trait};

/// How many parts of one split call queue at once: enough for replicas, and few enough for other calls
/// to get in between.
const PIECES_AT_ONCE: usize = 8;

pub(super) struct Batched(pub(super) BatchQueue);

#[async_trait]
impl Kernel for Batched {
    fn info(&self) -> &KernelInfo {
        self.0.kernel.inner.info()
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let BatchKernel { inner, layout, evidence, .. } = &*self.0.kernel;
        let (shape, max_rows) = (layout.shape(&call)?, self.0.options.max_rows);
        if shape.rows == 0 {
            return self.call_without_rows(call).await;
        }
        let follows_rows = || evidence.as_ref().is_none_or(Evidence::allows_batches);
        if self.info().couples_rows() || !follows_rows() || !layout.is_regular(&call, &shape) {
            return inner.call(call).await;
        }
        if shape.rows <= max_rows {
            return self.submit(call, shape).await;
        }
        if shape.rows > MOST_EMPTY_ROWS && layout.width(&call, &shape) == 0 {
            let rows = shape.rows;
            Err(error!(
                InvalidInput,
                "its inputs have {rows} empty rows, and at most {MOST_EMPTY_ROWS} are split"
            ))?;
        }
        let pieces = self.call_in_pieces(&call, &shape).await;
        // Pieces that were all of one size prove nothing.
        if pieces.is_ok() && max_rows > 1 && evidence.as_ref().is_some_and(|it| !it.proves_rows()) {
            self.call_alone(
                layout.piece(&layout.muted(&call), shape.rows, 0..1)?,
                &BatchShape { rows: 1, ..shape.clone() },
            )
            .await?;
        }
        if !follows_rows() {
            return inner.call(if call.has_emitted() { layout.muted(&call) } else { call }).await;
        }
        rows::rejoin(call, shape.rows, pieces?).await
    }
}

impl Batched {
    /// A signature says what the outputs are. If it only hints, the kernel knows better, but many an
    /// engine fails on an empty tensor.
    async fn call_without_rows(&self, call: Call) -> anyhow::Result<Reply> {
        if self.0.kernel.evidence.is_some()
            && let Ok(reply) = self.0.kernel.inner.call(call.fork()).await
        {
            return Ok(reply);
        }
        Ok(rows::none(&call, self.info().signature())?)
    }

    async fn call_in_pieces(
        &self,
        whole: &Call,
        shape: &BatchShape,
    ) -> anyhow::Result<Vec<Vec<Data>>> {
        let most = self.0.options.max_rows;
        let submit_from = |start: usize| async move {
            // A kernel that is always ready would otherwise keep the worker until the last piece.
            tokio::task::coop::consume_budget().await;
            let rows = most.min(shape.rows - start);
            let piece = self.0.kernel.layout.piece(whole, shape.rows, start..start + rows)?;
            let reply = self.submit(piece, BatchShape { rows, ..shape.clone() }).await?;
            anyhow::Ok(reply.into_iter().collect())
        };
        let pieces = stream::iter((0..shape.rows).step_by(most)).map(submit_from);
        // Items are to come in the order of their rows.
        let at_once = if self.0.kernel.layout.is_streaming(whole) { 1 } else { PIECES_AT_ONCE };
        pieces.buffered(at_once).try_collect().await
    }

    async fn submit(&self, call: Call, shape: BatchShape) -> anyhow::Result<Reply> {
        if self.info().has_one_emitter && self.0.kernel.layout.is_streaming(&call) {
            return self.call_alone(call, &shape).await;
        }
        let mut place = match self.wait_for_slot(&call, &shape).await? {
            Either::Left(slot) => return self.call_alone(call.with_slot(slot), &shape).await,
            Either::Right(member) => Some(member),
        };
        while let Some(mut member) = place {
            place = match member.outcome(&call).await {
                Outcome::Outputs(outputs) => {
                    let shape =
                        if member.is_padded { shape } else { BatchShape::of_rows(shape.rows) };
                    return self
                        .0
                        .kernel
                        .layout
                        .share(call, &shape, member.first_row, &outputs)
                        .await;
                }
                Outcome::Failed(error) => return Err(error.into()),
                Outcome::Halved(places) => places[member.index].clone(),
                Outcome::Dissolved => None,
            };
        }
        self.call_alone(call, &shape).await
    }

    async fn call_alone(&self, call: Call, shape: &BatchShape) -> anyhow::Result<Reply> {
        let BatchKernel { inner, layout, evidence, .. } = &*self.0.kernel;
        let Some(evidence) = evidence else {
            return Ok(layout.check(inner.call(call).await?, shape)?.into());
        };
        let expected = evidence.expect(layout, &call, shape);
        let reply = inner.call(call).await?;
        evidence.weigh(shape, &expected, &reply);
        Ok(reply)
    }

    /// Returns a slot for this call alone, or its place in a batch, which it leads or is taken along in.
    async fn wait_for_slot(
        &self,
        call: &Call,
        shape: &BatchShape,
    ) -> anyhow::Result<Either<ReservedSlot, BatchMember>> {
        let (invite, mut invited) = oneshot::channel();
        let entry = self.0.push(Waiter { call: call.fork(), shape: shape.clone(), invite });
        let reserving = async {
            let patience = entry.patience(call, shape);
            if !patience.is_zero() {
                tokio::time::sleep(patience).await;
            }
            self.0.site.reserve_for_batch(call, entry.is_partial).await
        };
        let slot = match select(&mut invited, pin!(reserving)).await {
            Either::Left((member, _)) => return Ok(Either::Right(member?)),
            Either::Right((slot, _)) => slot,
        };
        let waiters = entry.gather(slot.as_ref().ok());
        match waiters.len() {
            0 => drop(slot),
            1 => return Ok(Either::Left(slot?)),
            _ => {
                let (calls, invites): (_, Vec<_>) =
                    waiters.into_iter().map(|it| ((it.call, it.shape), it.invite)).unzip();
                for (invite, member) in
                    invites.into_iter().zip(self.0.kernel.join(calls, Some(slot?)))
                {
                    _ = invite.send(member);
                }
            }
        }
        Ok(Either::Right(invited.await?))
    }
}
