//! Loops of runs that are admitted once.

use fanin::test::MockDevice;
use fanin::{CancellationToken, ErrorKind, IfBusy, Priority, Request, Tensor};
use futures::FutureExt;

use fanin::{Batching, Executor, Program};
use futures::future::join_all;
use tokio::time::timeout;

use crate::support::*;

async fn narrow() -> Rig {
    Rig::with(limited(1, 1).refuse_early(true), MockDevice::new(), &chain(&["a"])).await
}

#[tokio::test(start_paused = true)]
async fn a_sequence_holds_one_place_and_its_steps_pass_a_full_queue() {
    let rig = narrow().await;
    let sequence = rig.plan.sequence(Request::new()).await.unwrap();
    let queued = rig.plan.run(x(-1.0));
    assert_eq!(kind(rig.plan.run(x(-2.0)).await), ErrorKind::Overloaded);
    assert_eq!(kind(rig.plan.sequence(Request::new()).await), ErrorKind::Overloaded);
    for step in 0..200_u8 {
        assert_eq!(y(sequence.run(x(step.into())).await), f32::from(step));
    }
    drop(sequence);
    assert_eq!(y(queued.await), -1.0);
    assert_eq!(served(&rig.mock)[199..], [199.0, -1.0]);
    rig.assert_healthy().await;
}

#[tokio::test(start_paused = true)]
async fn a_sequence_waits_its_turn_like_a_run() {
    let rig = narrow().await;
    let first = rig.plan.sequence(Request::new()).await.unwrap();
    let refused = rig.plan.sequence(Request::new().if_busy(IfBusy::Refuse)).await;
    assert_eq!(kind(refused), ErrorKind::Overloaded);
    let expired = rig.plan.sequence(Request::new().timeout(5 * MS)).await;
    assert_eq!(kind(expired), ErrorKind::DeadlineExceeded);
    assert!(rig.plan.sequence(Request::new()).now_or_never().is_none());

    let mut second = rig.plan.sequence(Request::new()).boxed();
    assert!(futures::poll!(&mut second).is_pending());
    drop(first);
    assert_eq!(y(second.await.unwrap().run(x(1.0)).await), 1.0);
}

#[tokio::test(start_paused = true)]
async fn steps_share_the_terms_and_none_is_refused_early() {
    let rig = narrow().await;
    rig.mock.node("a").delay(30 * MS).reply(|call| {
        assert_eq!((call.priority(), *call.context::<&str>()?), (Priority::Low, "user"));
        Ok(call.take_input(0)?)
    });
    let terms = Request::new().timeout(100 * MS).priority(Priority::Low).context("user").id(7);
    let sequence = rig.plan.sequence(terms).await.unwrap();
    for _ in 0..3 {
        assert_eq!(sequence.run(x(1.0)).await.unwrap().run_id(), sequence.id());
    }
    for _ in 0..2 {
        assert_eq!(kind(sequence.run(x(1.0)).await), ErrorKind::DeadlineExceeded);
    }
    assert_eq!(rig.mock.calls().len(), 4);
    settle().await;
    assert!(rig.executor.gauges().is_at_rest(), "an expired sequence keeps its place");
}

#[tokio::test(start_paused = true)]
async fn cancelling_or_dropping_a_sequence_ends_its_runs() {
    let rig = narrow().await;
    let gate = rig.mock.node("a").gate();
    let token = CancellationToken::new();
    let cancelled = rig.plan.sequence(Request::new().cancel_on(token.clone())).await.unwrap();
    let step = cancelled.run(x(1.0));
    gate.reached(1).await;
    token.cancel();
    assert_eq!([kind(step.await), kind(cancelled.run(x(2.0)).await)], [ErrorKind::Cancelled; 2]);

    let dropped = rig.plan.sequence(Request::new()).await.unwrap();
    let step = dropped.run(x(3.0));
    gate.reached(2).await;
    drop(dropped);
    assert_error(step.await, ErrorKind::Cancelled, "the sequence was dropped");
    assert_eq!(served(&rig.mock), [1.0, 3.0]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_step_does_not_end_the_sequence() {
    let rig = narrow().await;
    let sequence = rig.plan.sequence(Request::new()).await.unwrap();
    rig.mock.node("a").fail_next("broken").delay(5 * MS);
    assert_eq!(kind(sequence.run(x(1.0)).await), ErrorKind::KernelFailed);
    assert_eq!(kind(sequence.run(x(1.0).timeout(MS)).await), ErrorKind::DeadlineExceeded);
    drop(sequence.run(x(1.0)));
    assert_eq!(y(sequence.run(x(2.0)).await), 2.0);
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_a_sequence_on_all_its_plans() {
    let rig = narrow().await;
    let other = rig.executor.load(&chain(&["b"])).await.unwrap();
    let sequence = rig.plan.sequence(Request::new()).await.unwrap();
    let mut stopping = rig.executor.shutdown().boxed();
    for _ in 0..3 {
        settle().await;
        assert!(futures::poll!(&mut stopping).is_pending());
        assert_eq!(y(sequence.run(x(1.0)).await), 1.0);
        assert_eq!(y(sequence.run_on(&other, x(2.0)).await), 2.0);
    }
    assert_eq!(kind(rig.plan.sequence(Request::new()).await), ErrorKind::ShuttingDown);
    drop(sequence);
    stopping.await;
    assert_eq!(rig.mock.loaded_kernels(), 0);
}

#[tokio::test]
async fn state_goes_from_step_to_step_in_one_buffer() {
    let graph = from_x_to_y(|graph, x| {
        graph.task("step", x, async |x: Tensor, _| {
            let mut state = x.try_into_mut().expect("nothing else holds the state");
            state.as_mut_slice::<f32>()?[0] += 1.0;
            Ok(state.freeze())
        })
    });
    let sequence = Rig::new(&graph).await.plan.sequence(Request::new()).await.unwrap();
    let mut state = Tensor::from(vec![0.0_f32; 1000]);
    let address = state.as_slice::<f32>().unwrap().as_ptr();
    for _ in 0..10 {
        state = sequence.run(Request::new().input("x", state)).await.unwrap().take("y").unwrap();
    }
    assert_eq!((numbers(&state)[0], state.as_slice().unwrap().as_ptr()), (10.0, address));
}

#[tokio::test]
async fn inputs_belong_to_the_steps() {
    let message =
        "the request for a sequence has inputs or outputs: give those to each of its runs";
    assert_error(narrow().await.plan.sequence(x(1.0)).await, ErrorKind::InvalidInput, message);
}

#[tokio::test(start_paused = true)]
async fn a_step_on_a_second_plan_is_never_refused() {
    let rig = Rig::new(&chain(&["a"])).await;
    let second = rig.executor.load(&chain(&["b"])).await.unwrap();
    let sequence = rig.plan.sequence(Request::new()).await.unwrap();
    y(sequence.run_on(&second, x(1.0)).await);
    assert!(timeout(SECOND, second.unload()).await.is_err());
    y(sequence.run_on(&second, x(1.0)).await);
}

#[tokio::test(start_paused = true)]
async fn a_sequence_keeps_the_version_of_a_plan_that_its_steps_call() {
    let rig = Rig::new(&chain(&["a"])).await;
    let model = rig.plan.clone();
    let calling = Program::task(move |call| {
        let model = model.clone();
        async move { Ok(Tensor::from([call.run(&model, x(0.0)).await?.version() as f32])) }
    });
    let graph = from_x_to_y(|graph, x| graph.node("outer", calling).input(x).output());
    let outer = rig.executor.load(&graph).await.unwrap();
    let sequence = outer.sequence(Request::new()).await.unwrap();
    assert_eq!(y(sequence.run(x(0.0)).await), 1.0);
    drop(rig.plan.replace(&chain(&["a"])).await.unwrap());
    assert_eq!(y(sequence.run(x(0.0)).await), 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_step_in_a_batched_graph_is_never_refused() {
    for has_company in [false, true] {
        let graph = from_x_to_y(|graph, x| {
            let node = graph.node("inner", Program::graph(&chain(&["b"])));
            node.batch(Batching::new(2).wait(5 * MS)).input(x).output()
        });
        let builder = Executor::builder().refuse_early(true);
        let rig = Rig::with(builder, MockDevice::new().slots(1), &graph).await;
        rig.mock.node("b").delay(20 * MS);
        let full = || rig.plan.run(Request::new().input("x", [0.0_f32, 0.0]));
        join_all([full(), full()]).await;
        let _line: Vec<_> = (0..10).map(|_| full()).collect();
        settle().await;
        let sequence = rig.plan.sequence(Request::new().timeout(100 * MS)).await.unwrap();
        let step = sequence.run(x(1.0));
        settle().await;
        let _other = has_company.then(|| rig.plan.run(x(2.0).timeout(100 * MS)));
        assert_eq!(kind(step.await), ErrorKind::DeadlineExceeded, "company: {has_company}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_sequence_keeps_to_its_version_of_a_nested_plan_whoever_shares_its_batch() {
    let executor = Executor::builder().build().unwrap();
    let identity = || from_x_to_y(|_, x| x);
    let inner = executor.load(&identity()).await.unwrap();
    let nested = inner.clone();
    let version = Program::task(async move |call| {
        let version = call.run(&nested, x(0.0)).await?.version();
        Ok(Tensor::from(vec![version as f32; call.input(0)?.len()]))
    });
    let graph = from_x_to_y(|graph, x| {
        graph.node("a", version).batch(Batching::new(2).wait(MS)).input(x).output()
    });
    let plan = executor.load(&graph).await.unwrap();
    let sequence = plan.sequence(Request::new()).await.unwrap();
    let beside_another = async |leads: bool| {
        let runs = match leads {
            true => [sequence.run(x(0.0)), plan.run(x(0.0))],
            false => [plan.run(x(0.0)), sequence.run(x(0.0))],
        };
        let versions: Vec<_> = join_all(runs).await.into_iter().map(y).collect();
        if leads { [versions[0], versions[1]] } else { [versions[1], versions[0]] }
    };
    assert_eq!(beside_another(true).await, [1.0, 1.0]);
    drop(inner.replace(&identity()).await.unwrap());
    for leads in [true, false] {
        assert_eq!(beside_another(leads).await, [1.0, 2.0]);
    }
    assert_eq!(y(sequence.run(x(0.0)).await), 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_sequence_is_measured_as_the_version_that_it_keeps_to() {
    let rig =
        Rig::with(Executor::builder().measure(true), MockDevice::new(), &chain(&["a", "b"])).await;
    let sequence = rig.plan.sequence(Request::new()).await.unwrap();
    drop(rig.plan.replace(&chain(&["c"])).await.unwrap());
    assert_eq!(y(sequence.run(x(1.0)).await), 1.0);
    let nodes = rig.executor.metrics().plans.remove(0).nodes;
    let calls: Vec<_> = nodes.iter().map(|node| (&*node.name, node.computing.count())).collect();
    assert_eq!(calls, [("a", 1), ("b", 1), ("c", 0)]);
}
