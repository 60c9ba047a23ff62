//! Lets a bounded number in: by an atomic count while there is room, and through a line after that.
//!
//! Nobody is stranded, because a newcomer who must wait and a leaver both change one word. If the
//! newcomer's `HAS_LINE` comes first, the leaver sees it and serves the line. Otherwise the newcomer
//! sees the lower count, and serves the line itself. A leaver counts out of its lane before it touches
//! the word, so the same holds for room in a lane. `tests/model.rs` checks this with loom.

use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::line::{Line, Waiter};
use super::sync::Mutex;
use super::sync::atomic::AtomicUsize;
use super::sync::atomic::Ordering::{AcqRel, Acquire};
use super::{Bounds, IfBusy, Lane, Priority, Status, Ticket};

// Both flags change only under the lock. The count is in the bits above them.
const HAS_LINE: usize = 1;
const CLOSED: usize = 2;
const ONE: usize = 4;

/// Runs under the line's lock, so in the order of admission.
pub(crate) type OnGrant = Box<dyn FnOnce() + Send>;
type Woken = SmallVec<[Waker; 2]>;

#[repr(align(128))]
pub(crate) struct Turnstile {
    word: AtomicUsize,
    bounds: Bounds,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    line: Line,
    on_drained: Option<Box<dyn FnOnce() + Send>>,
}

/// What must be handed to `Turnstile::leave`, exactly once.
#[derive(Clone)]
pub(crate) enum Pass {
    Direct,
    Ticket(Arc<Ticket>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Closed,
    Busy,
    QueueFull,
}

impl Turnstile {
    pub(crate) fn new(bounds: Bounds) -> Self {
        Self { word: AtomicUsize::new(0), bounds, inner: Mutex::new(Inner::default()) }
    }

    /// Enters if there is room and nobody waits.
    #[inline]
    pub(crate) fn try_enter(&self, lane: &Lane) -> Option<Pass> {
        let one_more = |word: usize| {
            (word & (HAS_LINE | CLOSED) == 0 && word / ONE < self.bounds.running)
                .then_some(word + ONE)
        };
        self.word.fetch_update(AcqRel, Acquire, one_more).ok()?;
        if lane.try_enter() {
            return Some(Pass::Direct);
        }
        self.count_out();
        None
    }

    /// Enters whatever the bounds.
    pub(crate) fn barge(&self, lane: &Lane) -> Result<Pass, Refusal> {
        let one_more = |word: usize| (word & CLOSED == 0).then_some(word + ONE);
        self.word.fetch_update(AcqRel, Acquire, one_more).map_err(|_| Refusal::Closed)?;
        lane.barge();
        Ok(Pass::Direct)
    }

    /// Joins the line. The ticket may be admitted already.
    #[cold]
    pub(crate) fn join(
        &self,
        lane: &Arc<Lane>,
        priority: Priority,
        if_busy: IfBusy,
        on_grant: Option<OnGrant>,
    ) -> Result<Arc<Ticket>, Refusal> {
        self.locked(|Inner { line, .. }, woken| {
            if self.is_closed() {
                return Err(Refusal::Closed);
            }
            let ticket = line.issue(priority);
            let is_bounded = if_busy == IfBusy::Queue;
            line.push(lane, Waiter { ticket: ticket.clone(), is_bounded, on_grant });
            self.word.fetch_or(HAS_LINE, AcqRel);
            self.serve(line, woken);

            if if_busy == IfBusy::Refuse && line.remove(lane, &ticket).is_some() {
                return Err(Refusal::Busy);
            }
            if let Some(displaced) = line.displace(lane, self.bounds.queued) {
                woken.extend(displaced.ticket.decide(Status::Displaced));
            }
            if ticket.status() == Status::Displaced { Err(Refusal::QueueFull) } else { Ok(ticket) }
        })
    }

    /// Gives up the ticket's place if it still has one.
    pub(crate) fn withdraw(&self, lane: &Lane, ticket: &Ticket) {
        if ticket.status() == Status::Waiting {
            self.locked(|inner, woken| {
                if inner.line.remove(lane, ticket).is_some() {
                    woken.extend(ticket.decide(Status::Withdrawn));
                }
            });
        }
    }

    /// Leaves, from the inside or from the line.
    #[inline]
    pub(crate) fn leave(&self, lane: &Lane, pass: Pass) {
        if let Pass::Ticket(ticket) = pass {
            self.withdraw(lane, &ticket);
            if ticket.status() != Status::Admitted {
                return;
            }
        }
        lane.leave();
        self.count_out();
    }

    /// Refuses newcomers, and calls `on_drained` once everybody inside and in the line has left.
    pub(crate) fn close(&self, on_drained: impl FnOnce() + Send + 'static) {
        self.locked(|inner, _| {
            self.word.fetch_or(CLOSED, AcqRel);
            inner.on_drained = Some(Box::new(on_drained));
        });
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.word.load(Acquire) & CLOSED != 0
    }

    pub(crate) fn running(&self) -> usize {
        self.word.load(Acquire) / ONE
    }

    #[inline]
    fn count_out(&self) {
        if self.word.fetch_sub(ONE, AcqRel) & (HAS_LINE | CLOSED) != 0 {
            self.locked(|inner, woken| self.serve(&mut inner.line, woken));
        }
    }

    /// While there is a line, only this and `barge` raise the count.
    fn serve(&self, line: &mut Line, woken: &mut Woken) {
        while self.running() < self.bounds.running
            && let Some(Waiter { ticket, on_grant, .. }) = line.pop()
        {
            self.word.fetch_add(ONE, AcqRel);
            on_grant.into_iter().for_each(|on_grant| on_grant());
            woken.extend(ticket.decide(Status::Admitted));
        }
    }

    /// Changes the line, brings the word up to date, and then runs what must not run under the lock.
    #[cold]
    fn locked<R>(&self, change: impl FnOnce(&mut Inner, &mut Woken) -> R) -> R {
        let mut woken = Woken::new();
        let mut inner = self.inner.lock();
        let result = change(&mut inner, &mut woken);
        let is_empty = inner.line.is_empty() && self.word.fetch_and(!HAS_LINE, AcqRel) < ONE;
        let on_drained = inner.on_drained.take_if(|_| is_empty);
        drop(inner);
        woken.into_iter().for_each(Waker::wake);
        on_drained.into_iter().for_each(|on_drained| on_drained());
        result
    }
}
