//! Decides whether a node runs, from its conditions and from which of its inputs are absent.

use crate::base::{InputList, ValueId, error};
use crate::{Data, Error, Port, Result, Tensor};

/// What a value that a node waits for is to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Input { port: usize, is_optional: bool },
    Condition(bool),
    Order,
}

pub(crate) struct Guard {
    /// One for each of the wiring's inputs.
    pub(super) roles: Vec<Role>,
    /// How many inputs the kernel has, wired or not.
    pub(super) ports: usize,
}

pub(crate) enum Verdict {
    /// With the kernel's inputs.
    Run(InputList),
    /// With the failure that is the reason, if one is.
    Skip(Option<Error>),
}

impl Guard {
    pub(crate) async fn download_conditions(&self, arrived: &mut InputList) -> Result<()> {
        for (role, data) in self.roles.iter().zip(arrived.iter_mut()) {
            if let (Role::Condition(_), Some(data)) = (role, data) {
                data.download().await?;
            }
        }
        Ok(())
    }

    pub(crate) fn check(
        &self,
        mut arrived: InputList,
        values: &[ValueId],
        ports: &[Port],
    ) -> Result<Verdict> {
        let (mut inputs, mut failure) = (InputList::awaiting(self.ports), None);
        for (index, role) in self.roles.iter().enumerate() {
            let data = arrived[index].take().expect("all that a node waits for has arrived");
            match *role {
                Role::Input { port, is_optional } if is_optional || !data.is_absent() => {
                    inputs[port] = Some(data);
                }
                _ if data.failure().is_some() => failure = failure.or(data.failure().cloned()),
                // A node that would not have run anyway has not been kept from it by a failure.
                _ if data.is_absent() => return Ok(Verdict::Skip(None)),
                Role::Condition(expected) if truth(&data, &ports[values[index]])? != expected => {
                    return Ok(Verdict::Skip(None));
                }
                _ => {}
            }
        }
        Ok(if failure.is_some() { Verdict::Skip(failure) } else { Verdict::Run(inputs) })
    }
}

fn truth(data: &Data, port: &Port) -> Result<bool> {
    let in_tensor = || match data.get::<Tensor>()?.as_slice() {
        Ok([truth]) => Some(truth),
        _ => None,
    };
    data.get::<bool>().or_else(in_tensor).copied().ok_or_else(|| {
        error!(InvalidInput, "condition {:?}: expected one bool, got {}", port.name, data.ty())
    })
}
