//! The races of one run: which of them are over, and so which nodes nobody wants any more.
//!
//! A node *is in* a race if nothing but races needs it. When it fails, the nodes after it are never woken, as in a run
//! that has failed, and the races that they lead to hear of it at once.

use std::collections::HashSet;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::RunState;
use crate::base::{InputList, NodeId};
use crate::compile::{Route, Schedule};
use crate::{Data, Error, Reply, Result};

pub(super) struct Races {
    /// In the order of the schedule's.
    races: Mutex<Vec<Race>>,
    one_is_over: Notify,
}

enum Race {
    /// How each branch has ended without a value, and how many have not ended.
    Open { ends: Vec<Option<BranchEnd>>, left: usize },
    /// It is decided, or it is in races that are all over.
    Over,
}

#[derive(Clone)]
pub(super) enum BranchEnd {
    /// It may be absent.
    Value(Data),
    Failed(Error),
}

/// What a race's node gets if no branch has a value, and some have failed.
struct Lost(Error);

impl Races {
    #[cold]
    pub(super) fn new(schedule: &Schedule) -> Box<Self> {
        let open = |&(_, branches): &(NodeId, usize)| Race::Open {
            ends: vec![None; branches],
            left: branches,
        };
        Box::new(Self {
            races: Mutex::new(schedule.races.iter().map(open).collect()),
            one_is_over: Notify::new(),
        })
    }
}

fn are_over(races: &[Race], schedule: &Schedule, node: NodeId) -> bool {
    let own = schedule.races_of(node);
    !own.is_empty() && own.iter().all(|&race| matches!(races[race], Race::Over))
}

impl RunState {
    #[inline]
    pub(super) fn is_in_race(&self, node: NodeId) -> bool {
        self.races.is_some() && !self.schedule().races_of(node).is_empty()
    }

    /// Whether `node` is in races that are all over.
    pub(super) fn is_unwanted(&self, node: NodeId) -> bool {
        self.races.as_ref().is_some_and(|it| are_over(&it.races.lock(), self.schedule(), node))
    }

    pub(super) async fn unwanted(&self, node: NodeId) {
        let Some(races) = &self.races else { return std::future::pending().await };
        loop {
            let one_is_over = races.one_is_over.notified();
            if self.is_unwanted(node) {
                return;
            }
            one_is_over.await;
        }
    }

    /// If this decides the race, returns what to give its node.
    pub(super) fn end_branch(&self, race: usize, branch: usize, end: BranchEnd) -> Option<Data> {
        let (Races { races, one_is_over }, schedule) = (&**self.races.as_ref()?, self.schedule());
        let mut races = races.lock();
        let Race::Open { ends, left } = &mut races[race] else { return None };
        let result = match end {
            BranchEnd::Value(value) if !value.is_absent() => value,
            end => {
                // Several nodes of one branch may fail.
                *left -= usize::from(ends[branch].is_none());
                ends[branch].get_or_insert(end);
                (*left == 0).then(|| without_winner(ends))?
            }
        };
        races[race] = Race::Over;
        for earlier in (0..race).rev() {
            if are_over(&races, schedule, schedule.races[earlier].0) {
                races[earlier] = Race::Over;
            }
        }
        drop(races);
        one_is_over.notify_waiters();
        if let Some(turns) = &self.turns {
            turns.give_up(|node| self.is_unwanted(node));
        }
        Some(result)
    }

    /// The races and their branches that `failed` leads to. The nodes on the way give up their turns.
    pub(super) fn cut_off_after(&self, failed: NodeId) -> Vec<(usize, usize)> {
        let (schedule, mut branches) = (self.schedule(), Vec::new());
        let (mut cut_off, mut unseen) = (HashSet::new(), vec![failed]);
        while let Some(node) = unseen.pop() {
            let values =
                self.plan.compiled.wiring[node].results().filter(|&it| !schedule.is_supplied(it));
            for route in values.flat_map(|value| schedule.routes(value)) {
                match *route {
                    Route::Branch { race, index } => branches.push((race, index)),
                    Route::Input { node, .. } | Route::Order { node } => {
                        unseen.extend(cut_off.insert(node).then_some(node));
                    }
                    Route::Output { .. } => unreachable!("a node in a race leads to no output"),
                }
            }
        }
        if let Some(turns) = &self.turns {
            turns.give_up(|node| cut_off.contains(&node));
        }
        branches
    }
}

/// Absent, unless a branch has failed. The error has the kind of the first that did.
fn without_winner(ends: &[Option<BranchEnd>]) -> Data {
    let (mut errors, mut absent) = (Vec::<&Error>::new(), Vec::new());
    for end in ends.iter().flatten() {
        match end {
            BranchEnd::Failed(error) if errors.iter().any(|known| known.is(error)) => {}
            BranchEnd::Failed(error) => errors.push(error),
            BranchEnd::Value(data) => absent.push(data.clone()),
        }
    }
    match errors[..] {
        [] => Data::first_present(absent),
        [only] => {
            Data::new(Lost(Error::caused_by(only.kind(), "no branch succeeded", only.clone())))
        }
        [first, second, ref others @ ..] => {
            let more = if others.is_empty() {
                String::new()
            } else {
                format!(", and {} more", others.len())
            };
            let message = format!("no branch succeeded (also {second}{more})");
            Data::new(Lost(Error::caused_by(first.kind(), message, first.clone())))
        }
    }
}

/// The reply of a race's node.
pub(super) fn reply(mut inputs: InputList) -> Result<Reply> {
    let result = inputs[0].take().expect("a race's node is woken with its result");
    match result.get() {
        Some(Lost(error)) => Err(error.clone()),
        None => Ok(result.into()),
    }
}
