//! Seeded random graphs, under random delays, faults and cancellations, against a sequential model.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use fanin::{
    Call, CancellationToken, DType, ErrorKind, Executor, Graph, Host, Outputs, Program, Reply,
    Request, Spec, Tensor, Value,
};
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::*;

/// Long enough to come from the buffer pool.
const LEN: usize = 128;
const INPUTS: usize = 2;

/// Values are numbered: the inputs first, then two outputs for each node.
struct Node {
    inputs: Vec<usize>,
    after: Vec<usize>,
}

fn producer(value: usize) -> Option<usize> {
    value.checked_sub(INPUTS).map(|output| output / 2)
}

fn mix(node: usize, output: usize, inputs: impl Iterator<Item = u64>) -> u64 {
    inputs.fold((node * 2 + output) as u64, |hash, input| {
        (hash ^ input).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23)
    })
}

/// What one run's nodes do, carried to them as its context.
struct Script {
    delays: Vec<u32>,
    errors: BTreeSet<usize>,
    panics: BTreeSet<usize>,
    called: Mutex<Vec<usize>>,
}

fn compute(node: usize, call: &mut Call) -> anyhow::Result<Reply> {
    let script = call.context::<Arc<Script>>()?;
    script.called.lock().unwrap().push(node);
    anyhow::ensure!(!script.errors.contains(&node), "scripted");
    if script.panics.contains(&node) {
        std::panic::resume_unwind(Box::new("scripted"));
    }
    let read = |index| call.input(index).unwrap().as_slice::<u64>().unwrap()[LEN - 1];
    let output = |index| {
        let mut tensor = call.alloc_output(index, DType::U64, [LEN])?;
        tensor.as_mut_slice::<u64>()?[LEN - 1] +=
            mix(node, index, (0..call.input_count()).map(read));
        anyhow::Ok(tensor)
    };
    Ok([output(0)?, output(1)?].into())
}

async fn compute_later(node: usize, mut call: Call, paused: bool) -> anyhow::Result<Reply> {
    for _ in 0..call.context::<Arc<Script>>()?.delays[node] {
        if paused { settle().await } else { tokio::task::yield_now().await }
    }
    compute(node, &mut call)
}

fn random_graph(rng: &mut StdRng, paused: bool) -> (Vec<Node>, Vec<Value>, Graph) {
    let mut graph = Graph::builder("random");
    let mut values: Vec<_> =
        (0..INPUTS).map(|n| graph.input(format!("in{n}"), Spec::any())).collect();
    let mut nodes = Vec::new();
    for id in 0..rng.random_range(1..24) {
        // Half of all edges come from the node just before, so that there are chains to fuse.
        let mut pick = |most: usize| -> Vec<usize> {
            let count = rng.random_range(0..=most);
            let earliest = |rng: &mut StdRng| if rng.random() { values.len() - 2 } else { 0 };
            (0..count)
                .map(|_| {
                    let from = earliest(rng);
                    rng.random_range(from..values.len())
                })
                .collect()
        };
        let node = Node { inputs: pick(3), after: pick(1) };
        let program = match rng.random_range(0..4) {
            0 => Program::blocking(move |call| compute(id, call)),
            // Like an accelerator, it goes on after its future is dropped.
            1 => Program::task(async move |call| {
                match tokio::spawn(compute_later(id, call, paused)).await {
                    Ok(reply) => reply,
                    Err(error) => std::panic::resume_unwind(error.into_panic()),
                }
            }),
            _ => Program::task(move |call| compute_later(id, call, paused)),
        };
        let mut builder = graph
            .node(id.to_string(), program)
            .inputs(node.inputs.iter().map(|&input| values[input]));
        builder = node.after.iter().fold(builder, |builder, &value| builder.after(values[value]));
        if rng.random_ratio(1, 3) {
            builder = builder.on("narrow");
        }
        values.extend(builder.outputs(["p", "q"]));
        nodes.push(node);
    }
    (nodes, values, graph.build().unwrap())
}

#[derive(Clone, Copy, Debug)]
enum Ending {
    Await,
    Drop(u32),
    Cancel(u32),
    Expire(u32),
}

struct Case {
    bound: BTreeMap<usize, u64>,
    wanted: Vec<usize>,
    script: Arc<Script>,
    ending: Ending,
}

impl Case {
    fn random(rng: &mut StdRng, nodes: usize) -> Self {
        let values = INPUTS + 2 * nodes;
        let bound: Vec<_> =
            (0..values).filter(|&value| value < INPUTS || rng.random_ratio(1, 20)).collect();
        let mut faulty = || (0..nodes).filter(|_| rng.random_ratio(1, 40)).collect();
        let (errors, panics) = (faulty(), faulty());
        let delays = (0..nodes).map(|_| rng.random_range(0..3)).collect();
        let when = rng.random_range(0..6);
        Self {
            bound: bound.into_iter().map(|value| (value, rng.random())).collect(),
            wanted: (0..values)
                .filter(|&value| value == values - 1 || rng.random_ratio(1, 8))
                .collect(),
            script: Arc::new(Script { delays, errors, panics, called: Mutex::default() }),
            ending: match rng.random_range(0..8) {
                0 => Ending::Drop(when),
                1 => Ending::Cancel(when),
                2 => Ending::Expire(when),
                _ => Ending::Await,
            },
        }
    }

    /// Evaluates `value` one node at a time, noting the nodes that it takes.
    fn model(&self, nodes: &[Node], value: usize, known: &mut BTreeMap<usize, [u64; 2]>) -> u64 {
        if let Some(&bound) = self.bound.get(&value) {
            return bound;
        }
        let id = producer(value).unwrap();
        if !known.contains_key(&id) {
            let mut evaluate = |values: &[usize]| -> Vec<_> {
                values.iter().map(|&value| self.model(nodes, value, known)).collect()
            };
            evaluate(&nodes[id].after);
            let inputs = evaluate(&nodes[id].inputs);
            known.insert(id, [0, 1].map(|output| mix(id, output, inputs.iter().copied())));
        }
        known[&id][(value - INPUTS) % 2]
    }

    async fn run(
        &self,
        plan: &fanin::Plan,
        values: &[Value],
        paused: bool,
    ) -> Option<fanin::Result<Outputs>> {
        let wait = async |steps| {
            for _ in 0..steps {
                if paused { settle().await } else { tokio::task::yield_now().await }
            }
        };
        let mut request = Request::new().context(self.script.clone());
        for (&value, &number) in &self.bound {
            request = request.input(values[value], Tensor::from(vec![number; LEN]));
        }
        request = self.wanted.iter().fold(request, |request, &value| request.output(values[value]));
        match self.ending {
            Ending::Await => Some(plan.run(request).await),
            Ending::Expire(when) => Some(plan.run(request.timeout(when * MS)).await),
            Ending::Drop(when) => {
                let _run = plan.run(request);
                wait(when).await;
                None
            }
            Ending::Cancel(when) => {
                let token = CancellationToken::new();
                let run = plan.run(request.cancel_on(token.clone()));
                wait(when).await;
                token.cancel();
                Some(run.await)
            }
        }
    }

    /// Returns whether the run succeeded.
    fn verify(
        &self,
        nodes: &[Node],
        values: &[Value],
        result: Option<fanin::Result<Outputs>>,
    ) -> bool {
        let mut needed = BTreeMap::new();
        let expected: Vec<_> =
            self.wanted.iter().map(|&value| self.model(nodes, value, &mut needed)).collect();
        let mut called = self.script.called.lock().unwrap().clone();
        called.sort();
        assert!(called.is_sorted_by(|a, b| a < b), "a node ran twice: {called:?}");
        assert!(called.iter().all(|node| needed.contains_key(node)), "an unneeded node ran");
        assert_eq!(Arc::strong_count(&self.script), 1, "the context was kept");

        match result {
            None => false,
            Some(Ok(outputs)) => {
                let read = |&value: &usize| {
                    outputs.tensor(values[value]).unwrap().as_slice::<u64>().unwrap()[LEN - 1]
                };
                assert_eq!(self.wanted.iter().map(read).collect::<Vec<_>>(), expected);
                assert_eq!(called.len(), needed.len());
                true
            }
            Some(Err(error)) => {
                let node = || error.node().unwrap().parse().unwrap();
                let is_true = match (error.kind(), self.ending) {
                    (ErrorKind::KernelFailed, _) => self.script.errors.contains(&node()),
                    (ErrorKind::Panicked, _) => self.script.panics.contains(&node()),
                    (ErrorKind::Cancelled, Ending::Cancel(_)) => true,
                    (ErrorKind::DeadlineExceeded, Ending::Expire(_)) => true,
                    _ => false,
                };
                assert!(is_true, "{error:?} under {:?}", self.ending);
                false
            }
        }
    }
}

async fn check(seeds: std::ops::Range<u64>, paused: bool) {
    let (mut successes, mut runs) = (0, 0);
    for seed in seeds {
        println!("seed {seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let (nodes, values, graph) = random_graph(rng, paused);
        let executor = Executor::builder()
            .device("narrow", Host::new().slots(rng.random_range(1..3)))
            .threads(2)
            .use_spawn_blocking(paused)
            .fuse_chains(rng.random())
            .max_idle_states(rng.random_range(0..8))
            .build()
            .unwrap();
        let plan = executor.load(&graph).await.unwrap();

        // In waves, so that later runs inherit the states of those that failed.
        let cases: Vec<_> = (0..24).map(|_| Case::random(rng, nodes.len())).collect();
        let mut results = Vec::new();
        for wave in cases.chunks(6) {
            results
                .extend(join_all(wave.iter().map(|case| case.run(&plan, &values, paused))).await);
        }
        executor.shutdown().await;

        for (case, result) in cases.iter().zip(results) {
            successes += usize::from(case.verify(&nodes, &values, result));
            runs += 1;
        }
        let gauges = executor.gauges();
        assert!(gauges.is_at_rest(), "{gauges:?}");
        assert_eq!(gauges.idle_states, 0);
        // A detached task's reply may be dropped a moment after its call.
        let leftovers = || executor.gauges().buffers.lent_bytes + alive_tasks();
        for _ in (0..1_000_000).take_while(|_| !paused && leftovers() > 0) {
            std::thread::yield_now();
        }
        assert_eq!((executor.gauges().buffers.lent_bytes, alive_tasks()), (0, 0));
    }
    assert!((runs / 4..runs * 9 / 10).contains(&successes), "{successes} of {runs} succeeded");
}

#[tokio::test(start_paused = true)]
async fn random_graphs_equal_the_model_under_paused_time() {
    check(0..200, true).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn random_graphs_equal_the_model_on_real_threads() {
    check(200..400, false).await;
}
