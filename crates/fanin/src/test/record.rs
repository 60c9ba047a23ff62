use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Call, Data, RunId, Tensor};

/// A call that reached a [`MockDevice`](super::MockDevice).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RecordedCall {
    /// The name of the node.
    pub node: String,
    /// The run's id.
    pub run_id: RunId,
    /// The inputs. Tensors are copies, so recording them keeps no buffer alive.
    pub inputs: Vec<Data>,
    /// How far the call has come.
    pub state: CallState,
}

/// How far a [`RecordedCall`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallState {
    /// It is at a gate or in a delay.
    Running,
    /// It returned outputs.
    Replied,
    /// It returned an error or panicked.
    Failed,
    /// Its run had ended by the time that it did.
    Cancelled,
}

pub(super) type Log = Arc<Mutex<Vec<RecordedCall>>>;

/// A call and its entry in the log, which is completed however the call ends.
pub(super) struct Recording {
    pub(super) call: Call,
    pub(super) replied: bool,
    log: Log,
    entry: usize,
}

impl Recording {
    pub(super) fn start(log: &Log, call: Call) -> Self {
        let copy = |data: &Data| {
            let copy = data.get::<Tensor>().and_then(|tensor| tensor.to_mut().ok());
            copy.map_or_else(|| data.clone(), Data::from)
        };
        let inputs = (0..call.input_count()).filter_map(|index| call.data(index).ok().map(copy));
        let record = RecordedCall {
            node: call.node().to_owned(),
            run_id: call.run_id(),
            inputs: inputs.collect(),
            state: CallState::Running,
        };
        let mut entries = log.lock();
        entries.push(record);
        Self { call, replied: false, log: log.clone(), entry: entries.len() - 1 }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let state = match (self.call.is_cancelled(), self.replied) {
            (true, _) => CallState::Cancelled,
            (false, true) => CallState::Replied,
            (false, false) => CallState::Failed,
        };
        self.log.lock()[self.entry].state = state;
    }
}
