//! What one would write by hand: for each run, a task for each node and a oneshot for each edge,
//! with a child token and a `select!` in each task.

use std::sync::Arc;

use fanin::Tensor;
use tokio::sync::oneshot::{self, Receiver, Sender};
use tokio_util::sync::CancellationToken;

use super::{Contender, Probe, Shape};

#[derive(Clone)]
pub struct PlainTokio {
    shape: Arc<Shape>,
    children: Arc<[Vec<usize>]>,
    probe: Probe,
}

impl Contender for PlainTokio {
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
        let token = CancellationToken::new();
        let mut inboxes: Vec<Vec<Receiver<Tensor>>> =
            self.shape.parents.iter().map(|parents| Vec::with_capacity(parents.len())).collect();
        inboxes.push(Vec::new());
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
            let token = token.child_token();
            tokio::spawn(async move {
                tokio::select! {
                    biased;
                    _ = work => {}
                    () = token.cancelled() => {}
                }
            });
        }

        let cancel_if_dropped = token.drop_guard();
        let output = inboxes[self.shape.len()].remove(0).await?;
        cancel_if_dropped.disarm();
        Ok(output)
    }
}

async fn forward(
    node: usize,
    probe: Probe,
    mut first: Option<Tensor>,
    inbox: Vec<Receiver<Tensor>>,
    mut outbox: Vec<Sender<Tensor>>,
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
