//! The calls that layers make from the call that they were given.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::trail::Trail;
use super::{Call, Claim};
use crate::engine::Choice;
use crate::input_list::InputList;
use crate::layer::ReservedSlot;
use crate::{CancellationToken, Data, Priority};

/// What a call has beside its run's terms, once it passes through layers.
pub(super) struct Layered {
    /// Only the node's first call may take the caller's buffer, as a copy can be abandoned with it.
    pub(super) is_original: bool,
    pub(super) deadline: Option<Instant>,
    pub(super) priority: Priority,
    /// Made when the call goes to a device, and fired if it is abandoned there.
    pub(super) token: Option<CancellationToken>,
    pub(super) members: Option<Arc<[Call]>>,
    pub(super) trail: Arc<Mutex<Trail>>,
    choice: Option<Choice>,
}

impl Call {
    /// Another call with the same inputs and terms, as for one more attempt. It copies no data.
    #[must_use]
    pub fn fork(&self) -> Self {
        self.derive(self.inputs.clone())
    }

    /// As [`Call::fork`], with other inputs. Give [`Data::absent`] for one that is left out.
    #[must_use]
    pub fn with_inputs(&self, inputs: impl IntoIterator<Item = Data>) -> Self {
        let present = inputs.into_iter().map(|data| Some(data).filter(|data| !data.is_absent()));
        self.derive(InputList::Many(present.collect()))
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
        let members: Arc<[Self]> = [self].into_iter().chain(others).collect();
        let layered = merged.layered_mut();
        for member in &*members {
            layered.priority = layered.priority.max(member.priority());
            layered.deadline = layered.deadline.zip(member.deadline()).map(|(a, b)| a.max(b));
        }
        layered.token = Some(CancellationToken::new());
        layered.members = Some(members);
        merged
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

    /// Sends the call to the device on which `slot` is reserved, without queueing again.
    #[must_use]
    pub fn with_slot(mut self, slot: ReservedSlot) -> Self {
        self.layered_mut().choice = Some(slot.0);
        self
    }

    pub(crate) fn into_layered(mut self) -> Self {
        self.layered_mut();
        self
    }

    pub(super) fn merged_from(&self) -> Option<&[Self]> {
        self.claim.layered.as_ref()?.members.as_deref()
    }

    pub(crate) fn take_choice(&mut self) -> Option<Choice> {
        self.claim.layered.as_mut()?.choice.take()
    }

    /// A token that ends this call and nothing else.
    pub(crate) fn own_token(&mut self) -> CancellationToken {
        let token = self.claim.layered.as_ref().and_then(|layered| layered.token.clone());
        let token = token.unwrap_or_else(|| self.claim.lease.token().child_token());
        self.layered_mut().token.insert(token).clone()
    }

    fn derive(&self, inputs: InputList) -> Self {
        let layered = Some(self.terms_for_another(false));
        let lease = fanin_pool::Proven::new(self.claim.lease.clone());
        let claim = Claim { layered, lease, node: self.claim.node };
        Self { inputs, slot: None, claim }
    }

    fn layered_mut(&mut self) -> &mut Layered {
        let layered = self.claim.layered.take().unwrap_or_else(|| {
            let layered = self.terms_for_another(true);
            self.mailbox().call_dropped();
            layered
        });
        self.claim.layered.insert(layered)
    }

    /// Counts one more layered call, which `Claim` counts out again.
    fn terms_for_another(&self, is_original: bool) -> Box<Layered> {
        self.mailbox().layered_calls.fetch_add(1, Relaxed);
        let own = self.claim.layered.as_ref();
        Box::new(Layered {
            is_original,
            deadline: self.deadline(),
            priority: self.priority(),
            token: own.and_then(|own| Some(own.token.as_ref()?.child_token())),
            members: own.and_then(|own| own.members.clone()),
            trail: own.map(|own| own.trail.clone()).unwrap_or_default(),
            choice: None,
        })
    }
}
