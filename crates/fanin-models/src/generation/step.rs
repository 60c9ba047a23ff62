//! One step: the decoder's call, and the choice of a token for each sequence.

use std::sync::Arc;

use fanin::pool::Grain;
use fanin::{Call, Error, ErrorKind, Graph, LoadContext, Plan, Request, Tensor};
use parking_lot::Mutex;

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

/// A sequence's logits, and then its token.
#[derive(Clone)]
struct Draw {
    sampler: Arc<Mutex<Sampler>>,
    logits: Tensor,
    token: fanin::Result<u32>,
}

pub(crate) struct Stepper {
    decoder: Box<dyn Decoder>,
    /// Runs the samplers, off the runtime's workers.
    sampling: Plan,
}

impl Stepper {
    pub(crate) async fn load(
        name: &str,
        decoder: Box<dyn Decoder>,
        context: &LoadContext<'_>,
    ) -> fanin::Result<Self> {
        let mut graph = Graph::builder(format!("{name} sample"));
        let draws = graph.input_value::<Vec<Draw>>("draws");
        let tokens = graph.blocking("sample", draws, |mut draws: Vec<Draw>, call| {
            let grain = Grain::nanos_per_item(NANOS_PER_LOGIT * draws[0].logits.len() as f64);
            call.pool()?.parallel_chunks(&mut draws, 1, grain, |_, draws| {
                for Draw { sampler, logits, token } in draws {
                    let logits = logits.as_slice().map_err(Error::from);
                    *token = logits.and_then(|logits| sampler.lock().choose(logits));
                }
            });
            Ok(draws)
        });
        graph.output("tokens", tokens);
        Ok(Self { decoder, sampling: context.load_graph(&graph.build()?).await? })
    }

    /// If the step fails, its halves are tried apart, so that only the sequences at fault fail.
    pub(super) async fn run(&self, members: &[Member]) -> Outcomes {
        match self.attempt(members).await {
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

        let unanswered = || Err(Error::new(ErrorKind::InvalidReply, "the decoder gave no logits"));
        let wanting = members.iter().filter(|member| member.piece.wants_logits);
        let draw = |(member, logits): (&Member, _)| Draw {
            sampler: member.sampler.clone(),
            logits,
            token: unanswered(),
        };
        let mut draws: Vec<_> = wanting.zip(logits).map(draw).collect();
        if !draws.is_empty() {
            let request = Request::new().value("draws", draws);
            draws = call.run(&self.sampling, request).await?.take("tokens")?;
        }
        let mut tokens = draws.into_iter().map(|draw| draw.token);
        let mut next = || tokens.next().unwrap_or_else(unanswered);
        Ok(pieces.iter().map(|piece| piece.wants_logits.then(&mut next).transpose()).collect())
    }
}
