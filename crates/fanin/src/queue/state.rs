//! What a queue holds, and the rules for who may go next. Nothing here waits.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use slab::Slab;

use super::Batch;
use super::waiters::{Waiters, Wakers};
use crate::{Error, Result, Spec};

/// A batch's number in order of acceptance.
pub(super) type Serial = u64;

pub(super) struct Entry {
    pub(super) serial: Serial,
    pub(super) content: Content,
}

pub(super) enum Content {
    Uploading(Vec<Spec>),
    Ready(Batch),
    Failed(Vec<Spec>, Error),
}

/// What a waiter waits for.
#[derive(Clone, Copy)]
pub(super) enum Want {
    Room,
    Batch,
    /// Any change, with no claim on anything. A `Stream` or `Sink` waits like this, because nothing
    /// tells it that its caller has lost interest, and its claim would hold others up for ever.
    Change,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) capacity: usize,
    pub(super) entries: VecDeque<Entry>,
    next_serial: Serial,
    /// Batches before this one have been cleared.
    cleared_to: Serial,
    /// Places that sinks have been promised.
    pub(super) reserved: usize,
    /// Batches that are out in a `Front`, and may come back.
    pub(super) lent: usize,
    pub(super) uploads: usize,
    pub(super) producers: Slab<Arc<str>>,
    /// Whether the data ends when no producer is open.
    pub(super) is_started: bool,
    /// Consumers, and one for the handles that can open more.
    pub(super) readers: usize,
    /// Whether a consumer has been told that the data has ended, which makes it final.
    pub(super) has_ended: bool,
    /// Why no more batches are accepted. The first cause stays.
    pub(super) stop: Option<Error>,
    pub(super) is_closed: bool,
    waiters: [Waiters; 3],
}

impl State {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, readers: 1, ..Self::default() }
    }

    #[inline]
    pub(super) fn waiters(&mut self, want: Want) -> &mut Waiters {
        &mut self.waiters[want as usize]
    }

    /// How many of those who want this could have an answer now.
    #[inline]
    pub(super) fn available(&self, want: Want) -> usize {
        match (want, self.entries.front().map(|entry| &entry.content)) {
            (Want::Room, _) if self.stop.is_none() => self.capacity - self.len() - self.reserved,
            (Want::Batch, Some(Content::Uploading(_))) => 0,
            (Want::Batch, _) if !self.is_drained() => self.entries.len(),
            _ => usize::MAX,
        }
    }

    /// Whether a `Stream` or `Sink` may go now. It alternates with the waiters, so that neither starves.
    pub(super) fn may_cut_in(&mut self, want: Want) -> bool {
        let available = self.available(want);
        let waiters = self.waiters(want);
        waiters.ahead_of(None) < available
            || available > 0 && !std::mem::replace(&mut waiters.was_overtaken, true)
    }

    #[inline]
    pub(super) fn has_sleepers(&self) -> bool {
        self.waiters.iter().any(Waiters::has_sleepers)
    }

    pub(super) fn wake_those_due(&mut self, wakers: &mut Wakers) {
        for want in [Want::Room, Want::Batch, Want::Change] {
            let available = self.available(want);
            self.waiters(want).wake_first(available, wakers);
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len() + self.lent
    }

    pub(super) fn producers_have_finished(&self) -> bool {
        self.is_started && self.producers.is_empty()
    }

    fn is_drained(&self) -> bool {
        self.len() == 0 && (self.stop.is_some() || self.producers_have_finished())
    }

    #[inline]
    pub(super) fn accept(&mut self, content: Content) -> Serial {
        let serial = self.next_serial;
        self.next_serial += 1;
        self.entries.push_back(Entry { serial, content });
        serial
    }

    /// Moves the next batch to `place`, once it is uploaded. After the last, gives the end or why the
    /// queue stopped.
    #[inline]
    pub(super) fn take_into(&mut self, place: &mut Option<Batch>) -> Poll<Result<Option<Serial>>> {
        let uploaded = |entry: &mut Entry| !matches!(entry.content, Content::Uploading(_));
        match self.entries.pop_front_if(uploaded) {
            Some(Entry { serial, content: Content::Ready(batch) }) => {
                *place = Some(batch);
                Poll::Ready(Ok(Some(serial)))
            }
            Some(Entry { content: Content::Failed(_, error), .. }) => Poll::Ready(Err(error)),
            _ => self.ending(),
        }
    }

    pub(super) fn peek(&mut self) -> Poll<Result<Option<Vec<Spec>>>> {
        Poll::Ready(match self.entries.front().map(|entry| &entry.content) {
            Some(Content::Uploading(shapes) | Content::Failed(shapes, _)) => {
                Ok(Some(shapes.clone()))
            }
            Some(Content::Ready(batch)) => Ok(Some(batch.iter().map(Spec::from).collect())),
            None => return self.ending(),
        })
    }

    fn ending<T>(&mut self) -> Poll<Result<Option<T>>> {
        match &self.stop {
            _ if !self.is_drained() => Poll::Pending,
            Some(cause) if !self.has_ended => Poll::Ready(Err(cause.clone())),
            _ => {
                self.has_ended = true;
                Poll::Ready(Ok(None))
            }
        }
    }

    /// Puts a lent batch back in its place, or returns it if it has been cleared meanwhile.
    pub(super) fn put_back(&mut self, serial: Serial, batch: Batch) -> Option<Batch> {
        self.lent -= 1;
        if serial < self.cleared_to {
            return Some(batch);
        }
        let position = self.entries.partition_point(|entry| entry.serial < serial);
        self.entries.insert(position, Entry { serial, content: Content::Ready(batch) });
        None
    }

    /// Returns the entries, to be dropped outside the lock: a buffer's owner may use the queue.
    pub(super) fn clear(&mut self) -> VecDeque<Entry> {
        self.cleared_to = self.next_serial;
        std::mem::take(&mut self.entries)
    }
}
