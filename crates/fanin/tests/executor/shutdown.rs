//! Shutting down, unloading and dropping.

use std::pin::pin;
use std::sync::{Arc, Barrier, Mutex};

use fanin::test::{CallState, Gate, MockDevice};
use fanin::{
    CancellationToken, Device, ErrorKind, Executor, Kernel, LoadContext, Program, Tensor,
    async_trait,
};
use futures::poll;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::support::*;

async fn is_waiting(future: impl Future + Unpin) -> bool {
    tokio::time::timeout(1000 * MS, future).await.is_err()
}

#[tokio::test(start_paused = true)]
async fn shutdown_refuses_new_work_finishes_the_old_and_joins_every_task() {
    let rig = Rig::new(&fork()).await;
    rig.plan.warm(3).unwrap();
    let gate = rig.mock.node("left").gate();
    let accepted = rig.plan.run(x(1.0));

    let mut shutdown = pin!(rig.executor.shutdown());
    assert!(is_waiting(&mut shutdown).await);
    assert_error(
        rig.plan.run(x(2.0)).await,
        ErrorKind::ShuttingDown,
        "the executor is shutting down",
    );
    assert_eq!(kind(rig.executor.load(&fork()).await), ErrorKind::ShuttingDown);
    assert_eq!(kind(rig.plan.warm(5)), ErrorKind::ShuttingDown);

    gate.open();
    shutdown.await;
    assert_eq!((alive_tasks(), rig.mock.loaded_kernels()), (0, 0));
    assert_eq!(y(accepted.await), 1.0);
    rig.executor.shutdown().await;
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_the_device_work_of_a_dropped_run_and_plan() {
    let Rig { mock, executor, plan } =
        Rig::on(MockDevice::new().uninterruptible(), &chain(&["a"])).await;
    let gate = mock.node("a").gate();
    let run = plan.run(x(1.0));
    gate.reached(1).await;
    drop((run, plan));

    assert!(is_waiting(pin!(executor.shutdown())).await);
    gate.open();
    executor.shutdown().await;
    assert_eq!((mock.calls()[0].state, mock.loaded_kernels()), (CallState::Cancelled, 0));
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_a_load_and_refuses_its_plan() {
    struct Slow(Gate, MockDevice);
    #[async_trait]
    impl Device for Slow {
        async fn load(
            &self,
            program: &Program,
            context: &LoadContext<'_>,
        ) -> anyhow::Result<Arc<dyn Kernel>> {
            self.0.pass().await;
            self.1.load(program, context).await
        }
    }
    let (gate, mock, graph) = (Gate::new(), MockDevice::new(), chain(&["a"]));
    let executor =
        Executor::builder().device("mock", Slow(gate.clone(), mock.clone())).build().unwrap();
    let mut load = pin!(executor.load(&graph));
    assert!(poll!(&mut load).is_pending());

    let stuck = executor.shutdown_timeout(MS).await.unwrap_err();
    assert!(stuck.to_string().contains("a graph is still loading"), "{stuck}");
    gate.open();
    assert_eq!(kind(load.await), ErrorKind::ShuttingDown);
    executor.shutdown().await;
    assert_eq!(mock.loaded_kernels(), 0);
}

#[tokio::test(start_paused = true)]
async fn shutdown_can_follow_the_applications_token() {
    let rig = Rig::new(&chain(&["a"])).await;
    let token = CancellationToken::new();
    let mut follower = tokio::spawn(rig.executor.shutdown_on(token.clone()));
    assert!(is_waiting(&mut follower).await);
    rig.mock.node("a").delay(10 * MS);
    let accepted = rig.plan.run(x(1.0));

    token.cancel();
    follower.await.unwrap();
    assert_eq!(y(accepted.await), 1.0);
    assert_eq!(kind(rig.plan.run(x(1.0)).await), ErrorKind::ShuttingDown);
}

#[tokio::test(start_paused = true)]
async fn timed_shutdown_drains_until_its_limit_then_cancels_and_reports() {
    let rig = Rig::on(MockDevice::new().slots(1).uninterruptible(), &chain(&["a"])).await;
    rig.mock.node("a").delay(30 * MS);
    let [done, stuck, queued] = [1, 2, 3].map(|id| rig.plan.run(x(1.0).id(id)));

    let start = Instant::now();
    let report = rig.executor.shutdown_timeout(50 * MS).await.unwrap_err();
    assert_eq!(start.elapsed(), 50 * MS);
    assert_eq!(
        report.to_string(),
        r#"shutdown gave up after 50ms: run 2 of graph "test" is in "a"; run 3 of graph "test" is waiting"#
    );
    assert_eq!(report.runs()[0].nodes, ["a"]);
    assert_eq!(y(done.await), 1.0);
    assert_eq!([kind(stuck.await), kind(queued.await)], [ErrorKind::Cancelled; 2]);

    rig.executor.shutdown_timeout(50 * MS).await.unwrap();
    assert_eq!((start.elapsed(), rig.mock.calls().len()), (60 * MS, 2));
}

#[tokio::test(start_paused = true)]
async fn timed_shutdown_of_idle_threads_does_not_let_a_paused_clock_jump() {
    let graph = from_x_to_y(|graph, x| graph.blocking("work", x, |x: Tensor, _| Ok(x)));
    let rig = Rig::new(&graph).await;
    rig.assert_healthy().await;
    let start = Instant::now();
    rig.executor.shutdown_timeout(60_000 * MS).await.unwrap();
    assert!(start.elapsed().is_zero());
}

#[tokio::test(flavor = "multi_thread")]
async fn runs_that_race_two_shutdowns_each_resolve_once() {
    for _ in 0..50 {
        let rig = Rig::on(MockDevice::new().slots(2), &fork()).await;
        let started = Gate::new();
        started.open();
        let mut callers = JoinSet::new();
        for _ in 0..8 {
            let (plan, started) = (rig.plan.clone(), started.clone());
            callers.spawn(async move {
                started.pass().await;
                for finished in 0.. {
                    match plan.run(x(1.0)).await {
                        Ok(outputs) => assert_eq!(number(&outputs, "y"), 1.0),
                        Err(error) => return (finished, error.kind()),
                    }
                }
                unreachable!()
            });
        }
        started.reached(8).await;
        let shut_down = || {
            let (executor, mock) = (rig.executor.clone(), rig.mock.clone());
            tokio::spawn(async move {
                executor.shutdown().await;
                (mock.calls().len(), mock.loaded_kernels())
            })
        };
        let (first, second) = tokio::try_join!(shut_down(), shut_down()).unwrap();

        let ends: Vec<(usize, _)> = callers.join_all().await;
        assert!(ends.iter().all(|&(_, kind)| kind == ErrorKind::ShuttingDown));
        let calls = 3 * ends.iter().map(|(finished, _)| finished).sum::<usize>();
        assert_eq!([first, second], [(calls, 0); 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn unload_drains_one_plan_and_leaves_the_others() {
    let rig = Rig::new(&chain(&["kept"])).await;
    let doomed = rig.executor.load(&chain(&["a", "b"])).await.unwrap();
    let gate = rig.mock.node("a").gate();
    let accepted = doomed.run(x(1.0));

    let mut unload = pin!(doomed.unload());
    assert!(is_waiting(&mut unload).await);
    assert_error(
        doomed.run(x(2.0)).await,
        ErrorKind::Unloaded,
        r#"graph "test" has been unloaded"#,
    );
    gate.open();
    unload.await;
    assert_eq!((alive_tasks(), rig.mock.loaded_kernels()), (0, 1));
    assert_eq!(y(accepted.await), 1.0);

    doomed.unload().await;
    rig.assert_healthy().await;
}

#[tokio::test(start_paused = true)]
async fn a_run_outlives_its_handles_and_then_everything_ends() {
    let Rig { mock, executor, plan } = Rig::new(&fork()).await;
    plan.warm(4).unwrap();
    let run = plan.run(x(1.0));
    drop((executor, plan));
    assert_eq!(y(run.await), 1.0);
    settle().await;
    assert_eq!((alive_tasks(), mock.loaded_kernels()), (0, 0));
}

#[tokio::test]
async fn dropping_the_last_handle_ends_the_threads() {
    thread_local!(static ALIVE: std::cell::Cell<Option<tokio::sync::mpsc::Sender<()>>> = None.into());
    let (alive, mut exited) = tokio::sync::mpsc::channel(1);
    let graph = from_x_to_y(|graph, x| {
        graph.blocking("mark", x, move |x: Tensor, _| {
            ALIVE.set(Some(alive.clone()));
            Ok(x)
        })
    });
    Rig::new(&graph).await.assert_healthy().await;
    drop(graph);
    assert_eq!(exited.recv().await, None);
}

#[tokio::test]
async fn shutdown_waits_for_a_kernel_that_another_thread_is_dropping() {
    /// Meets the test twice as it is dropped.
    struct SlowDrop(Arc<Barrier>);
    impl Drop for SlowDrop {
        fn drop(&mut self) {
            self.0.wait();
            self.0.wait();
        }
    }
    let steps = Arc::new(Barrier::new(2));
    let slow = SlowDrop(steps.clone());
    let mock = MockDevice::new();
    mock.node("a").reply(move |_| {
        let _owned = &slow;
        Ok(())
    });
    // The kernel has the last reference to the script once the device is gone.
    let kernel_only =
        Executor::builder().device("mock", Forgetful(Mutex::new(Some(mock)))).build().unwrap();
    let plan = kernel_only.load(&chain(&["a"])).await.unwrap();

    std::thread::spawn(move || drop(plan));
    steps.wait();
    let mut shutdown = pin!(kernel_only.shutdown());
    let is_pending = poll!(&mut shutdown).is_pending();
    steps.wait();
    assert!(is_pending);
    shutdown.await;
}

/// Loads one kernel from a mock, and keeps nothing.
struct Forgetful(Mutex<Option<MockDevice>>);

#[async_trait]
impl Device for Forgetful {
    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        let mock = self.0.lock().unwrap().take().unwrap();
        mock.load(program, context).await
    }
}

#[tokio::test(start_paused = true)]
async fn outputs_do_not_keep_the_graphs_constants_alive() {
    let weights = Arc::new(());
    let graph = from_x_to_y(|graph, x| {
        let weights = graph.constant("weights", weights.clone());
        mocked(graph, "a").input(x).after(weights).output()
    });
    let outputs = Rig::new(&graph).await.plan.run(x(1.0)).await;
    drop(graph);
    settle().await;
    assert_eq!(Arc::strong_count(&weights), 1);
    assert_eq!(y(outputs), 1.0);
}
