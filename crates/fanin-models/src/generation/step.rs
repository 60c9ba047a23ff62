//! One step: the decoder's call, and the choice of a token for each sequence.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use fanin::pool::{Grain, Pool};
use fanin::{Call, Error, ErrorKind, Reply, Tensor, Workers};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::decoder::{Decoder, Piece};
use super::sampler::Sampler;

/// About what choosing a token takes, for each logit.
const NANOS_PER_LOGIT: f64 = 2.0;

/// A sequence's part in a step.
pub(super) struct Member {
    pub(super) call: Call,
    pub(super) piece: Piece,
    pub(super) sampler: Arc<Mutex<Sampler>>,
}

/// For each member, its next token if it wanted one.
pub(super) type Outcomes = Vec<fanin::Result<Option<u32>>>;

pub(crate) struct Stepper {
    decoder: Box<dyn Decoder>,
    /// Run the samplers. As blocking closures, they would queue behind prompts that are being tokenised.
    workers: Workers,
}

impl Stepper {
    pub(crate) fn new(decoder: Box<dyn Decoder>, workers: Workers) -> Self {
        Self { decoder, workers }
    }

    /// If the step fails, its halves are tried apart, so that only the sequences at fault fail.
    pub(super) async fn run(&self, members: &[Member]) -> Outcomes {
        let attempt = AssertUnwindSafe(self.attempt(members)).catch_unwind().await;
        match attempt.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))) {
            Ok(outcomes) => outcomes,
            Err(error) if members.len() == 1 => vec![Err(error)],
            Err(_) => {
                let (first, second) = members.split_at(members.len() / 2);
                let mut outcomes = Box::pin(self.run(first)).await;
                outcomes.extend(Box::pin(self.run(second)).await);
                outcomes
            }
        }
    }

    async fn attempt(&self, members: &[Member]) -> fanin::Result<Outcomes> {
        let mut calls = members.iter().map(|member| member.call.with_inputs([]));
        let call = calls.next().expect("a step has members").merge(calls, []);
        let pieces: Vec<_> = members.iter().map(|member| &member.piece).collect();
        let logits = self.decoder.step(&call, &pieces).await?;

        let mut logits = logits.into_iter();
        let mut draws = Vec::new();
        for (member, piece) in members.iter().zip(pieces) {
            let missing = || Error::new(ErrorKind::InvalidReply, "the decoder gave too few logits");
            let logits =
                piece.wants_logits.then(|| logits.next().ok_or_else(missing)).transpose()?;
            draws.push(logits.map(|logits| (member.sampler.clone(), logits)));
        }
        let (sender, outcomes) = oneshot::channel();
        let sample = move |call: &mut Call| {
            _ = sender.send(choose_all(call.pool()?, &draws));
            Ok(Reply::value(()))
        };
        self.workers.run(call, sample).await?;
        Ok(outcomes.await.expect("the job has ended"))
    }
}

/// A sequence's sampler, and the logits that it chooses from.
type Draw = (Arc<Mutex<Sampler>>, Tensor);

fn choose_all(pool: &Pool, draws: &[Option<Draw>]) -> Outcomes {
    let width = draws.iter().flatten().next().map_or(0, |(_, logits)| logits.len());
    let mut all: Vec<_> = draws.iter().map(|draw| (draw, Ok(None))).collect();
    pool.parallel_chunks(
        &mut all,
        1,
        Grain::nanos_per_item(NANOS_PER_LOGIT * width as f64),
        |_, all| {
            for (draw, outcome) in all {
                let choose = |(sampler, logits): &(Arc<Mutex<Sampler>>, Tensor)| {
                    sampler.lock().choose(logits.as_slice()?)
                };
                *outcome = draw.as_ref().map(choose).transpose();
            }
        },
    );
    all.into_iter().map(|(_, outcome)| outcome).collect()
}
