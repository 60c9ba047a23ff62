//! Runs steps for all the sequences of one decoder.
//!
//! It has no task of its own. One of the waiting calls drives it, and when that one leaves the next takes over, even in
//! the middle of a step. So deadlines, cancellation, `replace` and shutdown need nothing beyond what any call has.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use fanin::{Call, Emitter, Error, ErrorKind};
use futures::FutureExt;
use futures::future::{BoxFuture, Either, select};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::decoder::PAGE_TOKENS;
use super::metrics;
use super::pages::Owner;
use super::policy::{Choice, Limits, Policy, Sequence, SequenceId};
use super::sampler::Sampler;
use super::step::{Member, Outcomes, Stepper};
use super::transcript::{Completion, Transcript};
use crate::invalid;

/// A sequence pauses while this many of its pieces wait to be emitted.
const UNSENT: usize = 4;

/// One text to generate.
#[derive(Clone)]
pub(crate) struct Job {
    /// It is not empty.
    pub(crate) prompt: Vec<u32>,
    /// The most tokens of the prompt and the text together.
    pub(crate) longest: usize,
    pub(crate) sampler: Sampler,
    pub(crate) transcript: Transcript,
}

pub(crate) struct Scheduler {
    stepper: Arc<Stepper>,
    state: Mutex<State>,
    /// Held by the call that drives it.
    turn: tokio::sync::Mutex<()>,
}

struct State {
    policy: Policy,
    /// These are the policy's sequences.
    clients: HashMap<SequenceId, Client>,
    next_id: SequenceId,
    step: Option<Step>,
    driver: Waker,
}

/// What a sequence has besides its place in the policy.
struct Client {
    call: Call,
    sampler: Arc<Mutex<Sampler>>,
    transcript: Transcript,
    prompt_tokens: usize,
    longest: usize,
    /// When it arrived, or got its latest token.
    since: Instant,
    pieces: mpsc::Sender<String>,
    end: oneshot::Sender<fanin::Result<Completion>>,
}

struct Step {
    /// Each with how many of its tokens the step computes.
    members: Vec<(SequenceId, usize)>,
    started: Instant,
    outcomes: BoxFuture<'static, Outcomes>,
}

impl Scheduler {
    pub(crate) fn new(stepper: Stepper, limits: Limits) -> Self {
        let (clients, next_id, step) = Default::default();
        let state = State {
            policy: Policy::new(limits),
            clients,
            next_id,
            step,
            driver: Waker::noop().clone(),
        };
        Self { stepper: stepper.into(), state: state.into(), turn: tokio::sync::Mutex::default() }
    }

    /// Dropping the future frees the sequence's pages.
    pub(crate) async fn generate(
        &self,
        call: &Call,
        job: Job,
        emitter: Emitter<String>,
    ) -> fanin::Result<Completion> {
        let ((pieces, mut unsent), (end, ended)) = (mpsc::channel(UNSENT), oneshot::channel());
        let id = self.state.lock().join(call, job, pieces, end)?;
        let _leaves = Leaves(self, id);
        let deliver = async {
            while let Some(piece) = unsent.recv().await {
                self.state.lock().wake_if_idle();
                emitter.emit(piece).await?;
            }
            ended.await.unwrap_or_else(|_| {
                Err(Error::new(ErrorKind::Panicked, "the scheduler has panicked"))
            })
        };
        let drive = async {
            let _turn = self.turn.lock().await;
            poll_fn(|cx| self.state.lock().poll(&self.stepper, cx)).await
        };
        match select(pin!(deliver), pin!(drive)).await {
            Either::Left((completion, _)) => completion,
        }
    }
}

struct Leaves<'a>(&'a Scheduler, SequenceId);

impl Drop for Leaves<'_> {
    fn drop(&mut self) {
        let state = &mut *self.0.state.lock();
        state.remove(self.1);
        let is_unwanted =
            |step: &mut Step| !step.members.iter().any(|(id, _)| state.clients.contains_key(id));
        state.step.take_if(is_unwanted);
        state.wake_if_idle();
    }
}

impl State {
    fn join(
        &mut self,
        call: &Call,
        Job { prompt, longest, sampler, transcript }: Job,
        pieces: mpsc::Sender<String>,
        end: oneshot::Sender<fanin::Result<Completion>>,
    ) -> fanin::Result<SequenceId> {
        let (prompt_tokens, room) = (prompt.len(), self.policy.pages.capacity() * PAGE_TOKENS);
        if prompt_tokens >= room {
            return Err(invalid(format!(
                "the prompt has {prompt_tokens} tokens, and the cache has room for {room}, the reply's included"
            )));
        }
        let id = self.next_id;
        self.next_id += 1;
        let owner = match call.mixes_tenants() {
            true => Owner::Sequence(id),
            false => Owner::Tenant(call.tenant().map(Arc::from)),
        };
        let sequence = Sequence::new(prompt, owner, call.tenant_weight(), call.priority());
        self.policy.sequences.insert(id, sequence);
        let client = Client {
            call: call.with_inputs([]),
            sampler: Arc::new(sampler.into()),
            transcript,
            prompt_tokens,
            longest: longest.min(room),
            since: Instant::now(),
            pieces,
            end,
        };
        self.clients.insert(id, client);
        self.wake_if_idle();
        Ok(id)
    }

    fn remove(&mut self, id: SequenceId) -> Option<Client> {
        self.policy.remove(id);
        self.clients.remove(&id).inspect(|client| self.record_pages(&client.call))
    }

    fn wake_if_idle(&self) {
        if self.step.is_none() {
            self.driver.wake_by_ref();
        }
    }

    fn poll(&mut self, stepper: &Arc<Stepper>, cx: &mut Context<'_>) -> Poll<Infallible> {
        self.driver.clone_from(cx.waker());
        loop {
            if self.step.is_none() {
                self.step = self.start_step(stepper);
            }
            let Some(step) = &mut self.step else { return Poll::Pending };
            let outcomes = ready!(step.outcomes.poll_unpin(cx));
            let Step { members, started, .. } = self.step.take().expect("it was polled");
            let tokens = members.iter().map(|(_, count)| count).sum();
            self.policy.pace.record(members.len(), tokens, started.elapsed());
            for ((id, count), outcome) in members.into_iter().zip(outcomes) {
                if let Some(result) = self.conclude(id, count, outcome).transpose()
                    && let Some(client) = self.remove(id)
                {
                    _ = client.end.send(result);
                }
            }
        }
    }

    fn start_step(&mut self, stepper: &Arc<Stepper>) -> Option<Step> {
        for (id, sequence) in &mut self.policy.sequences {
            sequence.is_paused = self.clients[id].pieces.capacity() == 0;
        }
        let Choice { pieces, set_aside } = self.policy.choose();
        let counts: Vec<_> = pieces.iter().map(|(id, piece)| (*id, piece.tokens.len())).collect();
        let call = &self.clients[&counts.first()?.0].call;
        call.record(&metrics::BATCH_SIZE, counts.len() as u64);
        call.record(&metrics::STEP_TOKENS, counts.iter().map(|&(_, count)| count as u64).sum());
        call.record(&metrics::SET_ASIDE, set_aside);
        self.record_pages(call);

        let member = |(id, piece)| {
            let Client { call, sampler, .. } = &self.clients[&id];
            Member { call: call.with_inputs([]), piece, sampler: sampler.clone() }
        };
        let (members, stepper): (Vec<_>, _) =
            (pieces.into_iter().map(member).collect(), stepper.clone());
        let outcomes = async move { stepper.run(&members).await }.boxed();
        Some(Step { members: counts, started: Instant::now(), outcomes })
    }

    /// Takes in what a step has done for one sequence, and says if that is the end of it.
    fn conclude(
        &mut self,
        id: SequenceId,
        count: usize,
        outcome: fanin::Result<Option<u32>>,
    ) -> fanin::Result<Option<Completion>> {
        let token = outcome?;
        self.policy.advance(id, count);
        let (Some(token), Some(client), Some(sequence)) =
            (token, self.clients.get_mut(&id), self.policy.sequences.get_mut(&id))
        else {
            return Ok(None);
        };
        let (call, now) = (&client.call, Instant::now());
        let waited = now - std::mem::replace(&mut client.since, now);
        if sequence.tokens.len() == client.prompt_tokens {
            call.record_time(&metrics::FIRST_TOKEN, waited);
            call.record(&metrics::PROMPT_TOKENS, client.prompt_tokens as u64);
            call.record(&metrics::REUSED_TOKENS, sequence.reused as u64);
        } else {
            call.record_time(&metrics::TOKEN_GAP, waited);
        }
        sequence.tokens.push(token);
        client.sampler.lock().accept(token);
        let (piece, finish) =
            client.transcript.push(token, sequence.tokens.len() >= client.longest);
        if !piece.is_empty() {
            // It was not paused, so there is room.
            _ = client.pieces.try_send(piece);
        }
        Ok(finish.map(|finish_reason| Completion {
            text: std::mem::take(&mut client.transcript.text),
            token_ids: sequence.tokens[client.prompt_tokens..].into(),
            finish_reason,
            prompt_tokens: client.prompt_tokens,
            cached_tokens: sequence.reused,
        }))
    }

    fn record_pages(&self, call: &Call) {
        let pages = &self.policy.pages;
        call.record(&metrics::PAGES, pages.capacity() as u64);
        call.record(&metrics::USED_PAGES, pages.in_use() as u64);
        call.record(&metrics::IDLE_PAGES, pages.idle() as u64);
    }
}
