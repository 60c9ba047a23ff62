//! What a queue's handles share, and how they wait on it.

use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::task::coop;

use super::state::{State, Want};
use super::waiters::{Ticket, Wakers};
use super::{QueueOptions, Uploader};
use crate::base::error;
use crate::{Error, ErrorKind};

/// A handle's hold on its queue. An `Upload` holds the channel alone, so that an uploader is never
/// dropped by its own thread.
#[derive(Clone)]
pub(super) struct Link {
    pub(super) shared: Arc<Channel>,
    pub(super) uploader: Option<Arc<dyn Uploader>>,
}

impl Link {
    pub(super) fn new(channel: Channel, uploader: Option<Box<dyn Uploader>>) -> Self {
        Self { shared: Arc::new(channel), uploader: uploader.map(Arc::from) }
    }
}

impl Deref for Link {
    type Target = Channel;

    #[inline]
    fn deref(&self) -> &Channel {
        &self.shared
    }
}

pub(super) struct Channel {
    pub(super) name: Arc<str>,
    pub(super) options: QueueOptions,
    /// Apart from the lines, so that waiting for it costs a push nothing.
    pub(super) stopped: Notify,
    state: Padded<Mutex<State>>,
}

/// Keeps what both sides write off the cache lines that both only read.
#[repr(align(128))]
struct Padded<T>(T);

impl Channel {
    pub(super) fn new(name: Arc<str>, options: QueueOptions) -> Self {
        let state = Padded(Mutex::new(State::new(options.capacity)));
        Self { name, options, stopped: Notify::new(), state }
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.state.0.lock())
    }

    /// Changes the state, and wakes whoever can now go on.
    #[inline]
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.0.lock();
        let output = change(&mut state);
        unlock_and_wake(state);
        output
    }

    /// Refuses further batches, for this reason unless there is an earlier one.
    pub(super) fn stop(&self, cause: Error) {
        let unused = self.change(|state| match state.stop {
            Some(_) => Some(cause),
            None => state.stop.replace(cause),
        });
        self.stopped.notify_waiters();
        drop(unused);
    }

    pub(super) fn close(&self) {
        self.change(|state| {
            state.has_ended |= state.stop.is_none() && state.producers_have_finished();
            state.is_closed = true;
            state.stop.get_or_insert_with(|| self.closed());
        });
        self.stopped.notify_waiters();
    }

    pub(super) fn closed(&self) -> Error {
        error!(QueueClosed, "queue {:?} is closed", self.name)
    }

    pub(super) fn timed_out(&self, wanted: &str, limit: Duration) -> Error {
        error!(DeadlineExceeded, "queue {:?} had no {wanted} for {limit:?}", self.name)
    }

    /// With the last reader gone nothing can ever be received, so producers must not wait for room.
    pub(super) fn drop_reader(&self) {
        let unreachable = self.change(|state| {
            state.readers -= 1;
            (state.readers == 0).then(|| state.clear())
        });
        if unreachable.is_some() {
            let message = format!("queue {:?} and its consumers have been dropped", self.name);
            self.stop(Error::new(ErrorKind::QueueClosed, message));
        }
    }

    /// Makes `attempt` if it is this waiter's turn, and otherwise leaves `waker` among the waiters.
    #[inline]
    pub(super) fn poll<T>(
        &self,
        want: Want,
        ticket: &mut Option<Ticket>,
        waker: &Waker,
        attempt: impl FnOnce(&mut State) -> Poll<T>,
    ) -> Poll<T> {
        let mut state = self.state.0.lock();
        if state.waiters(want).ahead_of(*ticket) < state.available(want)
            && let Poll::Ready(output) = attempt(&mut state)
        {
            let _displaced = state.waiters(want).leave(ticket);
            state.waiters(want).was_overtaken = false;
            unlock_and_wake(state);
            return Poll::Ready(output);
        }
        let _displaced = state.waiters(want).wait(ticket, waker);
        drop(state);
        Poll::Pending
    }

    /// As `poll`, within the task's budget, so that a loop over a ready queue lets other tasks run.
    #[inline]
    pub(super) fn poll_in_task<T>(
        &self,
        want: Want,
        ticket: &mut Option<Ticket>,
        cx: &mut Context<'_>,
        attempt: impl FnOnce(&mut State) -> Poll<T>,
    ) -> Poll<T> {
        // A task that must wait anyway does not yield too: that would send its worker to the OS.
        let mut must_yield = false;
        let polled = self.poll(want, ticket, cx.waker(), |state| {
            must_yield = !coop::has_budget_remaining();
            if must_yield { Poll::Pending } else { attempt(state) }
        });
        if polled.is_ready() || must_yield {
            _ = coop::poll_proceed(cx).map(|budget| budget.made_progress());
        }
        polled
    }

    #[inline]
    pub(super) fn wait<T>(
        &self,
        want: Want,
        mut attempt: impl FnMut(&mut State) -> Poll<T>,
    ) -> impl Future<Output = T> {
        let mut place = Place { channel: self, want, ticket: None };
        poll_fn(move |cx| {
            let Place { channel, want, ticket } = &mut place;
            channel.poll_in_task(*want, ticket, cx, &mut attempt)
        })
    }

    pub(super) async fn until(&self, is_met: impl Fn(&State) -> bool) {
        let attempt =
            |state: &mut State| if is_met(state) { Poll::Ready(()) } else { Poll::Pending };
        self.wait(Want::Change, attempt).await;
    }

    /// `None` if `limit` passes first.
    pub(super) fn block<T>(
        &self,
        want: Want,
        limit: Duration,
        mut attempt: impl FnMut(&mut State) -> Poll<T>,
    ) -> Option<T> {
        let waker = Arc::new(Unpark(thread::current())).into();
        let mut place = Place { channel: self, want, ticket: None };
        let start = Instant::now();
        loop {
            if let Poll::Ready(output) = self.poll(want, &mut place.ticket, &waker, &mut attempt) {
                return Some(output);
            }
            thread::park_timeout(limit.checked_sub(start.elapsed())?);
        }
    }

    #[inline]
    pub(super) fn leave(&self, want: Want, ticket: &mut Option<Ticket>) {
        if ticket.is_some() {
            self.change(|state| state.waiters(want).leave(ticket));
        }
    }
}

#[inline]
fn unlock_and_wake(mut state: MutexGuard<'_, State>) {
    if state.has_sleepers() {
        let mut wakers = Wakers::new();
        state.wake_those_due(&mut wakers);
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// Hands its turn to the next waiter if it is abandoned.
struct Place<'a> {
    channel: &'a Channel,
    want: Want,
    ticket: Option<Ticket>,
}

impl Drop for Place<'_> {
    #[inline]
    fn drop(&mut self) {
        self.channel.leave(self.want, &mut self.ticket);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
