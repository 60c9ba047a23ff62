//! A node that runs another graph once for each of a number of items.

mod empty;
mod items;
mod kernel;

use std::fmt;
use std::sync::Arc;

use self::items::{Gather, Spread};
use self::kernel::Map;
use crate::device::host::{self, HostPayload};
use crate::graph::{AnyKey, Channel, Key, Names, NodeBuilder, Origin, Selector};
use crate::{Graph, GraphBuilder, Plan, Program, Result, Tensor, Value};

/// Enough to fill two batches of a usual size.
const CONCURRENCY: usize = 32;

/// What a [map](GraphBuilder::map) runs for each item. Made from a `&Graph`, which is loaded with the outer graph, or
/// from a `&Plan` that is loaded already.
#[derive(Clone, Debug)]
pub struct MapBody(Body);

#[derive(Clone, Debug)]
enum Body {
    Graph(Graph),
    Plan(Plan),
}

impl From<&Graph> for MapBody {
    fn from(graph: &Graph) -> Self {
        Self(Body::Graph(graph.clone()))
    }
}

impl From<&Plan> for MapBody {
    fn from(plan: &Plan) -> Self {
        Self(Body::Plan(plan.clone()))
    }
}

impl GraphBuilder {
    /// Starts a node that runs `body` once for each item, and gathers the results in the order of the items.
    ///
    /// Each item is a [nested run](crate::Call::run), so it has this run's deadline, cancellation, priority, tenant and
    /// context, and its calls share batches with any others. All items of one run use the same version of `body`. The
    /// first that fails cancels the others and fails the node, unless the map
    /// [keeps errors](MapBuilder::collect_results).
    ///
    /// ```
    /// use fanin::{Executor, Graph, Request};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let mut measure = Graph::builder("measure");
    /// let word = measure.input_value::<String>("word");
    /// let length = measure.task("length", word, async |word: String, _| Ok(word.len()));
    /// measure.output("length", length);
    /// let measure = measure.build()?;
    ///
    /// let mut graph = Graph::builder("lengths");
    /// let words = graph.input_value::<Vec<String>>("words");
    /// let lengths = graph.map("lengths", &measure).each(word, words).collect(length);
    /// graph.output("lengths", lengths);
    ///
    /// let plan = Executor::builder().build()?.load(&graph.build()?).await?;
    /// let request = Request::new().value(words, vec!["fan".to_owned(), "in".to_owned()]);
    /// assert_eq!(plan.run(request).await?.take(lengths)?, [3, 2]);
    /// # Ok(()) }
    /// ```
    pub fn map(&mut self, name: impl Into<Arc<str>>, body: impl Into<MapBody>) -> MapBuilder<'_> {
        let MapBody(body) = body.into();
        let (graph, names) = match &body {
            Body::Graph(graph) => (graph.clone(), graph.names().clone()),
            Body::Plan(plan) => {
                let compiled = &plan.current().compiled;
                (compiled.graph.clone(), compiled.names.clone())
            }
        };
        // As for a graph that is a node. A loaded plan has its own order, over all its callers.
        let is_in_order = matches!(body, Body::Graph(_)) && graph.has_node_in_order();
        let program = Program::new(format!("a map of graph {:?}", graph.name()), ())
            .with_default_device(host::ASYNC);
        let node = self.node(name, if is_in_order { program.in_order() } else { program });
        MapBuilder { node, graph, names, body, inputs: Vec::new(), concurrency: CONCURRENCY }
    }
}

/// A map under construction, from [`GraphBuilder::map`].
///
/// Its methods name the body's inputs and values by their handles or their names. With several lists of items, the Nth
/// run gets the Nth of each, and they must be equally long.
#[must_use = "a map joins its graph only when `collect`, `collect_results` or `stack` is called"]
pub struct MapBuilder<'a> {
    node: NodeBuilder<'a>,
    /// The body's.
    graph: Graph,
    names: Arc<Names>,
    body: Body,
    inputs: Vec<(Arc<str>, Spread)>,
    concurrency: usize,
}

impl MapBuilder<'_> {
    /// Gives each of `items` to one run, as the body's `input`.
    pub fn each<T: Clone + Send + Sync + 'static>(
        mut self,
        input: impl Key<T>,
        items: Value<Vec<T>>,
    ) -> Self {
        self.node.weighers().add_list::<T, T>(|item| Some(item));
        self.wire(input, items, Spread::list::<T>())
    }

    /// Gives each row of `tensor` to one run, as the body's `input`. A row keeps its first axis, with an extent of 1, and
    /// is not copied.
    pub fn each_row(self, input: impl Key<Tensor>, tensor: Value) -> Self {
        self.wire(input, tensor, Spread::Rows)
    }

    /// Gives `value` to every run, as the body's `input`.
    pub fn share<T>(self, input: impl Key<T>, value: Value<T>) -> Self {
        self.wire(input, value, Spread::Shared)
    }

    /// Sends what the runs emit to the body's channel `from` on to this graph's channel `to`.
    pub fn forward<T>(self, from: impl Key<Channel<T>>, to: Channel<T>) -> Self {
        self.wire(from, to.0, Spread::Shared)
    }

    /// At most this many of one run's items at once. The default is 32.
    pub fn concurrency(mut self, items: usize) -> Self {
        if items == 0 {
            self.node.note("its concurrency must be at least 1");
        }
        Self { concurrency: items, ..self }
    }

    /// Sets options of the map as a whole, such as `.with(|node| node.optional())`.
    pub fn with(self, options: impl FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_>) -> Self {
        Self { node: self.node.with_options(options), ..self }
    }

    /// Adds the map, which gives each run's `output`. Only the nodes of the body that this needs are run.
    pub fn collect<T: Clone + Send + Sync + 'static>(
        mut self,
        output: impl Key<T>,
    ) -> Value<Vec<T>> {
        self.node.weighers().add_list::<T, T>(|item| Some(item));
        self.finish([output], Gather::values::<T>()).output_value()
    }

    /// As [`MapBuilder::collect`], but an item that fails gives its error, and the others go on. Those errors are also
    /// among the run's [failures](crate::Outputs::failures).
    pub fn collect_results<T: Clone + Send + Sync + 'static>(
        mut self,
        output: impl Key<T>,
    ) -> Value<Vec<Result<T>>> {
        self.node.weighers().add_list::<Result<T>, T>(|item| item.as_ref().ok());
        self.finish([output], Gather::results::<T>()).output_value()
    }

    /// Adds the map, which joins the rows of each run's `output` in one tensor. A scalar counts as
    /// one row.
    ///
    /// Without items, the tensor has no rows. Its element type and other extents are those that the
    /// body's signatures give for these inputs. Where they give none, the type is `f32` and an
    /// extent is zero.
    pub fn stack(self, output: impl Key<Tensor>) -> Value {
        self.finish([output], Gather::Stack).output()
    }

    /// As [`MapBuilder::stack`], for several outputs. Each value is called `node.output`.
    pub fn stack_list(self, outputs: impl IntoIterator<Item = impl Into<String>>) -> Vec<Value> {
        let outputs: Vec<String> = outputs.into_iter().map(Into::into).collect();
        self.finish(&outputs, Gather::Stack).output_list(outputs)
    }
}

impl<'a> MapBuilder<'a> {
    fn wire<T>(mut self, input: impl AnyKey, value: Value<T>, spread: Spread) -> Self {
        let Some((id, name)) = self.resolve(&input) else { return self };
        if !matches!(self.graph.value(id).origin, Origin::Input) {
            self.node
                .note(format_args!("{name:?} is not an input of graph {:?}", self.graph.name()));
        } else if self.inputs.iter().any(|(known, _)| *known == name) {
            self.node.note(format_args!("input {name:?} is wired twice"));
        }
        self.inputs.push((name.clone(), spread));
        Self { node: self.node.named_input(name, value), ..self }
    }

    fn finish(
        mut self,
        outputs: impl IntoIterator<Item = impl AnyKey>,
        gather: Gather,
    ) -> NodeBuilder<'a> {
        if self.inputs.iter().all(|(_, spread)| matches!(spread, Spread::Shared)) {
            self.node.note("it has no items: give it some with `each` or `each_row`");
        }
        let outputs: Vec<_> =
            outputs.into_iter().filter_map(|key| Some(self.resolve(&key)?.1)).collect();
        if outputs.is_empty() {
            self.node.note("it has no output to gather");
        }
        let Self { node, graph, body, inputs, concurrency, .. } = self;
        node.into_map(
            graph,
            HostPayload(Box::new(Map { body, inputs, outputs, gather, concurrency })),
        )
    }

    /// The body's value, and the name that finds it in later versions of the body too.
    fn resolve(&mut self, key: &impl AnyKey) -> Option<(usize, Arc<str>)> {
        let selector = key.selector();
        let found =
            self.names.resolve(&selector, || "a handle that stands for a value of the body".into());
        let id = found.map_err(|mistake| self.node.note(mistake)).ok()?;
        Some((
            id,
            if let Selector::Name(name) = selector {
                name.into()
            } else {
                self.names.lasting_name(id).into()
            },
        ))
    }
}

impl fmt::Debug for MapBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MapBuilder").field("body", &self.body).finish_non_exhaustive()
    }
}
