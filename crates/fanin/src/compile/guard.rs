//! Decides whether a node runs, from its conditions and from which of its inputs are absent.

use crate::base::{InputList, ValueId, error};
use crate::{Data, Port, Result, Tensor};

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

impl Guard {
    pub(crate) async fn download_conditions(&self, arrived: &mut InputList) -> Result<()> {
        for (role, data) in self.roles.iter().zip(arrived.iter_mut()) {
            if let (Role::Condition(_), Some(data)) = (role, data) {
                data.download().await?;
            }
        }
        Ok(())
    }

    /// The kernel's inputs, or `None` if the node is skipped.
    pub(crate) fn check(
        &self,
        mut arrived: InputList,
        values: &[ValueId],
        ports: &[Port],
    ) -> Result<Option<InputList>> {
        let mut inputs = InputList::awaiting(self.ports);
        for (index, role) in self.roles.iter().enumerate() {
            match (*role, arrived[index].take().filter(|data| !data.is_absent())) {
                (Role::Input { is_optional: true, .. }, None) | (Role::Order, Some(_)) => {}
                (_, None) => return Ok(None),
                (Role::Input { port, .. }, data) => inputs[port] = data,
                (Role::Condition(expected), Some(data)) => {
                    if truth(data, &ports[values[index]])? != expected {
                        return Ok(None);
                    }
                }
            }
        }
        Ok(Some(inputs))
    }
}

fn truth(data: Data, port: &Port) -> Result<bool> {
    let in_tensor = || match data.get::<Tensor>()?.as_slice() {
        Ok([truth]) => Some(truth),
        _ => None,
    };
    data.get::<bool>().or_else(in_tensor).copied().ok_or_else(|| {
        error!(InvalidInput, "condition {:?}: expected one bool, got {}", port.name, data.ty())
    })
}
