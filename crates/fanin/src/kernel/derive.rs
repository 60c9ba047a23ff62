//! The calls that layers make from the call that they were given.

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::call::{Call, Claim};
use super::history::AttemptHistory;
use super::{EmitGate, RunParams, SharedWork};
use crate::base::InputList;
use crate::{CancellationToken, Data, Priority};

/// What a call has beside its run's parameters, once it passes through layers.
pub(super) struct Layered {
    /// Only the node's first call may take the caller's buffer, as a copy can be abandoned with it.
    pub(super) is_original: bool,
    pub(super) deadline: Option<Instant>,
    pub(super) priority: Priority,
    /// Whether it has waited for its turn once already, as half of a batch that failed.
    has_queued: bool,
    /// A batch has one, and so has a call that has gone to a device.
    pub(super) token: Option<Arc<CallToken>>,
    pub(super) members: Option<Arc<[Call]>>,
    /// Whether it is one of the members of a batch.
    pub(super) is_member: bool,
    pub(super) history: Arc<Mutex<AttemptHistory>>,
    size: Option<usize>,
    pub(super) emit_gate: Option<Arc<EmitGate>>,
    /// Set if it goes on without its run, for others who wait for it.
    shared: Option<Arc<SharedWork>>,
    /// A slot that a layer has reserved for it.
    reservation: Option<Box<dyn Any + Send + Sync>>,
}

type DeriveGate = fn(&Arc<EmitGate>) -> Arc<EmitGate>;

/// Cancels one call and those derived from it, and not their run. The token itself is made only if a kernel asks.
#[derive(Default)]
pub(crate) struct CallToken {
    parent: Parent,
    token: OnceLock<CancellationToken>,
}

/// What else cancels a call.
#[derive(Default)]
enum Parent {
    #[default]
    Run,
    /// A batch outlives the run of its first member.
    Nothing,
    Call(Arc<CallToken>),
}

impl CallToken {
    pub(super) fn get(&self, run: &RunParams) -> &CancellationToken {
        self.token.get_or_init(|| match &self.parent {
            Parent::Run => run.token.get().child_token(),
            Parent::Nothing => CancellationToken::new(),
            Parent::Call(parent) => parent.get(run).child_token(),
        })
    }

    /// Whether the call has been given up. The run's own end is not looked at.
    pub(super) fn is_cancelled(&self) -> bool {
        self.token.get().is_some_and(CancellationToken::is_cancelled)
            || matches!(&self.parent, Parent::Call(parent) if parent.is_cancelled())
    }

    pub(crate) fn cancel(&self) {
        self.token.get_or_init(CancellationToken::new).cancel();
    }
}

impl Call {
    /// Another call with the same inputs and parameters, as for one more attempt. It copies no data. Of a call and its
    /// forks, only the first to [emit](crate::Emitter::emit) can.
    #[must_use]
    pub fn fork(&self) -> Self {
        let is_layered = self.claim.layered.is_some();
        self.derive(
            self.inputs.clone(),
            if is_layered { EmitGate::for_fork } else { EmitGate::for_part },
        )
    }

    /// A call with the same parameters and other inputs, as for a part of this one. Give [`Data::absent`] for an input
    /// that is left out.
    #[must_use]
    pub fn with_inputs(&self, inputs: impl IntoIterator<Item = Data>) -> Self {
        self.derive(InputList::Many(inputs.into_iter().map(Some).collect()), EmitGate::for_part)
    }

    /// One call that does the work of this one and of `others`, from `inputs`.
    ///
    /// It has the highest of their priorities and the latest of their deadlines, and is cancelled
    /// when they all are. It has no context: ask its [`members`](Call::members).
    #[must_use]
    pub fn merge(
        self,
        others: impl IntoIterator<Item = Self>,
        inputs: impl IntoIterator<Item = Data>,
    ) -> Self {
        let mut merged = self.with_inputs(inputs);
        let as_member = |mut call: Self| {
            call.layered_mut().is_member = true;
            call
        };
        let members: Arc<[Self]> = [self].into_iter().chain(others).map(as_member).collect();
        let layered = merged.layered_mut();
        for member in &*members {
            layered.priority = layered.priority.max(member.priority());
            layered.deadline = layered.deadline.zip(member.deadline()).map(|(a, b)| a.max(b));
        }
        layered.token = Some(Arc::new(CallToken { parent: Parent::Nothing, ..Default::default() }));
        layered.size = members.iter().map(Self::stated_size).sum();
        (layered.members, layered.emit_gate, layered.shared) = (Some(members), None, None);
        merged
    }

    /// Whether the two may be [merged](Call::merge). They may not if their [sequences](crate::Sequence) keep to
    /// different versions of a plan, since a nested run of the merged call can use only one.
    pub fn can_merge(&self, other: &Self) -> bool {
        self.claim.run.outdated_versions() == other.claim.run.outdated_versions()
    }

    /// The calls that this one was [merged](Call::merge) from, in the order of their rows, or else
    /// this call alone.
    pub fn members(&self) -> &[Self] {
        self.merged_from().unwrap_or(std::slice::from_ref(self))
    }

    /// Brings this call's deadline forward. The run's is not affected.
    #[must_use]
    pub fn with_deadline(mut self, deadline: Instant) -> Self {
        let own = &mut self.layered_mut().deadline;
        *own = Some(own.map_or(deadline, |own| own.min(deadline)));
        self
    }

    /// Says how much work the call is, in place of the [size](Call::size) of its tensors.
    #[must_use]
    pub fn with_size(mut self, size: usize) -> Self {
        self.layered_mut().size = Some(size);
        self
    }

    pub(crate) fn stated_size(&self) -> Option<usize> {
        self.claim.layered.as_ref()?.size
    }

    /// A call with the same inputs that has no deadline, and that the end of this one's run does not cancel.
    #[cfg_attr(not(feature = "cache"), expect(dead_code))]
    pub(crate) fn share(&self, work: Arc<SharedWork>) -> Self {
        let mut call = self.fork();
        let layered = call.layered_mut();
        layered.token = Some(Arc::new(CallToken { parent: Parent::Nothing, ..Default::default() }));
        (layered.deadline, layered.members, layered.emit_gate) = (None, None, None);
        (layered.history, layered.shared) = (Arc::default(), Some(work));
        call
    }

    pub(crate) fn shared_work(&self) -> Option<&Arc<SharedWork>> {
        self.claim.layered.as_ref()?.shared.as_ref()
    }

    pub(crate) fn ahead_of_queue(mut self) -> Self {
        self.layered_mut().has_queued = true;
        self
    }

    pub(crate) fn priority_in_queue(&self) -> Priority {
        let has_queued = self.claim.layered.as_ref().is_some_and(|layered| layered.has_queued);
        if has_queued { Priority::High } else { self.priority() }
    }

    pub(crate) fn into_layered(mut self) -> Self {
        self.layered_mut();
        self
    }

    pub(super) fn merged_from(&self) -> Option<&[Self]> {
        self.claim.layered.as_ref()?.members.as_deref()
    }

    pub(crate) fn set_reservation(&mut self, reservation: impl Any + Send + Sync) {
        self.layered_mut().reservation = Some(Box::new(reservation));
    }

    pub(crate) fn take_reservation<T: Any>(&mut self) -> Option<T> {
        let reservation: Box<dyn Any> = self.claim.layered.as_mut()?.reservation.take()?;
        reservation.downcast().ok().map(|reservation| *reservation)
    }

    /// A token that ends this call and nothing else.
    pub(crate) fn own_token(&mut self) -> Arc<CallToken> {
        self.layered_mut().token.get_or_insert_default().clone()
    }

    fn derive(&self, inputs: InputList, gate: DeriveGate) -> Self {
        let layered = Some(self.layered_copy(false, gate));
        let claim = Claim { layered, run: self.claim.run.clone(), node: self.claim.node };
        Self { inputs, slot: None, claim }
    }

    fn layered_mut(&mut self) -> &mut Layered {
        if self.claim.layered.is_none() {
            self.claim.layered = Some(self.layered_copy(true, EmitGate::for_part));
            self.activity().has_call.store(false, Relaxed);
        }
        self.claim.layered.as_mut().expect("it was set above")
    }

    /// Counts one more layered call, which `Claim` counts out again.
    fn layered_copy(&self, is_original: bool, gate: DeriveGate) -> Box<Layered> {
        self.activity().layered_calls.fetch_add(1, Relaxed);
        let own = self.claim.layered.as_ref();
        let child =
            |parent| Arc::new(CallToken { parent: Parent::Call(parent), ..Default::default() });
        Box::new(Layered {
            is_original,
            has_queued: false,
            is_member: false,
            deadline: self.deadline(),
            priority: self.priority(),
            token: own.and_then(|own| own.token.clone()).map(child),
            members: own.and_then(|own| own.members.clone()),
            history: own.map(|own| own.history.clone()).unwrap_or_default(),
            size: self.stated_size(),
            emit_gate: self.emit_gate().map(gate),
            shared: self.shared_work().cloned(),
            reservation: None,
        })
    }
}
