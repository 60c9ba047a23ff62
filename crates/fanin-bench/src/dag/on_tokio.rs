//! What one would write by hand: for each run, a task for each node and a oneshot for each edge.

use std::sync::Arc;

use fanin::Tensor;
use smallvec::SmallVec;
use tokio::sync::oneshot::{self, Receiver, Sender};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Contender, Probe, Shape};

/// With a child token and a `select!` in each task, so that a run can be cancelled.
pub type PlainTokio = OnTokio<true>;
/// With no token, no deadline and no check.
pub type LeanTokio = OnTokio<false>;

/// Most nodes have few edges, which code for one fixed graph would keep in variables.
type Edges<T> = SmallVec<[T; 2]>;

#[derive(Clone)]
pub struct OnTokio<const CANCELS: bool> {
    shape: Arc<Shape>,
    children: Arc<[Vec<usize>]>,
    probe: Probe,
}

impl<const CANCELS: bool> Contender for OnTokio<CANCELS> {
    const HAS_DEADLINES: bool = CANCELS;

    async fn prepare(
        shape: &Arc<Shape>,
        probe: Probe,
        callers: usize,
    ) -> anyhow::Result<Vec<Self>> {
        // One past the last node stands for the caller.
        let mut children = vec![Vec::new(); shape.len()];
        children[shape.len() - 1].push(shape.len());
        for (node, parents) in shape.parents.iter().enumerate() {
            parents.iter().for_each(|&parent| children[parent].push(node));
        }
        Ok(vec![Self { shape: shape.clone(), children: children.into(), probe }; callers])
    }

    async fn run(&mut self, input: Tensor) -> anyhow::Result<Tensor> {
        let token = CANCELS.then(CancellationToken::new);
        let edges = self.shape.parents.iter().map(Vec::len).chain([1]);
        let mut inboxes: Vec<Edges<Receiver<Tensor>>> = edges.map(Edges::with_capacity).collect();
        let mut input = Some(input);

        for (node, children) in self.children.iter().enumerate() {
            let edge = |&child: &usize| {
                let (sender, receiver) = oneshot::channel();
                inboxes[child].push(receiver);
                sender
            };
            let outbox = children.iter().map(edge).collect();
            let work =
                forward(node, self.probe, input.take(), std::mem::take(&mut inboxes[node]), outbox);
            let Some(token) = token.as_ref().map(CancellationToken::child_token) else {
                tokio::spawn(work);
                continue;
            };
            tokio::spawn(async move {
                tokio::select! {
                    biased;
                    _ = work => {}
                    () = token.cancelled() => {}
                }
            });
        }

        let cancel_if_dropped = token.map(CancellationToken::drop_guard);
        let output = inboxes[self.shape.len()].remove(0).await?;
        cancel_if_dropped.map(DropGuard::disarm);
        Ok(output)
    }
}

async fn forward(
    node: usize,
    probe: Probe,
    mut first: Option<Tensor>,
    inbox: Edges<Receiver<Tensor>>,
    mut outbox: Edges<Sender<Tensor>>,
) -> Option<()> {
    for parent in inbox {
        first.get_or_insert(parent.await.ok()?);
    }
    probe.visit(node).await;
    let (tensor, last) = (first?, outbox.pop()?);
    for child in outbox {
        child.send(tensor.clone()).ok()?;
    }
    last.send(tensor).ok()
}
