//! Which operators a device can run.

use crate::{Model, proto};

/// Says which operators a device can run, for [`Strategy::by_support`](crate::Strategy::by_support). [`Embedded`](crate::Embedded)
/// and `Ort` do. For any other device, give a closure that takes an operator's type.
pub trait Support: Sealed {
    /// For each operator of the model's main graph, in order, why the device cannot run it.
    fn refusals(&self, model: &Model) -> Vec<Option<String>>;
}

impl Model {
    /// Why `device` cannot run some of the model's operators, with a reason for each. Local functions
    /// are inlined first. This computes, as [`Model::partition`] does.
    ///
    /// # Errors
    /// If its local functions are malformed.
    pub fn refusals(&self, device: &dyn Support) -> anyhow::Result<Vec<String>> {
        let proto = self.flattened().map_err(|cause| self.error(&cause))?;
        let flat = Self::new(self.label().into(), self.path(), proto)?;
        Ok(device.refusals(&flat).into_iter().flatten().collect())
    }
}

pub trait Sealed {}

impl<F: Fn(&str) -> bool> Sealed for F {}

impl<F: Fn(&str) -> bool> Support for F {
    fn refusals(&self, model: &Model) -> Vec<Option<String>> {
        fn allows(operator: &proto::Operator, is_allowed: &impl Fn(&str) -> bool) -> bool {
            let mut nested = operator.subgraphs().flat_map(|graph| &graph.operators);
            is_allowed(&operator.op_type) && nested.all(|operator| allows(operator, is_allowed))
        }
        let operators = model.proto().main().operators.iter();
        operators
            .map(|own| (!allows(own, self)).then(|| "it is not allowed there".into()))
            .collect()
    }
}
