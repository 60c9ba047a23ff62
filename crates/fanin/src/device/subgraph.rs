//! A graph as a node.

use std::sync::Arc;

use crate::graph::Selector;
use crate::{
    Call, Data, Graph, Kernel, KernelInfo, Plan, Port, Reply, Request, Signature, async_trait,
};

/// The payload of [`Program::graph`](crate::Program::graph).
pub(crate) struct Subgraph(pub(crate) Graph);

pub(super) fn kernel(plan: Plan) -> Arc<dyn Kernel> {
    let loaded = plan.current();
    let inputs: Vec<_> = loaded.graph.inputs().cloned().collect();
    // An output's dimension names are those of the kernel that made it, and may clash with the inputs'.
    let outputs = loaded.outputs().iter().map(Port::without_names).collect();
    let signature = Signature::from_ports(inputs, outputs);
    let info = KernelInfo::from(signature.clone()).with_coupled_rows(loaded.couples_rows);
    Arc::new(Nested { plan, info, signature })
}

struct Nested {
    plan: Plan,
    signature: Signature,
    info: KernelInfo,
}

#[async_trait]
impl Kernel for Nested {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, mut call: Call) -> anyhow::Result<Reply> {
        let mut request = Request::new().leave_on_device();
        for (port, input) in self.signature.inputs().iter().zip(call.inputs_mut().iter_mut()) {
            let name = || Selector::Name(port.name().to_owned().into());
            request.bindings.extend(input.take().map(|data| (name(), data)));
        }
        let outputs = call.run(&self.plan, request).await?;
        let ports = self.signature.outputs().iter();
        // Cloned, since one value can be several outputs.
        let reply =
            ports.map(|port| outputs.data(port.name()).cloned().unwrap_or_else(Data::absent));
        Ok(reply.collect())
    }
}
