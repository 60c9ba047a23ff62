//! From a graph to what runs need: its kernels loaded and wired, and a schedule for each kind of request.

mod bind;
mod forecast;
mod guard;
mod node_info;
mod place;
mod plan;
mod schedule;
mod wire;

pub(crate) use bind::{Bindings, Bound, bind};
pub(crate) use guard::Verdict;
pub(crate) use place::{NodeKernel, Target};
pub(crate) use plan::{CompiledPlan, Compiler, Options};
pub(crate) use schedule::{Route, Schedule};
