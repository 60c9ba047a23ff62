//! Loading a map, and running its items.

use std::sync::Arc;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::Body;
use super::empty::{self, Shapes};
use super::items::{Gather, Items, Spread};
use crate::base::{ValueId, error, listing};
use crate::compile::CompiledPlan;
use crate::graph::Selector;
use crate::observe::Counter;
use crate::run::{self, Parent, VersionGuard};
use crate::{
    Call, Data, Device, Dim, Error, IfBusy, Kernel, KernelInfo, LoadContext, Outputs, Plan, Port,
    Program, Reply, Request, Result, Run, Signature, Tensor, async_trait,
};

/// The payload of a map's program. The names are those of the body's values.
#[derive(Clone)]
pub(super) struct Map {
    pub(super) body: Body,
    pub(super) inputs: Vec<(Arc<str>, Spread)>,
    pub(super) outputs: Vec<Arc<str>>,
    pub(super) gather: Gather,
    pub(super) concurrency: usize,
}

#[async_trait]
impl Device for Map {
    async fn load(
        &self,
        _: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let plan = match &self.body {
            Body::Graph(graph) => context.load_graph(graph).await?,
            Body::Plan(plan) => {
                self.check_is_declared(&plan.current().compiled)?;
                context.binding.add_inner_plan(Arc::downgrade(&plan.0) as _);
                plan.clone()
            }
        };
        let signature = self.signature(&plan.current().compiled)?;
        Ok(Arc::new(MapKernel {
            map: self.clone(),
            plan,
            info: KernelInfo::from(signature.clone()).with_one_emitter(true),
            signature,
        }))
    }
}

impl Map {
    /// The body's inputs and outputs in one of its versions.
    fn resolve(&self, body: &CompiledPlan) -> Result<[Vec<ValueId>; 2]> {
        let id =
            |name: &Arc<str>| body.names.resolve(&Selector::Name((**name).into()), String::new);
        let inputs = self.inputs.iter().map(|(name, _)| id(name)).collect::<Result<_>>()?;
        Ok([inputs, self.outputs.iter().map(id).collect::<Result<_>>()?])
    }

    /// `Plan::replace` keeps only the values that a graph declares.
    fn check_is_declared(&self, body: &CompiledPlan) -> Result<()> {
        let (graph, outputs) = (&body.graph, body.outputs());
        // This says so if there is no such value at all.
        self.resolve(body)?;
        let is_declared = |name: &str| {
            graph.inputs().chain(graph.channels()).chain(&outputs).any(|port| port.name() == name)
        };
        let mut used = self.inputs.iter().map(|(name, _)| name).chain(&self.outputs);
        used.find(|name| !is_declared(name)).map_or(Ok(()), |name| {
            Err(error!(
                InvalidGraph,
                "{name:?} is no input or output of graph {:?}, so a replacement of that plan could lack it",
                graph.name()
            ))
        })
    }

    fn signature(&self, body: &CompiledPlan) -> Result<Signature> {
        let [inputs, outputs] = self.resolve(body)?;
        let unwired =
            body.needed_inputs(&outputs).into_iter().filter(|input| !inputs.contains(input));
        let unwired: Vec<_> = unwired.map(|input| body.ports[input].name()).collect();
        if !unwired.is_empty() {
            let (graph, unwired) = (body.graph.name(), listing(unwired));
            return Err(error!(
                InvalidGraph,
                "graph {graph:?} also needs {unwired}: wire it with `each` or `share`"
            ));
        }
        let port = |name: &Arc<str>, value: ValueId| body.ports[value].named(name.clone());
        let inputs =
            self.inputs.iter().zip(inputs).map(|((name, spread), id)| spread.port(&port(name, id)));
        let outputs =
            self.outputs.iter().zip(outputs).map(|(name, id)| self.gather.port(&port(name, id)));
        Ok(Signature::from_ports(inputs.collect::<Result<_>>()?, outputs.collect::<Result<_>>()?))
    }
}

struct MapKernel {
    map: Map,
    plan: Plan,
    signature: Signature,
    info: KernelInfo,
}

impl MapKernel {
    /// Its outputs' ports, with the extents that follow from `inputs`. Later nodes may check those even without rows.
    fn empty_outputs(&self, body: &VersionGuard, inputs: &[Option<Tensor>]) -> Result<Vec<Port>> {
        let [input_ids, output_ids] = self.map.resolve(&body.plan.compiled)?;
        let shape = |tensor: &Tensor| tensor.shape().iter().copied().map(Dim::Fixed).collect();
        let given = input_ids.into_iter().zip(inputs);
        let given: Shapes = given.filter_map(|(id, it)| Some((id, shape(it.as_ref()?)))).collect();
        let (shapes, ports) = (empty::infer(body, given), self.signature.outputs().iter());
        Ok(ports.zip(output_ids).map(|(port, id)| empty::narrow(port, shapes.get(&id))).collect())
    }
}

#[async_trait]
impl Kernel for MapKernel {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    async fn call(&self, mut call: Call) -> anyhow::Result<Reply> {
        let Map { gather, concurrency, .. } = &self.map;
        let version = run::version_for(&call, &self.plan.current())?;
        let tensors: Vec<_> =
            (0..call.input_count()).map(|at| call.input(at).ok().cloned()).collect();
        let mut items = PendingItems::new(&self.map, version, &mut call)?;
        let narrowed =
            (items.count == 0).then(|| self.empty_outputs(&items.version, &tensors)).transpose()?;
        drop(tensors);
        call.count(Counter::Mapped, items.count as u64);

        // The placeholders are all replaced, unless the map fails.
        let mut results = vec![vec![Ok(Data::absent()); items.count]; items.outputs.len()];
        let (mut running, mut unstarted) = (FuturesUnordered::new(), 0..items.count);
        loop {
            for item in unstarted.by_ref().take(concurrency - running.len()) {
                running.push(items.start(&call, item).map(move |result| (item, result)));
            }
            let Some((item, result)) = running.next().await else { break };
            let about = |error: &Error| error.clone().about(format_args!("item {item}"));
            for failure in result.iter().flat_map(Outputs::failures) {
                call.note_failure(&about(failure));
            }
            for (results, output) in results.iter_mut().zip(&items.outputs) {
                let value = result
                    .as_ref()
                    .map_err(Error::clone)
                    .and_then(|outputs| outputs.present(output).cloned());
                match &value {
                    Ok(_) => {}
                    Err(error) if !gather.keeps_errors() || call.is_cancelled() => {
                        return Err(about(error).into());
                    }
                    // The failure that has left an output absent is noted above.
                    Err(_) if result.is_ok() => {}
                    Err(error) => {
                        call.count(Counter::ToleratedFailure, 1);
                        call.note_failure(&about(error));
                    }
                }
                results[item] = value;
            }
        }
        drop((running, items));
        gather.join(call, narrowed.as_deref().unwrap_or(self.signature.outputs()), results).await
    }
}

/// What the items that have not started are made from. Until it starts, an item is only its place in these lists.
struct PendingItems {
    version: VersionGuard,
    count: usize,
    lists: Vec<(Selector<'static>, Items)>,
    shared: Vec<(Selector<'static>, Data)>,
    outputs: Vec<Selector<'static>>,
    /// Whether those are not the body's own outputs.
    chooses_outputs: bool,
}

impl PendingItems {
    fn new(map: &Map, version: VersionGuard, call: &mut Call) -> Result<Self> {
        let body = &version.plan.compiled;
        let [inputs, outputs] = map.resolve(body)?;
        let (mut lists, mut shared, mut first) = (Vec::new(), Vec::new(), None);
        for (((name, spread), id), data) in
            map.inputs.iter().zip(inputs).zip(call.inputs_mut().iter_mut())
        {
            let Some(data) = data.take() else { continue };
            let items = match spread.split(name, data)? {
                Ok(items) => items,
                Err(data) => {
                    shared.push((body.names.handle(id), data));
                    continue;
                }
            };
            let (first, count) = *first.get_or_insert((name, items.len()));
            if items.len() != count {
                let own = items.len();
                return Err(error!(
                    InvalidInput,
                    "input {name:?} has {own} items, but {first:?} has {count}"
                ));
            }
            lists.push((body.names.handle(id), items));
        }
        let chooses_outputs = body.schedules.default.outputs.values != outputs;
        let outputs = outputs.into_iter().map(|id| body.names.handle(id)).collect();
        Ok(Self {
            count: first.map_or(0, |(_, count)| count),
            version,
            lists,
            shared,
            outputs,
            chooses_outputs,
        })
    }

    /// To be called for each item in turn.
    fn start(&mut self, call: &Call, item: usize) -> Run {
        // On another executor the items are admitted by themselves, and the map bounds their number.
        let mut request = Request::new().if_busy(IfBusy::Wait);
        for (input, items) in &mut self.lists {
            request.bindings.extend(items.next().map(|data| (input.clone(), data)));
        }
        request.bindings.extend(self.shared.iter().cloned());
        if self.chooses_outputs {
            request.outputs.clone_from(&self.outputs);
        }
        run::start(
            &self.version.plan,
            &mut request,
            Some(Parent::Map { call, item, version: &self.version }),
        )
    }
}
