//! How a node sends items to its caller while it runs.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::{Either, select};
use tokio::sync::mpsc;

use super::Call;
use crate::base::{NodeId, Sink, error};
use crate::observe::{Counter, Probe};
use crate::{CancellationToken, Error, Result, Type};

/// A node's end of a [`Channel`](crate::graph::Channel). A typed closure gets it as an argument, and any other kernel
/// from [`Call::emitter`]. It is cheap to clone, and may go to another thread.
pub struct Emitter<T> {
    /// `None` if the caller does not read the channel.
    sender: Option<mpsc::Sender<T>>,
    cancellation: CancellationToken,
    is_in_batch: bool,
    gate: Option<Arc<EmitGate>>,
    probe: Option<(Arc<Probe>, NodeId)>,
}

impl<T> Emitter<T> {
    /// Sends `item` to the caller, and waits first if that has 32 items still to read. If the caller does not read
    /// this channel, the item is dropped.
    ///
    /// # Errors
    /// [`Cancelled`](crate::ErrorKind::Cancelled) if nobody wants this call's result any more. A member of a batch drops
    /// the item instead, so that the others go on. It also fails if another attempt at the same call has emitted, so
    /// that no item comes twice.
    ///
    /// # Cancel safety
    /// If the future is dropped, the item is not sent.
    pub async fn emit(&self, item: T) -> Result<()> {
        let unwanted = || if self.is_in_batch { Ok(()) } else { Err(Error::cancelled()) };
        let is_cancelled = self.cancellation.is_cancelled();
        let Some(sender) = self.sender.as_ref().filter(|_| !is_cancelled) else {
            tokio::task::coop::consume_budget().await;
            return if is_cancelled { unwanted() } else { Ok(()) };
        };
        if self.gate.as_ref().is_some_and(|gate| !gate.claim()) {
            return Err(error!(
                KernelFailed,
                "another attempt at this call has emitted items already"
            ));
        }
        match select(pin!(sender.send(item)), pin!(self.cancellation.cancelled())).await {
            Either::Left((Ok(()), _)) => {}
            Either::Left((Err(_), _)) | Either::Right(_) => return unwanted(),
        }
        if let Some((probe, node)) = &self.probe {
            probe.count(*node, Counter::Emitted, 1);
        }
        Ok(())
    }

    /// As [`Emitter::emit`], for a blocking closure or a device's thread. A slow reader keeps that thread and the
    /// call's slot busy.
    ///
    /// # Errors
    /// As [`Emitter::emit`].
    pub fn blocking_emit(&self, item: T) -> Result<()> {
        futures::executor::block_on(tokio::task::coop::unconstrained(self.emit(item)))
    }

    /// Whether the caller reads this channel. If not, the work of making items can be saved.
    pub fn has_reader(&self) -> bool {
        self.sender.is_some()
    }
}

impl<T> Clone for Emitter<T> {
    fn clone(&self) -> Self {
        Self {
            sender: self.sender.clone(),
            cancellation: self.cancellation.clone(),
            is_in_batch: self.is_in_batch,
            gate: self.gate.clone(),
            probe: self.probe.clone(),
        }
    }
}

impl<T> fmt::Debug for Emitter<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Emitter").field("has_reader", &self.has_reader()).finish_non_exhaustive()
    }
}

impl Call {
    /// The emitter for the [channel](crate::graph::NodeBuilder::emits) that is wired to the input at `index`.
    ///
    /// # Errors
    /// If that input is not a channel of `T`, or this is a batch whose callers read it: see [`Call::members`].
    pub fn emitter<T: Send + 'static>(&self, index: usize) -> Result<Emitter<T>> {
        if self.merged_from().is_some_and(|members| members.iter().any(|it| it.has_input(index))) {
            return Err(error!(
                KernelFailed,
                "a batch has no emitter: ask each of `Call::members`"
            ));
        }
        let mut sender = None;
        if self.has_input(index) || index >= self.input_count() {
            let data = self.data(index)?;
            let wrong = || {
                error!(
                    KernelFailed,
                    "input {index}: expected {}, got {}",
                    Type::channel::<T>(),
                    data.ty()
                )
            };
            sender = Some(data.get().and_then(Sink::sender).ok_or_else(wrong)?.clone());
        }
        Ok(Emitter {
            sender,
            cancellation: self.cancellation().clone(),
            is_in_batch: self.claim.layered.as_ref().is_some_and(|it| it.is_member),
            gate: self.emit_gate().cloned(),
            probe: self.params().probe.clone().map(|probe| (probe, self.node_id())),
        })
    }

    /// Whether this call, a [fork](Call::fork) of it or a run inside one has emitted an item to the caller. No other
    /// attempt can emit then, so a layer should not make one.
    pub fn has_emitted(&self) -> bool {
        self.claim.layered.is_some() && self.emit_gate().is_some_and(|gate| gate.is_claimed())
    }

    pub(crate) fn emit_gate(&self) -> Option<&Arc<EmitGate>> {
        self.claim.layered.as_ref().map_or(&self.params().emit_gate, |it| &it.emit_gate).as_ref()
    }
}

/// Lets only one attempt at a call emit. The gates of a streaming run form a tree, as its calls and nested runs do.
#[derive(Default)]
pub(crate) struct EmitGate {
    /// With the number under which this one competes there.
    parent: Option<(Arc<EmitGate>, u32)>,
    forks: AtomicU32,
    /// Zero, or who has emitted first. It publishes no memory.
    winner: AtomicU32,
}

/// The call itself, with the parts that it is split into and the runs that it starts. Forks have higher numbers.
const ITSELF: u32 = 1;

impl EmitGate {
    pub(super) fn for_part(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { parent: Some((self.clone(), ITSELF)), ..Self::default() })
    }

    pub(super) fn for_fork(self: &Arc<Self>) -> Arc<Self> {
        let number = self.forks.fetch_add(1, Relaxed).saturating_add(ITSELF + 1);
        Arc::new(Self { parent: Some((self.clone(), number)), ..Self::default() })
    }

    /// Whether another fork of the same call has emitted.
    pub(crate) fn is_shut_out(&self) -> bool {
        self.parent
            .as_ref()
            .is_some_and(|(parent, own)| ![0, *own].contains(&parent.winner.load(Relaxed)))
    }

    fn is_claimed(&self) -> bool {
        self.winner.load(Relaxed) != 0
    }

    fn claim(&self) -> bool {
        let mut path = std::iter::successors(Some((self, ITSELF)), |(gate, _)| {
            gate.parent.as_ref().map(|(parent, number)| (&**parent, *number))
        });
        path.all(|(gate, number)| {
            let first = gate
                .winner
                .fetch_update(Relaxed, Relaxed, |winner| (winner == 0).then_some(number));
            first.err().is_none_or(|winner| winner == number)
        })
    }
}
