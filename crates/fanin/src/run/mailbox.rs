//! Where a node's parents leave its inputs, and find the means to wake it. `tests/loom` checks this file, which is
//! why it is generic.

use std::mem;

use super::sync::Mutex;

pub(super) struct Mailbox<Inputs, Sender>(Mutex<Contents<Inputs, Sender>>);

struct Contents<Inputs, Sender> {
    /// It is under the lock, since a parent has to take that anyway to leave its value.
    arrived: usize,
    inputs: Inputs,
    /// `None` before the node has a task, and from when that is woken until it collects its inputs.
    sender: Option<Sender>,
}

impl<Inputs: Default, Sender> Mailbox<Inputs, Sender> {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Contents { arrived: 0, inputs: Inputs::default(), sender: None }))
    }

    /// Counts one of `edges`, which `put` may add to the inputs. The last to arrive gets `Some`, with the sender if it
    /// asks for that and there is one.
    #[inline]
    pub(super) fn arrive(
        &self,
        edges: usize,
        takes_sender: bool,
        put: impl FnOnce(&mut Inputs),
    ) -> Option<Option<Sender>> {
        let contents = &mut *self.0.lock();
        put(&mut contents.inputs);
        contents.arrived += 1;
        (contents.arrived >= edges).then(|| contents.sender.take_if(|_| takes_sender))
    }

    /// Empties the mailbox for the next run. A task that was woken leaves a new sender.
    #[inline]
    pub(super) fn collect(&self, sender: Option<Sender>) -> Inputs {
        let contents = &mut *self.0.lock();
        if sender.is_some() {
            contents.sender = sender;
        }
        contents.arrived = 0;
        mem::take(&mut contents.inputs)
    }
}
