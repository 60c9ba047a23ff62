//! What the command says about a panic.
//!
//! One in an engine or a tokenizer becomes the error of its load or its run, which says all that a user
//! needs. A hook cannot know whether a panic will be caught, so it judges by where the panic happened.

use std::backtrace::Backtrace;
use std::panic::{self, AssertUnwindSafe, PanicHookInfo};
use std::path::Path;

use anyhow::anyhow;

use crate::output;

/// Crates whose panics are bugs that may reach no run, as in a server's connection.
const UNGUARDED: [&str; 3] = ["fanin-cli", "fanin-oip", "fanin-pool"];

/// Runs the command, with the process's panics reported as the module says.
pub fn guard(command: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    panic::set_hook(Box::new(report));
    panic::catch_unwind(AssertUnwindSafe(command)).unwrap_or_else(|panic| {
        let cause = fanin::Error::from_panic(&*panic);
        Err(anyhow!("fanin {cause}; this is a bug, and -vv shows where"))
    })
}

fn report(panic: &PanicHookInfo<'_>) {
    tracing::debug!("{panic}\n{}", Backtrace::force_capture());
    if panic.location().is_some_and(|place| is_unguarded(place.file())) {
        output::error(format_args!("fanin {panic}"));
    }
}

/// A crate's folder has its name, and its version too if it comes from a registry.
fn is_unguarded(file: &str) -> bool {
    let folders = Path::new(file).iter().filter_map(|folder| folder.to_str());
    let of_crate = folders.rev().skip_while(|&folder| folder != "src").nth(1);
    of_crate.is_none_or(|folder| UNGUARDED.iter().any(|name| folder.starts_with(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_commands_own_panics_are_printed() {
        for own in [file!(), "src/main.rs", "registry/src/index/fanin-oip-0.1.0/src/server/mod.rs"]
        {
            assert!(is_unguarded(own), "{own}");
        }
        for caught in ["registry/src/index/rten-0.28.0/src/ops/mod.rs", "library/core/src/slice.rs"]
        {
            assert!(!is_unguarded(caught), "{caught}");
        }
    }

    #[test]
    fn a_panic_that_ends_the_command_is_its_error() {
        let error = guard(|| panic!("no such state")).unwrap_err().to_string();
        drop(panic::take_hook());
        assert!(error.contains("no such state") && error.contains("bug"), "{error}");
    }
}
