//! A graph as a node, and runs inside runs.

use std::sync::{Arc, OnceLock};

use fanin::test::{CallState, MockDevice};
use fanin::{ErrorKind, Executor, Graph, Host, Plan, Priority, Program, Request, Spec};
use futures::future::join_all;

use crate::support::*;

/// A program that runs `plan` on its input, with `Call::run`.
fn calling(plan: Plan) -> Program {
    Program::task(async move |mut call| {
        let request = Request::new().input("x", call.take_input(0)?);
        Ok(call.run(&plan, request).await?.take::<fanin::Tensor>("y")?)
    })
}

fn around(program: Program) -> Graph {
    from_x_to_y(|graph, x| graph.node("outer", program).input(x).output())
}

#[tokio::test]
async fn two_nodes_run_the_same_graph_with_one_thread_and_one_place() {
    let inner = from_x_to_y(|graph, x| {
        graph.blocking("loop", x, |x, call| {
            call.pool()?.parallel_for(100, fanin::pool::Grain::blocks(1), |_| {});
            Ok(x)
        })
    });
    let graph = from_x_to_y(|graph, x| {
        let both =
            ["left", "right"].map(|it| graph.node(it, Program::graph(&inner)).input(x).output());
        mocked(graph, "join").inputs(both).output()
    });
    let rig = Rig::with(limited(1, 10).threads(1), MockDevice::new(), &graph).await;
    let answers = join_all([1.0, 2.0, 3.0].map(|n| rig.plan.run(x(n)))).await;
    assert!(answers.into_iter().map(y).eq([1.0, 2.0, 3.0]));
}

#[tokio::test(start_paused = true)]
async fn a_run_started_in_a_node_does_not_queue_behind_its_parent() {
    let rig = Rig::with(limited(1, 10), MockDevice::new(), &chain(&["a"])).await;
    let plan = rig.plan.clone();
    let plainly = from_x_to_y(|graph, x| {
        graph.task("outer", x, async move |x, _| {
            tokio::time::sleep(MS).await;
            Ok(plan.run(Request::new().input("x", x)).await?.take("y")?)
        })
    });
    for graph in [around(calling(rig.plan.clone())), plainly] {
        let outer = rig.executor.load(&graph).await.unwrap();
        let answers = join_all([1.0, 2.0].map(|n| outer.run(x(n).timeout(99 * MS)))).await;
        assert!(answers.into_iter().map(y).eq([1.0, 2.0]));
    }
    rig.assert_healthy().await;
}

#[tokio::test(start_paused = true)]
async fn a_nested_run_has_its_parents_terms() {
    let rig = Rig::new(&around(Program::graph(&chain(&["a"])))).await;
    let deadline = tokio::time::Instant::now() + 50 * MS;
    rig.mock.node("a").reply(move |call| {
        assert_eq!((call.deadline(), call.priority()), (Some(deadline), Priority::High));
        assert_eq!((u64::from(call.run_id()), *call.context::<&str>()?), (77, "user"));
        Ok(call.take_input(0)?)
    });
    let request = x(1.0).deadline(deadline).priority(Priority::High).id(77).context("user");
    assert_eq!(y(rig.plan.run(request).await), 1.0);

    let gate = rig.mock.node("a").gate();
    let abandoned = rig.plan.run(x(2.0));
    gate.reached(1).await;
    drop(abandoned);
    settle().await;
    assert_eq!(rig.mock.calls()[1].state, CallState::Cancelled);
    assert!(rig.executor.gauges().is_at_rest());
}

#[tokio::test]
async fn an_error_names_the_whole_path() {
    let twice = around(Program::graph(&around(Program::graph(&chain(&["a"])))));
    let rig = Rig::new(&twice).await;
    rig.mock.node("a").fail_next("broken").fail_next_load("no weights");
    let path = r#"node "outer" > "outer" > "a""#;
    assert_error(rig.plan.run(x(1.0)).await, ErrorKind::KernelFailed, &format!("{path}: broken"));
    let loaded = rig.executor.load(&twice).await;
    assert_error(loaded, ErrorKind::LoadFailed, &format!("{path}: no weights"));
}

#[tokio::test]
async fn a_graph_as_a_node_is_wired_by_its_names_and_passes_absence_on() {
    let mut inner = Graph::builder("inner");
    let (first, second) =
        (inner.input("first", Spec::f32()), inner.optional_input("second", Spec::f32()));
    let [kept, maybe] =
        [("a", first), ("b", second)].map(|(name, it)| mocked(&mut inner, name).input(it).output());
    inner.output("kept", kept);
    inner.output("maybe", maybe);
    let inner = inner.build().unwrap();
    let graph = from_x_to_y(|graph, x| {
        let extra = graph.optional_input("extra", Spec::f32());
        let node = graph.node("inner", Program::graph(&inner));
        let outputs = node.named_input("second", extra).named_input("first", x);
        let outputs = outputs.outputs(["maybe", "kept"]);
        graph.first_present("either", outputs)
    });
    let rig = Rig::new(&graph).await;
    assert_eq!(y(rig.plan.run(x(1.0)).await), 1.0);
    assert_eq!(y(rig.plan.run(x(1.0).input("extra", [2.0_f32])).await), 2.0);
    rig.plan.unload().await;
    assert_eq!(rig.mock.loaded_kernels(), 0);
}

#[tokio::test(start_paused = true)]
async fn shutdown_lets_a_run_start_its_nested_ones() {
    let graph = from_x_to_y(|graph, x| {
        let before = mocked(graph, "before").input(x).output();
        graph.node("inner", Program::graph(&chain(&["a"]))).input(before).output()
    });
    let rig = Rig::new(&graph).await;
    rig.mock.node("before").delay(10 * MS);
    let run = rig.plan.run(x(1.0));
    rig.executor.shutdown().await;
    assert_eq!((y(run.await), rig.mock.loaded_kernels()), (1.0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_nested_run_that_needs_its_parents_slot_fails_at_once() {
    let executor = Executor::builder().device("one", Host::new().slots(1)).build().unwrap();
    let on_one =
        |program| from_x_to_y(|graph, x| graph.node("a", program).on("one").input(x).output());
    let echo = Program::task(async |mut call| Ok(call.take_input(0)?));
    let inner = executor.load(&on_one(echo)).await.unwrap();
    let outer = executor.load(&on_one(calling(inner))).await.unwrap();
    let message = "node \"a\": a nested run of graph \"test\" could deadlock: it needs a slot of \
                   device \"one\", and a run that waits for it holds one";
    assert_error(outer.run(x(1.0)).await, ErrorKind::InvalidGraph, message);
}

#[tokio::test(start_paused = true)]
async fn a_graph_that_runs_itself_for_ever_or_out_of_turn_fails() {
    for (is_ordered, ending) in [(false, "nested over 32 deep, in \"test\""), (true, "holds one")] {
        let itself = Arc::new(OnceLock::<Plan>::new());
        let later = itself.clone();
        let recurse = Program::task(async move |call| {
            Ok(call.run(later.get().unwrap(), x(1.0)).await?.take::<fanin::Tensor>("y")?)
        });
        let rig = Rig::new(&around(if is_ordered { recurse.in_order() } else { recurse })).await;
        itself.set(rig.plan.clone()).unwrap();
        let error = rig.plan.run(x(1.0)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidGraph);
        assert!(error.to_string().ends_with(ending), "{error}");
        rig.executor.shutdown().await;
    }
}

#[tokio::test(start_paused = true)]
async fn two_plans_that_nest_each_other_while_they_hold_turns_or_slots_do_not_deadlock() {
    let holds: [fn(Program) -> Program; 2] = [Program::in_order, |program| program];
    for (hold, devices) in holds.into_iter().zip([["async"; 2], ["left", "right"]]) {
        let executor = Executor::builder()
            .device("left", Host::new().slots(1))
            .device("right", Host::new().slots(1));
        let (executor, plans) = (executor.build().unwrap(), Arc::new(OnceLock::<Vec<Plan>>::new()));
        let mut loaded = Vec::new();
        for (other, device) in [1, 0].into_iter().zip(devices) {
            let plans = plans.clone();
            let nest_once = Program::task(async move |mut call| {
                let input = call.take_input(0)?;
                if numbers(&input) == [0.0] {
                    return Ok(input);
                }
                settle().await;
                Ok(call.run(&plans.get().unwrap()[other], x(0.0)).await?.take("y")?)
            });
            let graph = from_x_to_y(|graph, x| {
                graph.node("a", hold(nest_once)).on(device).input(x).output()
            });
            loaded.push(executor.load(&graph).await.unwrap());
        }
        let plans = plans.get_or_init(|| loaded);
        let mut results = join_all(plans.iter().map(|plan| plan.run(x(1.0).timeout(SECOND)))).await;
        results.sort_by_key(Result::is_ok);
        let error = results.remove(0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidGraph, "{error}");
        assert!(error.to_string().contains("whose holders wait for"), "{error}");
        assert_eq!(y(results.remove(0)), 0.0);
        assert_eq!(y(plans[0].run(x(1.0)).await), 0.0, "alone, either may nest the other");
        executor.shutdown().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_survives_a_failed_nested_run_gives_its_place_back_before_it_answers() {
    let rig = Rig::with(limited(1, 0), MockDevice::new(), &fork()).await;
    rig.mock.node("left").reply(|_| -> anyhow::Result<()> { anyhow::bail!("no") });
    rig.mock.node("right").delay(SECOND);
    let inner = rig.plan.clone();
    let tolerant = Program::task(async move |mut call| {
        call.run(&inner, x(0.0)).await.unwrap_err();
        Ok(call.take_input(0)?)
    });
    let outer = rig.executor.load(&around(tolerant)).await.unwrap();
    let (executor, at_answer) = (rig.executor.clone(), Arc::new(OnceLock::new()));

    // A waker runs at the moment of the answer, as a caller on another thread might.
    struct Snapshot(Executor, Arc<OnceLock<fanin::Gauges>>);
    impl std::task::Wake for Snapshot {
        fn wake(self: Arc<Self>) {
            _ = self.1.set(self.0.gauges());
        }
    }
    let waker = Arc::new(Snapshot(executor, at_answer.clone())).into();
    let mut run = outer.run(x(1.0));
    assert!(
        futures::FutureExt::poll_unpin(&mut run, &mut std::task::Context::from_waker(&waker))
            .is_pending()
    );
    settle().await;
    assert!(at_answer.get().unwrap().is_at_rest(), "{at_answer:?}");
    assert_eq!(y(run.await), 1.0);
}

#[tokio::test(start_paused = true)]
async fn several_nested_runs_of_one_call_do_not_pass_for_a_device_that_is_full() {
    let executor =
        Executor::builder().device("two", Host::new().slots(2)).device("one", Host::new().slots(1));
    let executor = executor.build().unwrap();
    let on = async |device: &str, program: Program| {
        executor
            .load(&from_x_to_y(|graph, x| graph.node("a", program).on(device).input(x).output()))
            .await
            .unwrap()
    };
    let nesting = |inner: Plan, runs: usize, after: u32| {
        Program::task(async move |mut call| {
            tokio::time::sleep(after * MS).await;
            futures::future::try_join_all((0..runs).map(|_| call.run(&inner, x(0.0)))).await?;
            Ok(call.take_input(0)?)
        })
    };
    let echo = || Program::task(async |mut call| Ok(call.take_input(0)?));
    let first = on("two", nesting(on("one", echo()).await, 2, 1)).await;
    let second = on("one", nesting(on("two", echo()).await, 1, 2)).await;
    let (first, second) = futures::join!(first.run(x(1.0)), second.run(x(2.0)));
    assert_eq!([y(first), y(second)], [1.0, 2.0]);
}
