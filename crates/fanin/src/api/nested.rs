//! Graphs inside graphs: loading one from a device, running one from a kernel, and a graph as a node.

use std::sync::Arc;

use crate::device::host::{self, HostPayload};
use crate::graph::Selector;
use crate::run::{self, Parent, PlanShared};
use crate::{
    Call, Data, Device, Graph, Kernel, KernelInfo, Limits, LoadContext, Plan, Port, Program, Reply,
    Request, Result, Run, Signature, async_trait,
};

impl LoadContext<'_> {
    /// Loads another graph on the same executor, for the kernel to keep and run with
    /// [`Call::run`]. The outer plan is ready only while this one is, and its
    /// unloading waits for this one's tasks.
    ///
    /// # Errors
    /// As [`Executor::load`](crate::Executor::load).
    ///
    /// # Cancel safety
    /// As [`Executor::load`](crate::Executor::load).
    pub async fn load_graph(&self, graph: &Graph) -> Result<Plan> {
        let outer: &PlanShared = self.node.plan.downcast_ref().expect("every node is in a plan");
        let plan = Plan::load(PlanShared::new(&outer.executor, Limits::new(), Some(outer))?, graph)
            .await?;
        self.binding.add_inner_plan(Arc::downgrade(&plan.current()) as _);
        Ok(plan)
    }
}

impl Call {
    /// Starts a nested run. It shares this run's admission, so it neither queues nor is rejected at
    /// shutdown. It inherits the deadline, cancellation, priority, tenant, id and context.
    ///
    /// A plain [`Plan::run`] inside a kernel also bypasses the limits on runs, but it inherits
    /// nothing, is rejected at shutdown and is not checked for deadlock. In a task that the kernel
    /// has spawned, `Plan::run` starts an ordinary run.
    ///
    /// # Deadlock
    /// While a node waits for a nested run, the outer run holds the node's slot, if the device has
    /// a limited number. It also holds its position at that node and at later ones, if they go [in
    /// order](Program::in_order). A nested run could deadlock if it needs
    ///
    /// - something that an enclosing run holds, or
    /// - something whose holders are all waiting for what an enclosing run holds, as when two plans
    ///   run each other.
    ///
    /// # Errors
    /// As [`Plan::run`]. It fails at once with [`InvalidGraph`](crate::ErrorKind::InvalidGraph) if
    /// it is nested more than 32 deep, or could deadlock.
    pub fn run(&self, plan: &Plan, mut request: Request) -> Run {
        run::start(&plan.current(), &mut request, Some(Parent::Call(self)))
    }
}

impl Program {
    /// A whole graph, as one node whose inputs and outputs are the graph's. Its channels follow its inputs, and
    /// [`NodeBuilder::emits`](crate::graph::NodeBuilder::emits) sends their items on.
    ///
    /// It is loaded with the outer graph, once for each such node, and each call is a
    /// [nested run](Call::run). If any of its nodes goes [in order](Program::in_order), the whole does.
    pub fn graph(graph: &Graph) -> Self {
        let program =
            Self::around(format!("graph {:?}", graph.name()), graph, Subgraph(graph.clone()));
        if graph.has_node_in_order() { program.in_order() } else { program }
    }

    /// A node whose kernel runs `graph` in its own way, such as in a loop or for several calls at once.
    ///
    /// Like an async closure, it needs no device of the executor's. The method [`load`](Device::load) of `loader` makes
    /// its kernel, and can [load the graph](LoadContext::load_graph). Outlines show `graph` as the node's body.
    pub fn around(label: impl Into<Arc<str>>, graph: &Graph, loader: impl Device) -> Self {
        let mut program =
            Self::new(label, HostPayload(Box::new(loader))).with_default_device(host::ASYNC);
        program.graph = Some(Arc::new(graph.clone()));
        program
    }
}

struct Subgraph(Graph);

#[async_trait]
impl Device for Subgraph {
    async fn load(
        &self,
        _: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let plan = context.load_graph(&self.0).await?;
        let compiled = &plan.current().compiled;
        // An output's dimension names are those of the kernel that made it, and may clash with the inputs'.
        let outputs = compiled.outputs().iter().map(Port::without_names).collect();
        let signature = Signature::from_ports(
            self.0.inputs().chain(self.0.channels()).cloned().collect(),
            outputs,
        );
        let info = KernelInfo::from(signature.clone())
            .with_coupled_rows(compiled.couples_rows)
            .with_one_emitter(true);
        Ok(Arc::new(Nested { plan, info, signature }))
    }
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
        outputs.failures().iter().for_each(|failure| call.note_failure(failure));
        let output = |port: &Port| match outputs.data(port.name()) {
            // The outer graph knows the node that has failed by its path. It may also be one of its own.
            Some(data)
                if let Some(failure) = data.failure()
                    && outputs.failures().iter().any(|it| it.is(failure)) =>
            {
                Data::absent_because(Some(failure.clone().at_node(&call.node().into())))
            }
            // Cloned, since one value can be several outputs.
            data => data.cloned().unwrap_or_else(Data::absent),
        };
        Ok(self.signature.outputs().iter().map(output).collect())
    }
}
