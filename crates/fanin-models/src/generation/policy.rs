//! Chooses what each step computes.
//!
//! One order decides everything: by priority, then tenants in turn, then by arrival. The first sequences in it are
//! active, and one that needs pages takes them from the last. So the very first always goes on, and none is lost.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use fanin::Priority;

use super::decoder::{PAGE_TOKENS, PageId, Piece};
use super::pace::Pace;
use super::pages::{Owner, Pages};

/// As at admission and before a device.
const MOST_PASSED_OVER: u32 = 16;

/// Sequences are numbered as they arrive.
pub(super) type SequenceId = u64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) pages: usize,
    /// The most tokens in a step. Half as many sequences may be active, so that there is always room for prompts.
    pub(crate) step_tokens: usize,
    /// Whether the decoder can read a prompt in pieces, or after a prefix.
    pub(crate) takes_pieces: bool,
}

pub(super) struct Sequence {
    /// The prompt, and what has been generated.
    pub(super) tokens: Vec<u32>,
    /// Whether its reader has fallen behind.
    pub(super) is_paused: bool,
    /// How many tokens it found in the cache when it started.
    pub(super) reused: usize,
    owner: Owner,
    weight: u32,
    priority: Priority,
    passed_over: u32,
    has_started: bool,
    /// How many of its tokens are in its pages.
    cached: usize,
    pages: Vec<PageId>,
}

impl Sequence {
    pub(super) fn new(tokens: Vec<u32>, owner: Owner, weight: u32, priority: Priority) -> Self {
        let (is_paused, reused, passed_over, has_started, cached, pages) = Default::default();
        Self {
            tokens,
            is_paused,
            reused,
            owner,
            weight,
            priority,
            passed_over,
            has_started,
            cached,
            pages,
        }
    }

    fn pending(&self) -> usize {
        self.tokens.len() - self.cached
    }

    /// Takes over the pages that others have computed for its next tokens. Its last token is always left to compute, for
    /// its logits.
    fn reuse_prefix(&mut self, pages: &mut Pages) {
        while let (index, 0) = (self.cached / PAGE_TOKENS, self.cached % PAGE_TOKENS)
            && self.pending() > PAGE_TOKENS
            && let Some(content) = pages.content(&self.owner, &self.pages[..index], &self.tokens)
            && let Some(id) = pages.share(&content)
        {
            pages.release(self.pages.splice(index..self.pages.len().min(index + 1), [id]));
            self.cached += PAGE_TOKENS;
        }
    }

    /// Whether `other` is about to compute the page that this one starts next.
    fn can_wait_for(&self, other: &Self) -> bool {
        let end = self.cached + PAGE_TOKENS;
        self.cached.is_multiple_of(PAGE_TOKENS)
            && self.pending() > PAGE_TOKENS
            && self.owner == other.owner
            && other.tokens.starts_with(&self.tokens[..end])
    }

    fn give_up_pages(&mut self, pages: &mut Pages) {
        pages.release(self.pages.drain(..));
        self.cached = 0;
    }
}

pub(super) struct Policy {
    pub(super) sequences: BTreeMap<SequenceId, Sequence>,
    pub(super) pages: Pages,
    pub(super) pace: Pace,
    limits: Limits,
}

/// What the next step does.
#[derive(Default)]
pub(super) struct Choice {
    pub(super) pieces: Vec<(SequenceId, Piece)>,
    /// How many sequences have had to give up their pages.
    pub(super) set_aside: u64,
}

impl Policy {
    pub(super) fn new(limits: Limits) -> Self {
        let (sequences, pace) = Default::default();
        Self { sequences, pages: Pages::new(limits.pages), pace, limits }
    }

    pub(super) fn remove(&mut self, id: SequenceId) {
        if let Some(mut sequence) = self.sequences.remove(&id) {
            sequence.give_up_pages(&mut self.pages);
        }
    }

    /// A step has put `count` more of the sequence's tokens in its pages.
    pub(super) fn advance(&mut self, id: SequenceId, count: usize) {
        let Some(Sequence { tokens, owner, cached, pages, .. }) = self.sequences.get_mut(&id)
        else {
            return;
        };
        for index in *cached / PAGE_TOKENS..(*cached + count) / PAGE_TOKENS {
            let content = self.pages.content(owner, &pages[..index], tokens).expect("it is full");
            pages[index] = self.pages.list(pages[index], content);
        }
        *cached += count;
    }

    /// To be called only between steps, as it gives pages to other sequences.
    pub(super) fn choose(&mut self) -> Choice {
        let (limits, mut order) = (self.limits, in_order(&mut self.sequences));
        let (active, set_aside) = provide_pages(&mut order, &mut self.pages, limits);
        let counts = share_tokens(&order[..active], &self.pace, limits);
        let mut pieces = Vec::new();
        for (place, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
            let (id, sequence) = &mut order[place];
            let (cached, priority) = (sequence.cached, sequence.priority);
            let piece = Piece {
                cached,
                tokens: sequence.tokens[cached..][..count].into(),
                pages: sequence.pages[..(cached + count).div_ceil(PAGE_TOKENS)].into(),
                wants_logits: count == sequence.pending(),
            };
            pieces.push((*id, piece));
            if !std::mem::replace(&mut sequence.has_started, true) {
                sequence.reused = cached;
                pass_over(&mut order[active..], priority);
            }
        }
        Choice { pieces, set_aside }
    }
}

type Order<'a> = [(SequenceId, &'a mut Sequence)];

/// Each tenant has its first sequences, as many as its weight, before any tenant has more. Paused ones come last.
fn in_order(all: &mut BTreeMap<SequenceId, Sequence>) -> Vec<(SequenceId, &mut Sequence)> {
    let (mut seen, mut order) = (HashMap::new(), Vec::new());
    for (&id, sequence) in all {
        let Sequence { is_paused, priority, weight, .. } = *sequence;
        let earlier = seen.entry((sequence.owner.clone(), priority, is_paused)).or_insert(0);
        order.push(((is_paused, Reverse(priority), *earlier / weight), (id, sequence)));
        *earlier += 1;
    }
    order.sort_by_key(|&(rank, _)| rank);
    order.into_iter().map(|(_, entry)| entry).collect()
}

/// Gives the first sequences pages for all their tokens. Returns how many have them, and how many were set aside.
fn provide_pages(order: &mut Order<'_>, pages: &mut Pages, limits: Limits) -> (usize, u64) {
    let (mut active, mut last, mut set_aside) = (0, order.len(), 0);
    while let [(_, sequence), later @ ..] = &mut order[active..]
        && !sequence.is_paused
        && active < limits.step_tokens.div_ceil(2)
    {
        let was_waiting = sequence.pages.is_empty();
        if limits.takes_pieces {
            sequence.reuse_prefix(pages);
        }
        let needed = sequence.tokens.len().div_ceil(PAGE_TOKENS) - sequence.pages.len();
        while pages.available() < needed && last > active + 1 {
            last -= 1;
            let (_, other) = &mut later[last - active - 1];
            set_aside += u64::from(other.cached > 0);
            other.give_up_pages(pages);
        }
        if pages.available() < needed {
            if was_waiting {
                sequence.give_up_pages(pages);
            }
            break;
        }
        sequence.pages.extend((0..needed).map(|_| pages.take()));
        active += 1;
    }
    (active, set_aside)
}

/// How many tokens of each active sequence the step computes.
fn share_tokens(active: &Order<'_>, pace: &Pace, limits: Limits) -> Vec<usize> {
    let mut counts: Vec<_> = active.iter().map(|(_, it)| usize::from(it.pending() == 1)).collect();
    let (decoding, mut prompts) = (counts.iter().sum::<usize>(), Vec::<(usize, &Sequence)>::new());
    for (place, (_, sequence)) in active.iter().enumerate().filter(|(_, it)| it.1.pending() > 1) {
        if !limits.takes_pieces || !prompts.iter().any(|(_, other)| sequence.can_wait_for(other)) {
            prompts.push((place, sequence));
        }
    }
    let mut room = limits.step_tokens - decoding;
    let pieces: &[_] = match decoding {
        _ if !limits.takes_pieces => &[usize::MAX],
        // Nobody waits for a next token, so what is left after a fair share goes to the first.
        0 => &[(room / prompts.len().max(1)).max(PAGE_TOKENS), usize::MAX],
        _ => &[pace.piece(decoding)],
    };
    for &piece in pieces {
        for &(place, sequence) in &prompts {
            let most = if limits.takes_pieces || room == 0 { piece.min(room) } else { piece };
            let count = most.min(sequence.pending() - counts[place]);
            counts[place] += count;
            room = room.saturating_sub(count);
        }
    }
    counts
}

/// A sequence of this priority starts ahead of those that wait. The first of each lower level notes that.
fn pass_over(waiting: &mut Order<'_>, mut priority: Priority) {
    for (_, sequence) in waiting.iter_mut().take_while(|(_, it)| !it.is_paused) {
        if sequence.priority < priority {
            priority = sequence.priority;
            sequence.passed_over += 1;
            if sequence.passed_over >= MOST_PASSED_OVER {
                sequence.priority = Priority::High;
            }
        }
    }
}
