//! Carries a value to the nodes that wait for it, and wakes those that it completes.

use std::sync::Arc;

use parking_lot::MutexGuard;
use tokio::sync::oneshot;

use super::mailbox::Inbox;
use super::node::Wake;
use super::schedule::Route;
use super::{Lease, transfer};
use crate::graph::{NodeId, ValueId};
use crate::input_list::InputList;
use crate::{Data, Error};

/// A fused node that is ready, for its parent's task to run next.
pub(super) type Next = Option<(NodeId, InputList)>;

/// Sends `data` along each route of `value`. `next` is `None` outside a node's task.
#[inline]
pub(super) fn deliver(lease: &Arc<Lease>, value: ValueId, data: Data, mut next: Option<&mut Next>) {
    let Some((last, others)) = lease.schedule.routes(value).split_last() else { return };
    for route in others {
        send(lease, route, data.clone(), next.as_deref_mut());
    }
    send(lease, last, data, next);
}

pub(super) fn start_root(lease: &Arc<Lease>, node: NodeId) {
    wake(lease, node, lease.state().mailbox(node).inbox.lock(), InputList::Zero);
}

#[inline]
fn send(lease: &Arc<Lease>, route: &Route, data: Data, next: Option<&mut Next>) {
    match *route {
        Route::Output { index } if data.space().is_some() && lease.wants_on_host(index) => {
            transfer::fetch_output(lease, index, data);
        }
        Route::Output { index } => lease.set_output(index, data),
        Route::Input { node, index } => arrive(lease, node, Some((index, data)), next),
        Route::Order { node } => {
            drop(data);
            arrive(lease, node, None, next);
        }
    }
}

#[inline]
fn arrive(lease: &Arc<Lease>, node: NodeId, input: Option<(usize, Data)>, next: Option<&mut Next>) {
    let step = &lease.schedule.steps[node];
    let next = next.filter(|_| step.fused);
    let mailbox = lease.state().mailbox(node);

    if step.edges == 1 {
        let inputs = input.map_or(InputList::Zero, |(_, data)| InputList::One([Some(data)]));
        return match next {
            Some(next) => *next = Some((node, inputs)),
            None => wake(lease, node, mailbox.inbox.lock(), inputs),
        };
    }

    let mut inbox = mailbox.inbox.lock();
    if let Some((index, data)) = input {
        if inbox.inputs.is_empty() {
            inbox.inputs = InputList::awaiting(step.inputs);
        }
        inbox.inputs[index] = Some(data);
    }
    inbox.arrived += 1;
    if inbox.arrived == step.edges {
        inbox.arrived = 0;
        let inputs = std::mem::take(&mut inbox.inputs);
        match next {
            Some(next) => *next = Some((node, inputs)),
            None => wake(lease, node, inbox, inputs),
        }
    }
}

/// Fires the node's oneshot, and leaves a new one in its place for the next run.
#[inline]
fn wake(lease: &Arc<Lease>, node: NodeId, mut inbox: MutexGuard<'_, Inbox>, inputs: InputList) {
    let (sender, next_wake) = oneshot::channel();
    let parked = inbox.sender.replace(sender);
    drop(inbox);
    let parked = parked.unwrap_or_else(|| lease.state().spawn(node));
    if parked.send(Wake { lease: lease.clone(), inputs, next_wake }).is_err() {
        lease.fail(Error::runtime_stopped());
    }
}
