//! Checks that a device keeps the contract of [`Device`] and [`Kernel`](crate::Kernel).

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures::future::try_join_all;
use tokio::runtime::{Builder, Runtime};
use tokio::task::yield_now;

use crate::{
    Device, ErrorKind, Executor, Graph, Outputs, Plan, Program, Request, Run, Spec, Tensor, Value,
    with_element,
};

const DEVICE: &str = "subject";
/// How many times each way of ending a run is tried, each time a little later.
const ROUNDS: usize = 16;

/// A suite that any author of a [`Device`] can run from a plain `#[test]`.
///
/// Give it a program and at least two examples with different results. It checks answers under
/// concurrency, callers' buffers, runs that are dropped or expire in mid-call, runtimes that are
/// dropped in mid-call, unloading and shutdown. A program that takes a millisecond or so is caught in
/// mid-call most often.
///
/// ```
/// use fanin::test::Conformance;
/// use fanin::{Host, Program};
///
/// Conformance::new(Host::new, Program::blocking(|call| Ok(call.input(0)?.to_mut()?)))
///     .example([[1.0_f32].into()], [[1.0_f32].into()])
///     .example([[2.0_f32].into()], [[2.0_f32].into()])
///     .check()?;
/// # anyhow::Ok(())
/// ```
#[must_use]
pub struct Conformance {
    make_device: Box<dyn Fn() -> Arc<dyn Device>>,
    program: Program,
    outputs: Option<Vec<String>>,
    examples: Vec<Example>,
    tolerance: f64,
    patience: Duration,
}

struct Example {
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl Conformance {
    /// Tests `program` on devices that `make_device` makes, a new one for each check.
    pub fn new<D: Device>(make_device: impl Fn() -> D + 'static, program: Program) -> Self {
        Self {
            make_device: Box::new(move || Arc::new(make_device())),
            program,
            outputs: None,
            examples: Vec::new(),
            tolerance: 0.0,
            patience: Duration::from_secs(60),
        }
    }

    /// Adds inputs, in the kernel's order, and the outputs that they must give.
    pub fn example(
        mut self,
        inputs: impl IntoIterator<Item = Tensor>,
        outputs: impl IntoIterator<Item = Tensor>,
    ) -> Self {
        let (inputs, outputs) = (Vec::from_iter(inputs), Vec::from_iter(outputs));
        self.examples.push(Example { inputs, outputs });
        self
    }

    /// Names the examples' outputs, for a kernel with a signature and more than one output.
    pub fn output_names(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.outputs = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// How far a floating-point output may be from its example. The default is zero.
    pub fn tolerance(mut self, absolute: f64) -> Self {
        self.tolerance = absolute;
        self
    }

    /// How long any one step may take before it counts as a hang. The default is a minute.
    pub fn patience(mut self, limit: Duration) -> Self {
        self.patience = limit;
        self
    }

    /// Runs every check. It blocks, on runtimes of its own, so do not call it in async code.
    ///
    /// # Errors
    /// The first check that fails, and how.
    ///
    /// # Panics
    /// Inside a Tokio runtime.
    pub fn check(self) -> anyhow::Result<()> {
        ensure!(self.examples.len() >= 2, "the suite needs two examples, to tell runs apart");
        type Check = fn(&Trial<'_>) -> anyhow::Result<()>;
        let checks: [(&str, Check); 6] = [
            ("concurrent runs", |trial| trial.concurrent_runs()),
            ("callers' buffers", |trial| trial.callers_buffers()),
            ("dropped runs", |trial| trial.dropped_runs()),
            ("expired runs", |trial| trial.expired_runs()),
            ("dropped runtimes", |trial| trial.dropped_runtimes()),
            ("unloading in mid-call", |trial| trial.unloading()),
        ];
        checks.into_iter().try_for_each(|(name, check)| {
            let run = || {
                let trial = Trial::start(&self)?;
                check(&trial)?;
                trial.finish()
            };
            run().with_context(|| format!("the device fails the check of {name}"))
        })
    }

    fn graph(&self) -> anyhow::Result<(Graph, Vec<Value>, Vec<Value>)> {
        let (mut graph, example) = (Graph::builder("conformance"), &self.examples[0]);
        let input = |index| graph.input(format!("input{index}"), Spec::any());
        let inputs: Vec<_> = (0..example.inputs.len()).map(input).collect();
        let node = graph.node("node", self.program.clone()).on(DEVICE).inputs(inputs.clone());
        let outputs = match (&self.outputs, example.outputs.len()) {
            (Some(names), _) => node.output_list(names.iter().map(String::as_str)),
            (None, 1) => vec![node.output()],
            (None, count) => node.output_list((0..count).map(|index| index.to_string())),
        };
        for (index, &output) in outputs.iter().enumerate() {
            graph.output(format!("output{index}"), output);
        }
        Ok((graph.build()?, inputs, outputs))
    }
}

impl fmt::Debug for Conformance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conformance").field("program", &self.program).finish_non_exhaustive()
    }
}

/// One device, loaded for one check.
struct Trial<'a> {
    suite: &'a Conformance,
    executor: Executor,
    plan: Plan,
    inputs: Vec<Value>,
    outputs: Vec<Value>,
    /// Has one more reference for each input that the executor or the device still holds.
    lent: Arc<()>,
    /// An answer from before the check, which nothing may write over.
    earlier: Option<Outputs>,
    runtime: Runtime,
}

/// An input's elements, counted until they are dropped.
struct Lent<T> {
    elements: Vec<T>,
    _counted: Arc<()>,
}

impl<T> AsRef<[T]> for Lent<T> {
    fn as_ref(&self) -> &[T] {
        &self.elements
    }
}

fn runtime() -> std::io::Result<Runtime> {
    Builder::new_multi_thread().worker_threads(2).enable_all().build()
}

impl<'a> Trial<'a> {
    fn start(suite: &'a Conformance) -> anyhow::Result<Self> {
        let ((graph, inputs, outputs), runtime) = (suite.graph()?, runtime()?);
        let executor = Executor::builder().device(DEVICE, (suite.make_device)()).build()?;
        let plan = runtime.block_on(executor.load(&graph))?;
        let lent = Arc::default();
        let mut trial =
            Self { suite, executor, plan, inputs, outputs, lent, earlier: None, runtime };
        trial.earlier = Some(trial.wait("a run", async { Ok(trial.run(0, |own| own)?.await?) })?);
        Ok(trial)
    }

    fn concurrent_runs(&self) -> anyhow::Result<()> {
        self.wait("concurrent runs", self.check_answers())
    }

    fn callers_buffers(&self) -> anyhow::Result<()> {
        self.wait("a run", async {
            let mut outputs = self.plan.run(self.with_buffers(self.request(1)?, 1)?).await?;
            self.compare(&outputs, 1)?;
            for &output in &self.outputs {
                let is_free = outputs.take::<Tensor>(output)?.try_into_mut().is_ok();
                ensure!(is_free, "the device still refers to a buffer that it has handed back");
            }
            let outputs = self.run(1, Request::leave_on_device)?.await?;
            for (&output, expected) in self.outputs.iter().zip(&self.example(1).outputs) {
                self.compare_tensor(&outputs.tensor(output)?.to_host().await?, expected)?;
            }
            Ok(())
        })
    }

    fn dropped_runs(&self) -> anyhow::Result<()> {
        (0..ROUNDS).try_for_each(|round| {
            self.wait("runs after dropped ones", async {
                drop(self.start_calls(round).await?);
                self.check_answers().await
            })
        })
    }

    fn expired_runs(&self) -> anyhow::Result<()> {
        self.wait("runs with deadlines", async {
            for round in 0..ROUNDS {
                let limit = Duration::from_micros(10 << (round / 2));
                match self.run(round, |request| request.timeout(limit))?.await {
                    Err(error) if error.kind() == ErrorKind::DeadlineExceeded => {}
                    answer => self.compare(&answer?, round)?,
                }
            }
            Ok(())
        })
    }

    fn dropped_runtimes(&self) -> anyhow::Result<()> {
        (0..ROUNDS).try_for_each(|round| {
            let doomed = runtime()?;
            let starting =
                async { tokio::time::timeout(self.suite.patience, self.start_calls(round)).await };
            let runs = doomed.block_on(starting).context("no call reached the device")??;
            doomed.shutdown_background();
            self.wait("runs of a dropped runtime", async {
                for (example, run) in runs.into_iter().enumerate() {
                    match run.await {
                        Err(error) if error.kind() == ErrorKind::RuntimeUnavailable => {}
                        answer => self.compare(&answer?, example)?,
                    }
                }
                self.check_answers().await
            })
        })
    }

    fn unloading(&self) -> anyhow::Result<()> {
        self.wait("unloading", async {
            let used = || self.executor.devices()[0].memory_used;
            let before = used();
            let second = self.executor.load(&self.plan.graph()).await?;
            let runs = (0..4).map(|example| Ok(second.run(self.request(example)?)));
            let runs = runs.collect::<anyhow::Result<Vec<_>>>()?;
            second.unload().await;
            ensure!(used() == before, "unloading did not give its memory back");
            let answers = try_join_all(runs).await?;
            answers.iter().zip(0..).try_for_each(|(outputs, n)| self.compare(outputs, n))
        })
    }

    /// After any check the device still answers, holds nothing of any run, and stops.
    fn finish(mut self) -> anyhow::Result<()> {
        self.wait("later runs", self.check_answers())?;
        self.wait("the end of its calls: it must drop each `Call` when the work ends", async {
            while !self.executor.gauges().is_at_rest() {
                yield_now().await;
            }
            Ok(())
        })?;
        // Dropped here, as its outputs may be inputs.
        let earlier = self.earlier.take().map_or(Ok(()), |outputs| self.compare(&outputs, 0));
        earlier.context("an earlier answer has changed")?;
        self.wait("the release of its inputs", async {
            while Arc::strong_count(&self.lent) > 1 {
                yield_now().await;
            }
            Ok(())
        })?;
        self.wait("shutdown", async {
            self.executor.shutdown().await;
            Ok(())
        })
    }

    /// Starts a few runs that write into buffers, and returns a little after the first is called.
    async fn start_calls(&self, round: usize) -> anyhow::Result<Vec<Run>> {
        let calls = || self.executor.devices()[0].total_calls;
        let before = calls();
        let start =
            |example| Ok(self.plan.run(self.with_buffers(self.request(example)?, example)?));
        let runs = (0..3).map(start).collect::<anyhow::Result<_>>()?;
        while calls() == before {
            yield_now().await;
        }
        (0..round * round).for_each(|_| std::thread::yield_now());
        Ok(runs)
    }

    async fn check_answers(&self) -> anyhow::Result<()> {
        let check =
            async |example| self.compare(&self.plan.run(self.request(example)?).await?, example);
        try_join_all((0..self.suite.examples.len().max(4)).map(check)).await.map(drop)
    }

    fn wait<T>(
        &self,
        what: &str,
        step: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let patience = self.suite.patience;
        let timed = self.runtime.block_on(async { tokio::time::timeout(patience, step).await });
        timed.map_err(|_| anyhow!("waited {patience:?} for {what}"))?
    }

    fn example(&self, index: usize) -> &Example {
        &self.suite.examples[index % self.suite.examples.len()]
    }

    fn run(&self, example: usize, adjust: impl FnOnce(Request) -> Request) -> anyhow::Result<Run> {
        Ok(self.plan.run(adjust(self.request(example)?)))
    }

    fn request(&self, example: usize) -> anyhow::Result<Request> {
        let mut inputs = self.inputs.iter().zip(&self.example(example).inputs);
        inputs.try_fold(Request::new(), |request, (&input, tensor)| {
            let lent = with_element!(tensor.dtype(), T => {
                let elements = tensor.as_slice::<T>()?.to_vec();
                Tensor::from_owner(tensor.shape(), Lent { elements, _counted: self.lent.clone() })?
            });
            Ok(request.input(input, lent))
        })
    }

    fn with_buffers(&self, request: Request, example: usize) -> anyhow::Result<Request> {
        let mut outputs = self.outputs.iter().zip(&self.example(example).outputs);
        outputs.try_fold(request, |request, (&output, like)| {
            Ok(request.output_into(output, crate::TensorMut::zeros(like.dtype(), like.shape())?))
        })
    }

    fn compare(&self, outputs: &Outputs, example: usize) -> anyhow::Result<()> {
        let mut pairs = self.outputs.iter().zip(&self.example(example).outputs);
        pairs.try_for_each(|(&output, expected)| {
            self.compare_tensor(outputs.tensor(output)?, expected)
        })
    }

    fn compare_tensor(&self, got: &Tensor, expected: &Tensor) -> anyhow::Result<()> {
        let is_close = got.to_f64s().zip(expected.to_f64s()).is_some_and(|(got, expected)| {
            got.iter()
                .zip(expected)
                .all(|(got, expected)| (got - expected).abs() <= self.suite.tolerance)
        });
        let is_alike = Spec::from(got) == Spec::from(expected);
        ensure!(got == expected || is_alike && is_close, "expected {expected:?}, got {got:?}");
        Ok(())
    }
}
