//! Decides whether a node runs, from its conditions and from which of its inputs are absent.

use super::transfer;
use crate::error::error;
use crate::graph::ValueId;
use crate::input_list::InputList;
use crate::{Data, Port, Result, Tensor};

/// What a value that a node waits for is to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Input { port: usize, is_optional: bool },
    Condition(bool),
    Order,
}

pub(super) struct Guard {
    /// One for each of the wiring's inputs.
    pub(super) roles: Vec<Role>,
    /// How many inputs the kernel has, wired or not.
    pub(super) ports: usize,
}

impl Guard {
    /// The kernel's inputs, or `None` if the node is skipped.
    pub(super) async fn admit(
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
                    if truth(data, &ports[values[index]]).await? != expected {
                        return Ok(None);
                    }
                }
            }
        }
        Ok(Some(inputs))
    }
}

async fn truth(mut data: Data, port: &Port) -> Result<bool> {
    transfer::download(&mut data).await?;
    let in_tensor = || match data.get::<Tensor>()?.as_slice() {
        Ok([truth]) => Some(truth),
        _ => None,
    };
    data.get::<bool>().or_else(in_tensor).copied().ok_or_else(|| {
        error!(InvalidInput, "condition {:?}: expected one bool, got {}", port.name, data.ty())
    })
}
