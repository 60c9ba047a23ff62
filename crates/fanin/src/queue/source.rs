//! The node that reads a queue.

use std::sync::Arc;

use super::channel::Channel;
use super::{Batch, Consumer};
use crate::base::error;
use crate::kernel::Barrier;
use crate::{Call, Error, Program, Reply, Result, Signature};

impl Consumer {
    /// A node without inputs that takes one batch for each run, and has its tensors as outputs.
    ///
    /// A run that ends while the queue is empty takes nothing. Once taken, a batch belongs to its run: if
    /// that fails or is cancelled, the batch is released and never delivered again. At the end of the
    /// data, runs fail with [`EndOfData`](crate::ErrorKind::EndOfData). Runs take batches in the order in
    /// which they started.
    ///
    /// # Several source nodes
    /// A run takes a batch from all of the source nodes that it needs, or from none. So their queues stay in step,
    /// as long as nothing else takes batches from them. That would be another consumer, `clear`, or a request whose
    /// outputs need only some of the nodes.
    ///
    /// A source node reads on its own, without waiting for the others, if it:
    /// - has a condition, or comes [after](crate::graph::NodeBuilder::after) another node;
    /// - is optional, or is needed only by a race;
    /// - has a layer or a retry, or is placed on a device;
    /// - is in another graph than they are, such as the body of a map.
    pub fn into_source(self) -> Program {
        let ports = self.channel.options.tensors.iter();
        let signature = ports
            .fold(Signature::new(), |all, port| all.output(port.name.clone(), port.ty.clone()));
        let consumer = Arc::new(self);
        Program::task(async move |call| Ok(consumer.next_for(&call).await?))
            .with_signature(signature)
            .reading_queue()
    }

    async fn next_for(&self, call: &Call) -> Result<Reply> {
        let batch = match call.run_handle().source_barrier(call.node_id()) {
            Some(barrier) => self.take_in_step(call, barrier).await?,
            None => self.take_alone(call).await?,
        };
        let ended = || error!(EndOfData, "the data of queue {:?} has ended", self.channel.name);
        Ok(batch.ok_or_else(ended)?.into_iter().collect())
    }

    async fn take_alone(&self, call: &Call) -> Result<Option<Batch>> {
        let Some(front) = self.front().await? else { return Ok(None) };
        check_running(call)?;
        Ok(Some(front.pop()))
    }

    /// It holds no batch while it waits for the other nodes, since another reader of the queue may need that to go on.
    async fn take_in_step(&self, call: &Call, barrier: &Barrier) -> Result<Option<Batch>> {
        if self.peek_specs().await?.is_none() {
            return Ok(None);
        }
        check_running(call)?;
        barrier.arrive();
        let mut arrival = Arrival { channel: &self.channel, barrier, has_taken: false };
        barrier.opened().await;
        let batch = self.recv().await;
        arrival.has_taken = true;
        batch
    }
}

/// A batch that arrives just as the run ends is left for the next.
fn check_running(call: &Call) -> Result<()> {
    if call.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
}

/// A node's place at the barrier. Once that is open the other nodes take their batches, so this one's must go too.
struct Arrival<'a> {
    channel: &'a Channel,
    barrier: &'a Barrier,
    has_taken: bool,
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        if !self.has_taken && !self.barrier.try_leave() {
            drop(self.channel.change(|state| state.entries.pop_front()));
        }
    }
}
