//! Replica groups, copies, static assignment, health, device memory and stopping.

use std::sync::Arc;

use fanin::test::{Accelerator, MockDevice};
use fanin::{
    Call, Device, ErrorKind, Executor, ExecutorBuilder, Graph, Kernel, KernelInfo, LoadContext,
    Plan, Program, Reply, Tensor, async_trait,
};
use futures::future::join_all;
use parking_lot::Mutex;

use crate::support::*;

async fn replicated<const N: usize>(
    builder: ExecutorBuilder,
    graph: &Graph,
) -> (Executor, Plan, [MockDevice; N]) {
    let mocks = [(); N].map(|()| MockDevice::new().slots(1).uninterruptible());
    let builder = mocks.iter().fold(builder, |builder, mock| builder.device("mock", mock.clone()));
    let executor = builder.build().unwrap();
    let plan = executor.load(graph).await.unwrap();
    (executor, plan, mocks)
}

fn runs_of(mock: &MockDevice) -> Vec<u64> {
    mock.calls().iter().map(|call| call.run_id.into()).collect()
}

#[tokio::test]
async fn sequential_runs_take_turns_over_replicas() {
    let (executor, plan, mocks) = replicated::<3>(Executor::builder(), &chain(&["a"])).await;
    for _ in 0..6 {
        plan.run(x(1.0)).await.unwrap();
    }
    assert_eq!(mocks.each_ref().map(runs_of), [[0, 3], [1, 4], [2, 5]]);
    let names: Vec<_> = executor.devices().into_iter().map(|device| device.name).collect();
    assert_eq!(names, ["mock:0", "mock:1", "mock:2"]);
}

#[tokio::test]
async fn a_busy_replica_is_passed_over() {
    let (executor, plan, [slow, fast]) = replicated(Executor::builder(), &chain(&["a"])).await;
    let gate = slow.node("a").gate();
    let held = plan.run(x(0.0));
    gate.reached(1).await;
    for _ in 0..3 {
        plan.run(x(1.0)).await.unwrap();
    }
    assert_eq!((runs_of(&slow), runs_of(&fast)), (vec![0], vec![1, 2, 3]));
    let load: Vec<_> =
        executor.devices().iter().map(|own| (own.outstanding, own.total_calls)).collect();
    assert_eq!(load, [(1, 1), (0, 3)]);
    gate.open();
    held.await.unwrap();
}

#[tokio::test]
async fn a_node_can_name_one_replica_or_any_of_several_devices() {
    let graph = from_x_to_y(|graph, x| {
        let a = mocked(graph, "a").on("mock:1").input(x).output();
        mocked(graph, "b").on_any(["mock:0", "mock:2", "mock:0"]).input(a).output()
    });
    let (_, plan, mocks) = replicated::<3>(Executor::builder(), &graph).await;
    for _ in 0..2 {
        plan.run(x(1.0)).await.unwrap();
    }
    assert_eq!(mocks.each_ref().map(MockDevice::loaded_kernels), [1, 1, 1]);
    assert_eq!(
        mocks.each_ref().map(MockDevice::called_nodes),
        [vec!["b"], vec!["a", "a"], vec!["b"]]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn static_assignment_keeps_each_run_on_one_set_and_charges_the_devices_that_it_uses() {
    let (executor, plan, mocks) =
        replicated::<2>(Executor::builder().static_assignment(true), &fork()).await;
    join_all((0..50).map(|_| plan.run(x(1.0)))).await.into_iter().for_each(|run| _ = run.unwrap());
    for (mock, status) in mocks.iter().zip(executor.devices()) {
        let mut runs = runs_of(mock);
        runs.sort_unstable();
        assert!(runs.chunk_by(|a, b| a == b).all(|calls| calls.len() == 3), "{runs:?}");
        assert_eq!((runs.len(), status.total_calls, status.outstanding), (75, 75, 0));
    }

    mocks[0].fail("gone");
    for _ in 0..2 {
        plan.run(x(1.0)).await.unwrap();
    }
}

/// Each kernel answers with its own number.
#[derive(Default)]
struct Numbered(Mutex<f32>);

struct Number(f32, KernelInfo);

#[async_trait]
impl Device for Numbered {
    async fn load(&self, _: &Program, _: &LoadContext<'_>) -> anyhow::Result<Arc<dyn Kernel>> {
        let mut count = self.0.lock();
        *count += 1.0;
        Ok(Arc::new(Number(*count, KernelInfo::new())))
    }

    async fn stop(&self) {
        std::future::pending().await
    }
}

#[async_trait]
impl Kernel for Number {
    fn info(&self) -> &KernelInfo {
        &self.1
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        if call.input(0)?.as_slice::<f32>()? == [0.0] {
            std::future::pending::<()>().await;
        }
        Ok(Tensor::from([self.0]).into())
    }
}

#[tokio::test(start_paused = true)]
async fn copies_on_one_device_take_turns_and_a_busy_one_is_passed_over() {
    let graph = from_x_to_y(|graph, x| mocked(graph, "a").copies(3).input(x).output());
    let executor = Executor::builder().device("mock", Numbered::default()).build().unwrap();
    let plan = executor.load(&graph).await.unwrap();
    let three =
        async || [y(plan.run(x(1.0)).await), y(plan.run(x(1.0)).await), y(plan.run(x(1.0)).await)];
    assert_eq!(three().await, [1.0, 2.0, 3.0]);
    let _held = plan.run(x(0.0));
    settle().await;
    assert!(!three().await.contains(&1.0));
}

#[tokio::test(start_paused = true)]
async fn a_lost_replica_resolves_its_waiters_and_leaves_the_rotation() {
    let (executor, plan, [dying, other]) = replicated(Executor::builder(), &chain(&["a"])).await;
    let (never, gate) = (dying.node("a").gate(), other.node("a").gate());
    let [inside, second, queued, fourth] = [0.0, 1.0, 2.0, 3.0].map(|value| plan.run(x(value)));
    settle().await;

    dying.fail("assertion failed");
    let lost = r#"node "a": device "mock:0" is lost: assertion failed"#;
    assert_error(inside.await, ErrorKind::DeviceLost, lost);
    gate.open();
    assert_eq!([y(second.await), y(queued.await), y(fourth.await)], [1.0, 2.0, 3.0]);
    assert_eq!(runs_of(&dying), [0]);
    let faults: Vec<_> = executor.devices().iter().map(|own| own.fault.is_some()).collect();
    assert_eq!(faults, [true, false]);
    plan.check_ready().unwrap();

    // A plan that is loaded now leaves it out.
    executor.load(&chain(&["b"])).await.unwrap();

    other.fail("unplugged");
    assert_error(plan.check_ready(), ErrorKind::DeviceLost, lost);
    assert_error(plan.run(x(4.0)).await, ErrorKind::DeviceLost, lost);
    assert_eq!(kind(executor.load(&chain(&["c"])).await), ErrorKind::DeviceLost);
    other.recover();
    assert_eq!(y(plan.run(x(5.0)).await), 5.0);

    never.open();
    executor.shutdown().await;
    assert_eq!(kind(plan.check_ready()), ErrorKind::ShuttingDown);
}

fn weighing(weights: &[u64]) -> Graph {
    from_x_to_y(|graph, x| {
        weights.iter().zip(0..).fold(x, |value, (&bytes, index): (_, u8)| {
            let program = Accelerator::program(bytes, |inputs| Ok(inputs.to_vec()));
            graph.node(format!("part{index}"), program).on("gpu").input(value).output()
        })
    })
}

#[tokio::test]
async fn a_load_that_does_not_fit_gives_the_figures_and_undoes_itself_and_unloading_frees() {
    let (large, small) =
        (Accelerator::new("large").memory(500), Accelerator::new("small").memory(100));
    let executor = Executor::builder().device("gpu", large).device("gpu", small).build().unwrap();
    let used = || executor.devices().iter().map(|own| own.memory_used).collect::<Vec<_>>();
    let first = executor.load(&weighing(&[30])).await.unwrap();

    let message = r#"node "part1": it needs 50 bytes, but device "gpu:1" has 30 of 100 free"#;
    assert_error(executor.load(&weighing(&[40, 50])).await, ErrorKind::OutOfMemory, message);
    assert_eq!((used(), executor.devices()[1].memory_limit), (vec![30, 30], Some(100)));

    first.unload().await;
    assert_eq!(used(), [0, 0]);
    let _second = executor.load(&weighing(&[40, 50])).await.unwrap();
    assert_eq!(used(), [90, 90]);
}

#[tokio::test]
async fn a_device_is_stopped_once_after_its_last_call() {
    let gpu = Accelerator::new("gpu");
    let executor = Executor::builder().device("gpu", gpu.clone()).build().unwrap();
    let plan = executor.load(&weighing(&[0])).await.unwrap();
    gpu.set_paused(true);
    let run = plan.run(x(1.0));
    let resume = async {
        while executor.devices()[0].total_calls == 0 {
            tokio::task::yield_now().await;
        }
        drop(run);
        assert_eq!(gpu.stats().stops, 0);
        gpu.set_paused(false);
    };
    tokio::join!(executor.shutdown(), executor.shutdown(), resume);
    assert_eq!((gpu.stats().uploads, gpu.stats().stops), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_device_that_will_not_stop_is_named() {
    let executor = Executor::builder().device("slow", Numbered::default()).build().unwrap();
    let stuck = executor.shutdown_timeout(MS).await.unwrap_err();
    assert_eq!(stuck.to_string(), r#"shutdown gave up after 1ms: still stopping "slow""#);
}

#[tokio::test]
async fn forty_stacked_diamonds_load_and_run_under_static_assignment() {
    let graph = from_x_to_y(|graph, x| {
        (0..40).fold(x, |top, level| {
            let sides =
                ["l", "r"].map(|side| mocked(graph, &format!("{side}{level}")).input(top).output());
            mocked(graph, &format!("join{level}")).inputs(sides).output()
        })
    });
    let (_, plan, [a, b]) = replicated(Executor::builder().static_assignment(true), &graph).await;
    assert_eq!(y(plan.run(x(3.0)).await), 3.0);
    assert_eq!((a.calls().len(), b.calls().len()), (120, 0));
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_was_down_when_a_graph_loaded_gets_its_calls_once_it_is_back() {
    let (executor, _earlier, [up, down]) =
        replicated(Executor::builder(), &chain(&["earlier"])).await;
    down.fail("offline");
    let plan = executor.load(&chain(&["a"])).await.unwrap();
    let calls_after = async |runs| {
        for _ in 0..runs {
            assert_eq!(y(plan.run(x(1.0)).await), 1.0);
            settle().await;
        }
        down.calls().len()
    };
    assert_eq!(calls_after(2).await, 0);

    down.node("a").fail_next_load("still starting");
    down.recover();
    assert_eq!(calls_after(4).await, 0, "a failed load is not repeated at once");
    up.fail("offline");
    assert_eq!(kind(plan.check_ready()), ErrorKind::DeviceLost);
    up.recover();
    tokio::time::sleep(5 * SECOND).await;
    assert_eq!(calls_after(5).await, 2);

    // If it is the only one left, the call waits for the load.
    down.fail("offline again");
    let later = executor.load(&chain(&["b"])).await.unwrap();
    up.fail("offline");
    down.recover();
    later.check_ready().unwrap();
    assert_eq!(y(later.run(x(2.0)).await), 2.0);
    futures::join!(plan.unload(), later.unload());
    assert_eq!(down.loaded_kernels(), 1);
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_a_withdrawn_replica_go_elsewhere_and_its_own_call_finishes() {
    struct Draining(MockDevice, Arc<Mutex<Option<fanin::Health>>>);

    #[async_trait]
    impl Device for Draining {
        fn info(&self) -> fanin::DeviceInfo {
            self.0.info()
        }

        async fn load(
            &self,
            program: &Program,
            context: &LoadContext<'_>,
        ) -> anyhow::Result<Arc<dyn Kernel>> {
            *self.1.lock() = Some(context.health());
            self.0.load(program, context).await
        }
    }
    let (draining, other, health) =
        (MockDevice::new().slots(1), MockDevice::new().slots(1), Arc::default());
    let gates = [&draining, &other].map(|mock| mock.node("a").gate());
    let executor =
        Executor::builder().device("mock", Draining(draining.clone(), Arc::clone(&health)));
    let plan = executor.device("mock", other).build().unwrap().load(&chain(&["a"])).await.unwrap();
    let mut runs: Vec<_> = (0..6).map(|n| plan.run(x(n as f32).timeout(SECOND))).collect();
    settle().await;

    health.lock().as_ref().unwrap().withdraw(anyhow::anyhow!("draining"));
    gates[1].open();
    assert!(join_all(runs.split_off(1)).await.iter().all(Result::is_ok));
    gates[0].open();
    assert_eq!((y(runs.remove(0).await), runs_of(&draining)), (0.0, vec![0]));
}
