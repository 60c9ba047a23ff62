//! What every other module uses: errors, ids, the data on edges, and its types.

mod batch;
mod clock;
mod data;
mod error;
mod ids;
mod input_list;
mod reply;
mod signature;
mod tasks;
mod ty;
mod weigh;

pub use batch::{Batch, PushError};
pub(crate) use clock::{Clock, is_single_threaded, new_timer, now_on, sleep_if_possible};
pub use data::Data;
pub(crate) use data::Sink;
pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{error, listing};
pub use ids::RunId;
pub(crate) use ids::{NodeId, ValueId};
pub(crate) use input_list::InputList;
pub(crate) use reply::Replied;
pub use reply::Reply;
pub(crate) use signature::Checker;
pub use signature::{Port, Signature};
pub(crate) use tasks::{Tasks, TrackerPerRuntime, catch_panic, drop_and_log_panic};
pub use ty::{RustType, Type};
pub(crate) use weigh::{Weigher, Weighers};
