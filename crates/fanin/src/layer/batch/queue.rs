//! The calls that wait for a device, and which of them go in together.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Batching;
use super::layout::BatchShape;
use super::shared::{BatchKernel, BatchMember};
use crate::layer::{ReservedSlot, Site};
use crate::{Call, Priority};

/// A batch is chosen from this many calls at the head of the queue, or from four times its rows if that is more. So
/// forming one costs the same however many wait.
const WINDOW: usize = 128;
/// Once this many calls wait for a partial batch, one that can join none of them does not wait.
const MOST_UNLIKE: usize = 4;

pub(super) struct Waiter {
    pub(super) call: Call,
    pub(super) shape: BatchShape,
    pub(super) invite: oneshot::Sender<BatchMember>,
}

pub(super) struct BatchQueue {
    pub(super) site: Site,
    pub(super) options: Batching,
    pub(super) kernel: Arc<BatchKernel>,
    waiting: Mutex<Waiting>,
}

/// By priority, and then by arrival.
type Position = (Reverse<Priority>, u64);

#[derive(Default)]
struct Waiting {
    waiters: BTreeMap<Position, Waiter>,
    arrivals: u64,
    rows: usize,
    size: usize,
}

impl Waiting {
    fn remove(&mut self, position: Position) -> Option<Waiter> {
        self.waiters.remove(&position).inspect(|waiter| {
            self.rows -= waiter.shape.rows;
            self.size = self.size.wrapping_sub(waiter.call.size());
        })
    }
}

/// Takes its waiter out of the queue when dropped.
pub(super) struct Entry<'a> {
    queue: &'a BatchQueue,
    position: Position,
    /// Whether it should wait until its device takes another batch that is not full.
    pub(super) is_partial: bool,
}

impl BatchQueue {
    pub(super) fn new(site: Site, options: Batching, kernel: BatchKernel) -> Self {
        Self { site, options, kernel: kernel.into(), waiting: Mutex::default() }
    }

    pub(super) fn push(&self, waiter: Waiter) -> Entry<'_> {
        let Waiting { waiters, arrivals, rows, size } = &mut *self.waiting.lock();
        (*arrivals, *rows) = (*arrivals + 1, *rows + waiter.shape.rows);
        *size = size.wrapping_add(waiter.call.size());
        let fills_batch = *rows >= self.options.max_rows || *size >= self.options.max_size;
        let is_partial = self.site.limits_partial_batches()
            && !fills_batch
            && self.may_get_company(&waiter, waiters);
        let position = (Reverse(waiter.call.priority()), *arrivals);
        waiters.insert(position, waiter);
        Entry { queue: self, position, is_partial }
    }

    fn may_get_company(&self, new: &Waiter, others: &BTreeMap<Position, Waiter>) -> bool {
        let can_join = |other| self.can_join(&new.call, &new.shape, other);
        // A call that cannot join itself can join none.
        if others.len() < MOST_UNLIKE {
            can_join(new)
        } else {
            others.values().take(self.window()).any(can_join)
        }
    }

    fn window(&self) -> usize {
        WINDOW.max(self.options.max_rows.saturating_mul(4))
    }

    fn can_join(&self, call: &Call, shape: &BatchShape, other: &Waiter) -> bool {
        self.kernel.layout.can_join(call, &other.call, shape)
            && self.kernel.evidence.as_ref().is_none_or(|it| it.allows_padding(shape, &other.shape))
            && call.can_merge(&other.call)
    }

    /// Those who go with `leader`: by priority, then by least padding, then by arrival.
    fn companions(&self, leader: &Waiter, waiting: &Waiting, slot: &ReservedSlot) -> Vec<Position> {
        let Self { site, options, kernel, .. } = self;
        let width = |shape: &BatchShape| kernel.layout.width(&leader.call, shape);
        let elements = |shape: &BatchShape| width(shape).saturating_mul(shape.rows);
        let window = waiting.waiters.iter().take(self.window());
        let mut candidates: Vec<_> =
            window.filter(|(_, it)| self.can_join(&leader.call, &leader.shape, it)).collect();
        let own_width = width(&leader.shape);
        candidates.sort_by_cached_key(|((priority, _), it)| {
            (*priority, width(&it.shape).abs_diff(own_width))
        });

        // `None` for a call that would be late even alone, as nothing is gained by hurrying for it.
        let time_for = |call: &Call| match call.time_left() {
            Some(left) => Some(left).filter(|&left| left > site.least_cost(call.size())),
            None => Some(Duration::MAX),
        };
        let mut tightest = time_for(&leader.call).unwrap_or(Duration::MAX);
        let (mut shape, mut real, mut size) =
            (leader.shape.clone(), elements(&leader.shape), leader.call.size());
        let mut chosen = Vec::new();
        for (&position, Waiter { call, shape: own, .. }) in candidates {
            let (grown, grown_real) = (shape.plus(own), real + elements(own));
            let padding = elements(&grown) - grown_real;
            if grown.rows > options.max_rows || padding > options.padding_budget {
                continue;
            }
            let Some(left) = time_for(call).map(|left| left.min(tightest)) else { continue };
            let unpadded = size.saturating_add(call.size());
            let work =
                unpadded.saturating_add(if call.stated_size().is_some() { 0 } else { padding });
            let cost = || slot.likely_cost(work);
            let is_late = left < Duration::MAX && cost().is_some_and(|cost| cost >= left);
            if work > options.max_size || is_late || !site.suits(slot, call) || call.is_cancelled()
            {
                continue;
            }
            (shape, real, size, tightest) = (grown, grown_real, unpadded, left);
            chosen.push(position);
        }
        chosen
    }
}

impl Entry<'_> {
    /// How long this call, which has just been pushed, should wait for others.
    pub(super) fn patience(&self, call: &Call, shape: &BatchShape) -> Duration {
        let queue = self.queue;
        let Batching { wait, max_rows, .. } = queue.options;
        if wait.is_zero() {
            return Duration::ZERO;
        }
        let waiting = queue.waiting.lock();
        let (before, after) =
            (waiting.waiters.range(..self.position), waiting.waiters.range(self.position..));
        let nearest =
            before.rev().take(queue.window()).chain(after.take(queue.window())).map(|(_, it)| it);
        let mut alike = nearest.filter(|it| queue.can_join(call, shape, it));
        let add = |rows: usize, waiter: &Waiter| {
            Some(rows + waiter.shape.rows).filter(|&rows| rows < max_rows)
        };
        if waiting.rows >= max_rows && alike.try_fold(0, add).is_none() {
            return Duration::ZERO;
        }
        // Half, to leave time for the rows that the wait brings.
        let spare = |left: Duration| left.saturating_sub(queue.site.least_cost(call.size())) / 2;
        wait.min(call.time_left().map_or(Duration::MAX, spare))
    }

    /// Takes this waiter out, and after it those who can share its slot. Empty if another has taken it.
    pub(super) fn gather(&self, slot: Option<&ReservedSlot>) -> Vec<Waiter> {
        let mut waiting = self.queue.waiting.lock();
        let Some(leader) = waiting.remove(self.position) else { return Vec::new() };
        let can_lead =
            leader.shape.rows < self.queue.options.max_rows && !leader.call.is_cancelled();
        let others =
            slot.filter(|_| can_lead).map(|slot| self.queue.companions(&leader, &waiting, slot));
        let others = others.into_iter().flatten().filter_map(|position| waiting.remove(position));
        [leader].into_iter().chain(others).collect()
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        // Dropped outside the lock, since the last call of a run ends it.
        let waiter = self.queue.waiting.lock().remove(self.position);
        drop(waiter);
    }
}
