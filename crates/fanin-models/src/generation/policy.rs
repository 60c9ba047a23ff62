//! Chooses what each step computes.
//!
//! One order decides everything: by priority, then tenants in turn, then by arrival. The first sequences in it are
//! active, and one that needs pages takes them from the last. So the very first always goes on, and none is lost.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use fanin::Priority;

use super::decoder::{PAGE_TOKENS, PageId, Piece};
use super::pace::Pace;
use super::pages::{Owner, Pages};

/// As at admission and before a device.
const MOST_PASSED_OVER: u32 = 16;

/// Divided by a tenant's weight, this is how far apart its turns are.
const ROUND: u64 = 1 << 20;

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
    /// When its turn comes, on the clock of fair queuing. It gets one when it is next put in order.
    turn: Option<u64>,
    /// How many rounds of its tenant's sequences are before it.
    round: u32,
    /// Whether it has been given pages for all its tokens, and not been set aside since.
    is_admitted: bool,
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
            turn: None,
            round: 0,
            is_admitted: false,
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
            && other.cached < end
            && self.owner == other.owner
            && other.tokens.starts_with(&self.tokens[..end])
    }

    fn give_up_pages(&mut self, pages: &mut Pages) {
        pages.release(self.pages.drain(..));
        (self.cached, self.is_admitted) = (0, false);
        // Otherwise a slow reader would take the pages back, and lose them again, with each piece that it reads.
        self.turn.take_if(|_| self.is_paused);
    }
}

pub(super) struct Policy {
    pub(super) sequences: BTreeMap<SequenceId, Sequence>,
    pub(super) pages: Pages,
    pub(super) pace: Pace,
    limits: Limits,
    /// The latest turn that has come.
    now: u64,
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
        Self { sequences, pages: Pages::new(limits.pages), pace, limits, now: 0 }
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
        let (limits, mut order) = (self.limits, in_order(&mut self.sequences, self.now));
        let (active, set_aside) = provide_pages(&mut order, &mut self.pages, limits);
        let sequences: Vec<_> = active.iter().map(|&place| &*order[place].1).collect();
        let (counts, mut pieces) = (share_tokens(&sequences, &self.pace, limits), Vec::new());
        for (place, count) in active.into_iter().zip(counts).filter(|&(_, count)| count > 0) {
            let (id, sequence) = &mut order[place];
            let (cached, priority) = (sequence.cached, sequence.priority);
            let piece = Piece {
                cached,
                tokens: sequence.tokens[cached..][..count].into(),
                pages: sequence.pages[..(cached + count).div_ceil(PAGE_TOKENS)].into(),
                wants_logits: count == sequence.pending(),
            };
            pieces.push((*id, piece));
            self.now = self.now.max(sequence.turn.unwrap_or(0));
            if !std::mem::replace(&mut sequence.has_started, true) {
                sequence.reused = cached;
                pass_over(&mut order, priority);
            }
        }
        Choice { pieces, set_aside }
    }
}

type Order<'a> = [(SequenceId, &'a mut Sequence)];

/// Each tenant has its first sequences, as many as its weight, before any tenant has more. Among those, tenants take
/// turns, which matters when there is no room for all of them. Paused sequences come last.
fn in_order(
    all: &mut BTreeMap<SequenceId, Sequence>,
    now: u64,
) -> Vec<(SequenceId, &mut Sequence)> {
    let mut order: Vec<_> = all.iter_mut().map(|(&id, sequence)| (id, sequence)).collect();
    order.sort_by_key(|(_, sequence)| sequence.turn.unwrap_or(u64::MAX));
    let mut tenants = HashMap::new();
    for (_, sequence) in &mut order {
        let (latest, running) =
            tenants.entry((sequence.owner.clone(), sequence.priority)).or_insert((0, 0));
        *latest =
            *sequence.turn.get_or_insert(now.max(*latest) + ROUND / u64::from(sequence.weight));
        sequence.round = *running / sequence.weight;
        *running += u32::from(!sequence.is_paused);
    }
    order.sort_by_key(|(id, it)| (it.is_paused, Reverse(it.priority), it.round, it.turn, *id));
    order
}

/// Gives sequences pages for all their tokens. Returns the places of those that are active, and how many were set aside.
fn provide_pages(order: &mut Order<'_>, pages: &mut Pages, limits: Limits) -> (Vec<usize>, u64) {
    let (mut active, mut set_aside, mut is_full) = (Vec::<usize>::new(), 0, false);
    for place in 0..order.len() {
        let (earlier, [(_, sequence), later @ ..]) = order.split_at_mut(place) else { break };
        if sequence.is_paused || active.len() == limits.step_tokens.div_ceil(2) {
            break;
        }
        // None starts before one that waits for room, which might otherwise wait for ever.
        if is_full && !sequence.is_admitted {
            continue;
        }
        if limits.takes_pieces {
            sequence.reuse_prefix(pages);
            if active.iter().any(|&other| sequence.can_wait_for(earlier[other].1)) {
                continue;
            }
        }
        let needed = sequence.tokens.len().div_ceil(PAGE_TOKENS) - sequence.pages.len();
        if pages.available() < needed {
            let kept = earlier.iter().flat_map(|(_, it)| &it.pages).chain(&sequence.pages);
            if pages.capacity() - kept.collect::<HashSet<_>>().len() < needed {
                is_full = true;
                if !sequence.is_admitted {
                    sequence.give_up_pages(pages);
                }
                continue;
            }
        }
        let mut last_first = later.iter_mut().rev().filter(|(_, it)| !it.pages.is_empty());
        while pages.available() < needed {
            let (_, other) = last_first.next().expect("later sequences have the other pages");
            set_aside += u64::from(other.is_admitted);
            other.give_up_pages(pages);
        }
        sequence.pages.extend((0..needed).map(|_| pages.take()));
        sequence.is_admitted = true;
        active.push(place);
    }
    (active, set_aside)
}

/// How many tokens of each active sequence the step computes.
fn share_tokens(active: &[&Sequence], pace: &Pace, limits: Limits) -> Vec<usize> {
    let mut counts: Vec<_> = active.iter().map(|it| usize::from(it.pending() == 1)).collect();
    let prompts: Vec<_> = active.iter().enumerate().filter(|(_, it)| it.pending() > 1).collect();
    let decoding = active.len() - prompts.len();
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
fn pass_over(order: &mut Order<'_>, mut priority: Priority) {
    for (_, sequence) in order.iter_mut().filter(|(_, it)| !it.is_paused && !it.has_started) {
        if sequence.priority < priority {
            priority = sequence.priority;
            sequence.passed_over += 1;
            if sequence.passed_over >= MOST_PASSED_OVER {
                sequence.priority = Priority::High;
            }
        }
    }
}
