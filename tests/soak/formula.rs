//! Random graphs whose right answer is known. Every element is computed from one of the input's alone, so
//! another caller's data, in any place, gives a wrong number.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use fanin::graph::NodeBuilder;
use fanin::test::Accelerator;
use fanin::{
    Batching, Cache, Call, DType, Error, ErrorKind, Graph, GraphBuilder, Hedge, Inputs, Program,
    Retry, Spec, Tensor, Value,
};
use rand::RngExt;
use rand::rngs::StdRng;

pub const POISON: &str = "poison";

/// What makes kernels fail or stall that has nothing to do with their inputs.
#[derive(Default)]
pub struct Weather {
    calls: AtomicU64,
    is_stuck: Mutex<bool>,
    freed: Condvar,
}

impl Weather {
    /// Holds every blocking kernel, whether or not its run is cancelled.
    pub fn set_stuck(&self, is_stuck: bool) {
        *self.is_stuck.lock().unwrap() = is_stuck;
        self.freed.notify_all();
    }

    fn one_in(&self, count: u64) -> bool {
        scramble(self.calls.fetch_add(1, Relaxed)).is_multiple_of(count)
    }
}

pub struct Formula(Vec<Term>);

struct Term {
    /// Zero is the input, and any other the term before that number.
    parents: Vec<usize>,
    operation: Operation,
}

enum Operation {
    Mix { salt: u64 },
    Nested(Formula),
}

fn scramble(x: u64) -> u64 {
    let x = (x ^ x >> 31).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    x ^ x >> 29
}

/// One number in 256 fails its call, with an error or a panic that names it.
fn mix(salt: u64, inputs: impl Iterator<Item = u64>) -> Result<u64, u64> {
    let mixed = inputs.fold(salt, |sum, input| scramble(sum ^ input));
    if mixed.is_multiple_of(256) { Err(mixed) } else { Ok(mixed) }
}

impl Formula {
    pub fn random(random: &mut StdRng, depth: u32) -> Self {
        let term = |index| {
            let is_nested = depth > 0 && random.random_bool(0.15);
            let count = if is_nested { 1 } else { random.random_range(1..=3) };
            let parents = (0..count).map(|_| random.random_range(index / 2..=index)).collect();
            let operation = match is_nested {
                true => Operation::Nested(Self::random(random, depth - 1)),
                false => Operation::Mix { salt: random.random() },
            };
            Term { parents, operation }
        };
        let len = 2 + 2 * depth as usize;
        Self((0..len).map(term).collect())
    }

    /// The answer for one element. `poisons` gets every failure that it could meet, needed or not.
    pub fn evaluate(&self, x: u64, poisons: &mut Vec<u64>) -> Option<u64> {
        let mut values = vec![Some(x)];
        for Term { parents, operation } in &self.0 {
            let inputs: Option<Vec<_>> = parents.iter().map(|&parent| values[parent]).collect();
            values.push(inputs.and_then(|inputs| match operation {
                Operation::Mix { salt } => {
                    mix(*salt, inputs.into_iter()).map_err(|it| poisons.push(it)).ok()
                }
                Operation::Nested(inner) => inner.evaluate(inputs[0], poisons),
            }));
        }
        values.pop().flatten()
    }

    /// As [`Formula::graph`]. Its last node also emits each element of `y` to the channel `items`.
    pub fn emitting_graph(&self, random: &mut StdRng, weather: &Arc<Weather>) -> Graph {
        let (mut graph, y) = self.wire(random, weather);
        let (items, weather) = (graph.channel::<u64>("items"), weather.clone());
        let retried = (y, items)
            .with(|node| node.retry(Retry::new(3).backoff(Duration::ZERO, Duration::ZERO)));
        let y = graph.task("emit", retried, async move |(y, items), _| {
            for &item in y.as_slice()? {
                if weather.one_in(200) {
                    return Err(Error::new(ErrorKind::Unavailable, "try again").into());
                }
                items.emit(item).await?;
            }
            Ok(y)
        });
        graph.output("y", y);
        graph.build().unwrap()
    }

    /// From `x` to `y`, on the devices `tasks`, `threads` and `card`, with random options.
    fn graph(&self, random: &mut StdRng, weather: &Arc<Weather>) -> Graph {
        let (mut graph, y) = self.wire(random, weather);
        graph.output("y", y);
        graph.build().unwrap()
    }

    fn wire(&self, random: &mut StdRng, weather: &Arc<Weather>) -> (GraphBuilder, Value) {
        let mut graph = Graph::builder("formula");
        let mut values = vec![graph.input("x", Spec::of(DType::U64).dim("rows"))];
        for (index, Term { parents, operation }) in self.0.iter().enumerate() {
            let (name, inputs) =
                (format!("n{index}"), parents.iter().map(|&it| values[it]).collect::<Vec<_>>());
            let form = random.random_range(0..10);
            let mut add = |graph: &mut GraphBuilder, suffix: &str, is_optional: bool| {
                operation.add(
                    graph,
                    format!("{name}{suffix}"),
                    &inputs,
                    is_optional,
                    random,
                    weather,
                )
            };
            // Each form gives the same value, however its parts fare.
            let value = match form {
                0 => {
                    let branches = [add(&mut graph, "a", false), add(&mut graph, "b", false)];
                    graph.first_ok(name, branches)
                }
                1 => {
                    let both = [add(&mut graph, "a", true), add(&mut graph, "b", false)];
                    graph.first_present(name, both)
                }
                _ => add(&mut graph, "", false),
            };
            values.push(value);
        }
        (graph, values[self.0.len()])
    }
}

impl Operation {
    fn add(
        &self,
        graph: &mut GraphBuilder,
        name: String,
        inputs: &[Value],
        is_optional: bool,
        random: &mut StdRng,
        weather: &Arc<Weather>,
    ) -> Value {
        let (program, device) = match self {
            Self::Mix { salt } => kernel(*salt, random, weather.clone()),
            Self::Nested(inner) if random.random() => {
                let map = graph.map(name, &inner.graph(random, weather)).each_row("x", inputs[0]);
                let map = map.concurrency(random.random_range(1..4));
                return map.with(|node| layered(node, is_optional, random)).stack("y");
            }
            Self::Nested(inner) => (Program::graph(&inner.graph(random, weather)), "async"),
        };
        layered(graph.node(name, program).on(device), is_optional, random)
            .inputs(inputs.to_vec())
            .output()
    }
}

fn layered<'a>(
    mut node: NodeBuilder<'a>,
    is_optional: bool,
    random: &mut StdRng,
) -> NodeBuilder<'a> {
    if is_optional {
        node = if random.random() {
            node.optional()
        } else {
            node.give_up_before(Duration::from_millis(1))
        };
    }
    if random.random_bool(0.15) {
        let ttl = Duration::from_millis(random.random_range(0..20));
        node = node.cache(Cache::new(16 << 10).ttl(ttl).across_tenants(random.random()));
    }
    if random.random_bool(0.1) {
        node =
            node.hedge(Hedge::after(Duration::from_millis(random.random_range(0..2))).budget(0.5));
    }
    if random.random_bool(0.3) {
        node = node.batch(Batching::new(random.random_range(1..8)));
    }
    if random.random_bool(0.3) {
        node = node.retry(Retry::new(3).backoff(Duration::ZERO, Duration::ZERO));
    }
    if random.random_bool(0.1) {
        node = node.attempt_timeout(Duration::from_millis(random.random_range(1..10)));
    }
    node
}

fn kernel(salt: u64, random: &mut StdRng, weather: Arc<Weather>) -> (Program, &'static str) {
    let inputs = |call: &Call| {
        (0..call.input_count()).map(|at| call.input(at).cloned()).collect::<Result<Vec<_>, _>>()
    };
    match random.random_range(0..8) {
        0 => (
            Accelerator::program(0, move |inputs| Ok(vec![compute(salt, inputs, &weather)?])),
            "card",
        ),
        1 | 2 => {
            let blocking = move |call: &mut Call| {
                drop(
                    weather
                        .freed
                        .wait_while(weather.is_stuck.lock().unwrap(), |is_stuck| *is_stuck),
                );
                compute(salt, &inputs(call)?, &weather)
            };
            (Program::blocking(blocking), "threads")
        }
        kind => {
            let task = async move |call: Call| {
                match (weather.one_in(2000), weather.one_in(2)) {
                    (true, _) => tokio::time::sleep(Duration::from_millis(2)).await,
                    (_, true) => tokio::task::yield_now().await,
                    _ => {}
                }
                compute(salt, &inputs(&call)?, &weather)
            };
            (Program::task(task), if kind < 6 { "tasks" } else { "async" })
        }
    }
}

fn compute(salt: u64, inputs: &[Tensor], weather: &Weather) -> anyhow::Result<Tensor> {
    if weather.one_in(200) {
        return Err(Error::new(ErrorKind::Unavailable, "try again").into());
    }
    let columns = inputs.iter().map(Tensor::as_slice::<u64>).collect::<Result<Vec<_>, _>>()?;
    let rows = (0..inputs[0].len()).map(|row| mix(salt, columns.iter().map(|column| column[row])));
    match rows.collect::<Result<Vec<_>, _>>() {
        Ok(rows) => Ok(rows.into()),
        Err(poison) if poison & 256 == 0 => anyhow::bail!("{POISON} {poison}"),
        Err(poison) => panic!("{POISON} {poison}"),
    }
}
