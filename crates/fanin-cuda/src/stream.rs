//! Streams, and the jobs that are in flight on them.
//!
//! Recording an event costs about as much as a launch, so a job gets one only if another stream will wait
//! for it, or the watcher asks how far its stream has come. An event stands for all jobs before it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use anyhow::Result;
use fanin::Error;
use parking_lot::Mutex;

use crate::driver::{Driver, Event, RawStream};

/// Owns all that a job's work touches, and hears how that work has ended.
pub(crate) type Job = Box<dyn FnOnce(Result<(), Error>) + Send>;

pub(crate) struct Stream {
    pub(crate) raw: Box<dyn RawStream>,
    driver: Arc<dyn Driver>,
    /// How many jobs have started to enqueue, have finished doing so, and have ended on the GPU.
    claimed: AtomicU64,
    submitted: AtomicU64,
    ended: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    marks: VecDeque<Mark>,
    spare_events: Vec<Event>,
}

/// An event that was recorded after the first `jobs` jobs.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    jobs: u64,
    pub(crate) event: Event,
}

/// The end of one job.
#[derive(Clone)]
pub(crate) struct Fence {
    pub(crate) stream: Arc<Stream>,
    job: u64,
}

impl Fence {
    pub(crate) fn is_pending(&self) -> bool {
        self.stream.ended.load(Acquire) < self.job
    }

    /// Claims the stream for one more job, if this job is still its last.
    pub(crate) fn claim_next(&self) -> bool {
        self.stream.claimed.compare_exchange(self.job, self.job + 1, AcqRel, Acquire).is_ok()
    }

    /// Holds what is enqueued on `other` from now on until this job has ended.
    pub(crate) fn hold(&self, other: &Arc<Stream>) -> Result<()> {
        if Arc::ptr_eq(&self.stream, other) {
            return Ok(());
        }
        // Under the lock, so that the event is not recorded anew before the wait.
        let mut state = self.stream.state.lock();
        if !self.is_pending() {
            return Ok(());
        }
        other.raw.wait(self.stream.mark_for(self.job, &mut state)?.event)
    }
}

impl Stream {
    pub(crate) fn new(driver: &Arc<dyn Driver>) -> Result<Arc<Self>> {
        let (claimed, submitted, ended) = Default::default();
        // The watcher needs an event only when the stream has no mark, so with this one it never has to make any.
        let state = State { spare_events: vec![driver.event()?], ..State::default() }.into();
        let (raw, driver) = (driver.stream()?, driver.clone());
        Ok(Arc::new(Self { raw, driver, claimed, submitted, ended, state }))
    }

    /// How many jobs are claimed and have not ended.
    pub(crate) fn load(&self) -> u64 {
        let ended = self.ended.load(Acquire);
        self.claimed.load(Acquire) - ended
    }

    /// Claims the stream for one more job if it has this load. Every claim leads to one `submit`.
    pub(crate) fn claim_at(&self, load: u64) -> bool {
        let expected = self.ended.load(Acquire) + load;
        self.claimed.compare_exchange(expected, expected + 1, AcqRel, Acquire).is_ok()
    }

    pub(crate) fn claim(&self) {
        self.claimed.fetch_add(1, AcqRel);
    }

    /// Takes a job whose work is all enqueued.
    pub(crate) fn submit(self: &Arc<Self>, job: Job) -> Fence {
        let mut state = self.state.lock();
        state.jobs.push_back(job);
        Fence { stream: self.clone(), job: self.submitted.fetch_add(1, AcqRel) + 1 }
    }

    /// Keeps the jobs so far from waiting on an event behind later ones.
    pub(crate) fn seal(&self) {
        let mut state = self.state.lock();
        if !state.jobs.is_empty() {
            // Without a mark they only end later. The watcher finds out if the GPU is lost.
            _ = self.mark_for(self.submitted.load(Acquire), &mut state);
        }
    }

    pub(crate) fn has_jobs(&self) -> bool {
        self.ended.load(Acquire) < self.submitted.load(Acquire)
    }

    /// The first event to watch, on a stream that has jobs.
    pub(crate) fn next_mark(&self) -> Result<Mark> {
        self.mark_for(0, &mut self.state.lock())
    }

    /// Takes the jobs before the first mark, which has been reached.
    pub(crate) fn pass_mark(&self, ended: &mut Vec<Job>) {
        let State { jobs, marks, spare_events } = &mut *self.state.lock();
        let Some(mark) = marks.pop_front() else { return };
        spare_events.push(mark.event);
        ended.extend(jobs.drain(..(mark.jobs - self.ended.load(Acquire)) as usize));
        self.ended.store(mark.jobs, Release);
    }

    /// Takes all jobs, on a GPU that is lost.
    pub(crate) fn abandon(&self, ended: &mut Vec<Job>) {
        let State { jobs, marks, .. } = &mut *self.state.lock();
        marks.clear();
        ended.extend(jobs.drain(..));
        self.ended.store(self.submitted.load(Acquire), Release);
    }

    /// The first mark after `job`, recorded now if there is none.
    fn mark_for(&self, job: u64, state: &mut State) -> Result<Mark> {
        if let Some(&mark) = state.marks.iter().find(|mark| mark.jobs >= job) {
            return Ok(mark);
        }
        let event = state.spare_events.pop().map_or_else(|| self.driver.event(), Ok)?;
        self.raw.record(event).inspect_err(|_| state.spare_events.push(event))?;
        Ok(*state.marks.push_back_mut(Mark { jobs: self.submitted.load(Acquire), event }))
    }
}
