//! One call's way through the batcher.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;

use anyhow::Context;
use futures::future::{Either, select};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;

use super::evidence::Evidence;
use super::layout::Form;
use super::room::{Batch, Failure, Room, Seat, Waiter};
use super::rows;
use crate::layer::ReservedSlot;
use crate::{Call, Data, Error, Kernel, KernelInfo, Reply, Result, async_trait};

/// How many parts of one split call queue at once: enough for replicas, and few enough for other calls
/// to get in between.
const PIECES_AT_ONCE: usize = 8;

pub(super) struct Batched {
    inner: Arc<dyn Kernel>,
    room: Arc<Room>,
}

enum Turn {
    Alone(ReservedSlot),
    Together(Seat),
}

#[async_trait]
impl Kernel for Batched {
    fn info(&self) -> &KernelInfo {
        self.inner.info()
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let Room { layout, options, evidence, .. } = &*self.room;
        let form = layout.form(&call)?;
        if form.rows == 0 {
            return self.call_without_rows(call).await;
        }
        let follows_rows = || evidence.as_ref().is_none_or(Evidence::allows_batches);
        if self.info().couples_rows() || !follows_rows() || !layout.is_regular(&call, &form) {
            return self.inner.call(call).await;
        }
        if form.rows <= options.max_rows {
            return self.submit(call, form).await;
        }
        let pieces = self.call_in_pieces(&call, &form).await;
        // Pieces that were all of one size prove nothing.
        if pieces.is_ok()
            && options.max_rows > 1
            && evidence.as_ref().is_some_and(|it| !it.proves_rows())
        {
            self.call_alone(layout.piece(&call, 0..1)?, &Form { rows: 1, ..form.clone() }).await?;
        }
        if !follows_rows() {
            return self.inner.call(call).await;
        }
        rows::rejoin(call, form.rows, pieces?).await
    }
}

impl Batched {
    pub(super) fn new(inner: Arc<dyn Kernel>, room: Room) -> Self {
        Self { inner, room: Arc::new(room) }
    }

    /// A signature says what the outputs are. If it only hints, the kernel knows better, but many an
    /// engine fails on an empty tensor.
    async fn call_without_rows(&self, call: Call) -> anyhow::Result<Reply> {
        if self.room.evidence.is_some()
            && let Ok(reply) = self.inner.call(call.fork()).await
        {
            return Ok(reply);
        }
        Ok(rows::none(&call, self.info().signature())?)
    }

    async fn call_in_pieces(&self, whole: &Call, form: &Form) -> anyhow::Result<Vec<Vec<Data>>> {
        let (layout, most) = (&self.room.layout, self.room.options.max_rows);
        let submit_from = |start: usize| async move {
            let rows = most.min(form.rows - start);
            let piece = layout.piece(whole, start..start + rows)?;
            let reply = self.submit(piece, Form { rows, ..form.clone() }).await?;
            anyhow::Ok(reply.into_iter().collect())
        };
        let pieces = stream::iter((0..form.rows).step_by(most)).map(submit_from);
        pieces.buffered(PIECES_AT_ONCE).try_collect().await
    }

    async fn submit(&self, call: Call, form: Form) -> anyhow::Result<Reply> {
        let turn = self.wait_for_turn(&call, &form).await?;
        let Seat { batch, first_row, members, is_padded } = match turn {
            Turn::Alone(slot) => return self.call_alone(call.with_slot(slot), &form).await,
            Turn::Together(seat) => seat,
        };
        match batch.await {
            Ok(outputs) => {
                let form = if is_padded { form } else { Form::of_rows(form.rows) };
                self.room.layout.share(call, &form, first_row, &outputs).await
            }
            Err(Failure::WrongHint) => self.call_alone(call, &form).await,
            Err(Failure::Reply(error)) => Err(error.into()),
            Err(Failure::Call(error)) if error.is_transient() => Err(error.into()),
            Err(Failure::Call(_)) if self.room.options.isolates => {
                self.call_alone(call, &form).await
            }
            Err(Failure::Call(error)) => {
                let message = format!("a batch that {members} calls shared failed: {error}");
                Err(error).context(message)
            }
        }
    }

    async fn call_alone(&self, call: Call, form: &Form) -> anyhow::Result<Reply> {
        let Room { layout, evidence, .. } = &*self.room;
        let Some(evidence) = evidence else {
            return Ok(layout.check(self.inner.call(call).await?, form)?.into());
        };
        let expected = evidence.expect(layout, &call, form);
        let reply = self.inner.call(call).await?;
        evidence.weigh(form, &expected, &reply);
        Ok(reply)
    }

    /// Waits for a slot, or to be taken along by a call that has got one.
    async fn wait_for_turn(&self, call: &Call, form: &Form) -> anyhow::Result<Turn> {
        let (invite, mut invited) = oneshot::channel();
        let place = self.room.enter(Waiter { call: call.fork(), form: form.clone(), invite });
        let reserving = async {
            let patience = self.room.patience(call, form);
            if !patience.is_zero() {
                tokio::time::sleep(patience).await;
            }
            self.room.site.reserve(call).await
        };
        let slot = match select(&mut invited, pin!(reserving)).await {
            Either::Left((seat, _)) => return Ok(Turn::Together(seat?)),
            Either::Right((slot, _)) => slot,
        };
        let members = place.gather(slot.as_ref().ok());
        match members.len() {
            0 => drop(slot),
            1 => return Ok(Turn::Alone(slot?)),
            _ => self.seat(members, slot?),
        }
        Ok(Turn::Together(invited.await?))
    }

    fn seat(&self, waiters: Vec<Waiter>, slot: ReservedSlot) {
        let members = waiters.len();
        let form = waiters[1..].iter().fold(waiters[0].form.clone(), |all, it| all.plus(&it.form));
        let is_padded = waiters.iter().any(|it| it.form.extents != form.extents);
        let (calls, invites): (Vec<_>, Vec<_>) =
            waiters.into_iter().map(|it| (it.call, (it.invite, it.form.rows))).unzip();
        let batch = self.batch(calls, form, is_padded, slot);
        let mut first_row = 0;
        for (invite, rows) in invites {
            _ = invite.send(Seat { batch: batch.clone(), first_row, members, is_padded });
            first_row += rows;
        }
    }

    fn batch(
        &self,
        mut calls: Vec<Call>,
        form: Form,
        is_padded: bool,
        slot: ReservedSlot,
    ) -> Batch {
        let (inner, room) = (self.inner.clone(), self.room.clone());
        let elements = room.layout.width(&calls[0], &form).saturating_mul(form.rows);
        let expected = room.evidence.as_ref().map(|it| it.expect(&room.layout, &calls[0], &form));
        let merge = {
            let (room, form) = (room.clone(), form.clone());
            move || {
                let inputs = room.layout.join(&calls, &form)?;
                Ok(calls.remove(0).merge(calls, inputs).with_slot(slot))
            }
        };
        let calling = async move { inner.call(rows::copying(elements, merge).await?).await };
        let outcome = async move {
            let reply: Result<Reply> = match AssertUnwindSafe(calling).catch_unwind().await {
                Ok(reply) => reply.map_err(Error::from),
                Err(payload) => Err(Error::from_panic(&*payload)),
            };
            let reply = reply.map_err(Failure::Call)?;
            let Some((evidence, expected)) = room.evidence.as_ref().zip(expected) else {
                return room.layout.check(reply, &form).map(Arc::from).map_err(Failure::Reply);
            };
            let is_as_hinted = evidence.weigh(&form, &expected, &reply);
            let can_be_shared = evidence.proves_rows() && (is_as_hinted || !is_padded);
            if can_be_shared { Ok(reply.into_iter().collect()) } else { Err(Failure::WrongHint) }
        };
        outcome.boxed().shared()
    }
}
