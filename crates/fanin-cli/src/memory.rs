//! The option that sets the executor's memory budget.

use anyhow::{anyhow, ensure};
use bytesize::ByteSize;
use fanin::{Executor, ExecutorBuilder};

use crate::target::Target;

#[derive(clap::Args)]
pub struct Memory {
    /// The most memory for models and their calls together, such as 4GiB. A call that needs more fails
    /// alone [default: a pipeline file's memory_limit, or 80% of what the process may use].
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<u64>,
}

fn size(text: &str) -> anyhow::Result<u64> {
    let ByteSize(bytes) = text.parse().map_err(|cause: String| anyhow!(cause))?;
    ensure!(bytes > 0, "expected a size above zero");
    Ok(bytes)
}

impl Memory {
    pub fn executor(&self) -> ExecutorBuilder {
        match self.memory_limit {
            Some(bytes) => Executor::builder().memory(bytes),
            None => Executor::builder(),
        }
    }

    /// The option outranks a pipeline file's key.
    pub fn overrule(&self, target: Target) -> Target {
        match target {
            Target::Pipeline(pipeline) if self.memory_limit.is_some() => {
                Target::Pipeline(pipeline.without_memory_limit().into())
            }
            target => target,
        }
    }
}
