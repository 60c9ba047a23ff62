//! One executor under any runtime, under several, and under none.

use std::sync::{Arc, Barrier, LazyLock};

use fanin::test::MockDevice;
use fanin::{ErrorKind, Executor, Plan, Request, Tensor};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::OnceCell;

use crate::support::*;

fn flavours() -> [Runtime; 2] {
    [Builder::new_current_thread(), Builder::new_multi_thread()]
        .map(|mut builder| builder.enable_time().build().unwrap())
}

static EXECUTOR: LazyLock<Executor> = LazyLock::new(|| Executor::builder().build().unwrap());

/// Two siblings that must meet, then a blocking closure.
async fn use_the_shared_plan() {
    static PLAN: OnceCell<Plan> = OnceCell::const_new();
    let load = async || {
        let graph = from_x_to_y(|graph, x| {
            let siblings = ["a", "b"].map(|name| {
                graph.task(name, x, async |x: Tensor, call| {
                    call.context::<tokio::sync::Barrier>()?.wait().await;
                    Ok(x)
                })
            });
            graph.blocking("first", siblings, |[first, _], _| Ok(first))
        });
        EXECUTOR.load(&graph).await.unwrap()
    };
    let plan = PLAN.get_or_init(load).await;
    for input in 0..50_u8 {
        let request = x(input.into()).context(tokio::sync::Barrier::new(2));
        assert_eq!(y(plan.run(request).await), f32::from(input));
    }
}

#[tokio::test]
async fn a_static_executor_on_one_thread() {
    use_the_shared_plan().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_static_executor_on_many_threads() {
    use_the_shared_plan().await;
}

#[tokio::test(start_paused = true)]
async fn a_static_executor_under_paused_time() {
    use_the_shared_plan().await;
}

#[test]
fn a_stopped_runtimes_states_are_evicted_and_shutdown_does_not_wait_for_them() {
    let [home, _] = flavours();
    let rig = home.block_on(Rig::new(&fork()));
    for runtime in flavours() {
        runtime.block_on(async {
            rig.plan.warm(3).unwrap();
            rig.assert_healthy().await;
        });
        assert_eq!(rig.executor.gauges().idle_states, 3);
        drop(runtime);
        assert_eq!(rig.executor.gauges().idle_states, 0);
    }
    home.block_on(rig.executor.shutdown());
    assert_eq!(rig.mock.loaded_kernels(), 0);
}

#[test]
fn a_run_whose_runtime_stops_fails_at_once_while_its_thread_works_on() {
    for doomed in flavours() {
        let [home, _] = flavours();
        let (entered, steps) = (fanin::test::Gate::new(), Arc::new(Barrier::new(2)));
        entered.open();
        let graph = from_x_to_y(|graph, x| {
            let (entered, steps) = (entered.clone(), steps.clone());
            graph.blocking("work", x, move |x: Tensor, _| {
                futures::FutureExt::now_or_never(entered.pass());
                steps.wait();
                Ok(x)
            })
        });
        let rig = home.block_on(Rig::new(&graph));
        let run = {
            let _inside = doomed.enter();
            rig.plan.run(x(1.0).timeout(60_000 * MS))
        };
        doomed.block_on(entered.reached(1));
        drop(doomed);

        assert_eq!(kind(home.block_on(run)), ErrorKind::RuntimeUnavailable);
        assert_eq!(rig.executor.gauges().calls, 1);
        steps.wait();
        home.block_on(rig.executor.shutdown());
    }
}

#[test]
fn a_given_runtime_runs_the_nodes_wherever_runs_start() {
    let [home, _] = flavours();
    let chosen = Builder::new_multi_thread().thread_name("chosen").enable_time().build().unwrap();
    let builder = Executor::builder().runtime(chosen.handle().clone());
    let rig = home.block_on(Rig::with(builder, MockDevice::new(), &chain(&["a"])));
    rig.mock.node("a").reply(|call| {
        assert_eq!(std::thread::current().name(), Some("chosen"));
        Ok(call.take_input(0)?)
    });
    assert_eq!(y(home.block_on(rig.plan.run(x(1.0).timeout(60_000 * MS)))), 1.0);

    drop(chosen);
    for request in [x(1.0), x(1.0).timeout(60_000 * MS)] {
        assert_eq!(kind(home.block_on(rig.plan.run(request))), ErrorKind::RuntimeUnavailable);
    }
    home.block_on(rig.executor.shutdown());
}

#[test]
fn a_missing_runtime_or_timer_is_an_error() {
    let no_timers = Builder::new_current_thread().build().unwrap();
    let rig = no_timers.block_on(Rig::new(&chain(&["a"])));
    let outside = no_timers.block_on(rig.plan.run(x(1.0))).unwrap_err();
    assert!(outside.to_string().starts_with("there is no Tokio runtime here"), "{outside}");

    no_timers.block_on(async {
        let error = rig.plan.run(x(1.0).timeout(MS)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::RuntimeUnavailable);
        assert!(error.to_string().contains("enable_time"), "{error}");
        rig.assert_healthy().await;
    });
}

#[tokio::test(start_paused = true)]
async fn with_spawn_blocking_a_paused_clock_waits_for_blocking_closures() {
    let graph = from_x_to_y(|graph, x| {
        graph.blocking("work", x, |x: Tensor, call| {
            // Outlasts the deadline in real time, which the paused clock must not notice.
            while std::time::Instant::now() < call.deadline().unwrap().into_std() + MS {
                std::thread::yield_now();
            }
            assert!(!call.is_cancelled());
            Ok(x)
        })
    });
    let builder = Executor::builder().threads(2).use_spawn_blocking(true);
    let rig = Rig::with(builder, MockDevice::new(), &graph).await;
    let start = tokio::time::Instant::now();
    let runs = (0..8).map(|_| rig.plan.run(x(1.0).timeout(5 * MS)));
    futures::future::try_join_all(runs).await.unwrap();
    assert!(start.elapsed().is_zero());
}

#[test]
fn a_job_that_a_stopping_runtime_refuses_is_not_the_kernels_failure() {
    let [home, doomed] = flavours();
    let graph = from_x_to_y(|graph, x| graph.blocking("work", x, |x: Tensor, _| Ok(x)));
    let builder = Executor::builder().use_spawn_blocking(true).runtime(doomed.handle().clone());
    let rig = home.block_on(Rig::with(builder, MockDevice::new(), &graph));
    let runs: Vec<_> = (0..2000).map(|_| rig.plan.run(x(1.0))).collect();
    drop(doomed);
    for result in home.block_on(futures::future::join_all(runs)) {
        assert_eq!(
            result.err().map_or(ErrorKind::RuntimeUnavailable, |error| error.kind()),
            ErrorKind::RuntimeUnavailable
        );
    }
}

#[test]
fn a_sequence_and_its_steps_hear_that_their_runtime_stopped() {
    for doomed in flavours() {
        let [home, _] = flavours();
        let rig = home.block_on(Rig::new(&chain(&["a"])));
        let gate = rig.mock.node("a").gate();
        let sequence = doomed.block_on(rig.plan.sequence(Request::new())).unwrap();
        let _inside = home.enter();
        let step = sequence.run(x(1.0));
        home.block_on(gate.reached(1));
        drop(doomed);

        for step in [step, sequence.run(x(2.0))] {
            assert_eq!(kind(home.block_on(step)), ErrorKind::RuntimeUnavailable);
        }
        // The sequence is still there, and holds nothing.
        home.block_on(rig.executor.shutdown());
    }
}

fn paused() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

#[test]
fn a_runtime_that_is_not_driven_does_not_keep_a_slot_that_it_was_granted() {
    for graph in [chain(&["a"]), single(|node| node.batch(fanin::Batching::new(4)))] {
        let (idle, busy) = (paused(), paused());
        let rig = busy.block_on(Rig::on(MockDevice::new().slots(1), &graph));
        let gate = rig.mock.node("a").gate();
        let start = |runtime: &Runtime, value| {
            let _inside = runtime.enter();
            let run = rig.plan.run(x(value).timeout(60 * SECOND));
            runtime.block_on(settle());
            run
        };
        let [first, stalled, last] = [start(&busy, 1.0), start(&idle, 2.0), start(&busy, 3.0)];
        gate.open();
        assert_eq!(busy.block_on(async { [y(first.await), y(last.await)] }), [1.0, 3.0]);
        assert_eq!(y(idle.block_on(stalled)), 2.0);
        assert!(rig.executor.gauges().is_at_rest());
    }
}

#[test]
fn a_runtime_that_is_not_driven_does_not_stall_a_call_that_it_has_overtaken() {
    let (idle, busy) = (paused(), paused());
    let rig = busy.block_on(Rig::on(MockDevice::new().slots(1), &chain(&["a"])));
    let gate = rig.mock.node("a").gate();
    let [first, overtaken] = busy.block_on(async {
        let runs = [1.0, 2.0].map(|value| rig.plan.run(x(value).timeout(60 * SECOND)));
        settle().await;
        runs
    });
    let [urgent] = idle.block_on(async {
        let runs = [rig.plan.run(x(3.0).priority(fanin::Priority::High))];
        settle().await;
        runs
    });
    gate.open();
    assert_eq!(busy.block_on(async { [y(first.await), y(overtaken.await)] }), [1.0, 2.0]);
    assert_eq!(y(idle.block_on(urgent)), 3.0);
}

#[test]
fn a_runtime_that_is_not_driven_does_not_stall_the_other_members_of_its_batch() {
    let (idle, busy) = (paused(), paused());
    let rig =
        busy.block_on(Rig::new(&single(|node| node.batch(fanin::Batching::new(2).wait(SECOND)))));
    rig.mock.node("a").delay(10 * MS);
    let start = |runtime: &Runtime, value| {
        let _inside = runtime.enter();
        let run = rig.plan.run(x(value).timeout(60 * SECOND));
        runtime.block_on(settle());
        run
    };
    let [member, leader] = [start(&busy, 1.0), start(&idle, 2.0)];
    assert_eq!(batches(&rig.mock), [[2.0, 1.0]]);
    assert_eq!(y(busy.block_on(member)), 1.0);
    assert_eq!(y(idle.block_on(leader)), 2.0);
}

#[test]
fn a_runtime_that_is_not_driven_holds_up_neither_a_replacement_nor_an_unloading() {
    let (idle, busy) = (paused(), paused());
    let rig = busy.block_on(Rig::new(&chain(&["a", "b"])));
    idle.block_on(rig.assert_healthy());
    busy.block_on(async {
        let retired = rig.plan.replace(&chain(&["c"])).await.unwrap();
        tokio::time::timeout(SECOND, retired).await.unwrap();
        assert_eq!(rig.mock.loaded_kernels(), 1);
    });
    idle.block_on(rig.assert_healthy());
    busy.block_on(async { tokio::time::timeout(SECOND, rig.plan.unload()).await }).unwrap();
    assert_eq!(rig.mock.loaded_kernels(), 0);
}
