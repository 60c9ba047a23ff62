//! Several runs in one call.

use std::sync::Arc;
use std::sync::Mutex;
use std::time::Duration;

use fanin::test::{CallState, Gate, MockDevice};
use fanin::{
    Batching, ErrorKind, Executor, Graph, Priority, Program, Request, Run, Signature, Spec, Tensor,
};
use futures::future::join_all;
use tokio::time::Instant;

use tokio::time::sleep;

use crate::support::*;

/// One slot, and a node `a` that returns its input, of any shape.
async fn rig(batching: Batching) -> Rig {
    let mut graph = Graph::builder("test");
    let x = graph.input("x", Spec::f32());
    let y = mocked(&mut graph, "a").batch(batching).input(x).output();
    graph.output("y", y);
    Rig::on(MockDevice::new().slots(1), &graph.build().unwrap()).await
}

/// Starts `requests` in order while another call keeps the device busy, and lets that one go.
pub async fn behind(rig: &Rig, first: Request, requests: Vec<Request>) -> (Gate, Vec<Run>) {
    let gate = rig.mock.node("a").gate();
    let first = rig.plan.run(first);
    gate.reached(1).await;
    let runs = requests.into_iter().map(|request| rig.plan.run(request)).collect();
    settle().await;
    gate.release_one();
    _ = first.await;
    (gate, runs)
}

async fn together(rig: &Rig, requests: Vec<Request>) -> Vec<fanin::Result<Tensor>> {
    let (gate, runs) = behind(rig, x(-1.0), requests).await;
    gate.open();
    join_all(runs).await.into_iter().map(|outputs| outputs?.take("y")).collect()
}

fn rows(numbers: &[f32]) -> Request {
    Request::new().input("x", numbers.to_vec())
}

fn each(numbers: std::ops::Range<u8>) -> Vec<Request> {
    numbers.map(|n| x(n.into())).collect()
}

fn answers(results: Vec<fanin::Result<Tensor>>) -> Vec<Vec<f32>> {
    results.into_iter().map(|result| numbers(&result.unwrap())).collect()
}

#[tokio::test(start_paused = true)]
async fn an_idle_device_takes_a_call_at_once_and_without_a_copy() {
    let rig = rig(Batching::new(8)).await;
    let (input, start) = (Tensor::from(vec![1.0_f32, 2.0]), Instant::now());
    let outputs = rig.plan.run(Request::new().input("x", input.clone())).await.unwrap();
    assert_eq!(start.elapsed(), Duration::ZERO);
    let address = |tensor: &Tensor| tensor.as_slice::<f32>().unwrap().as_ptr();
    assert_eq!(address(outputs.tensor("y").unwrap()), address(&input));
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_go_in_together_and_each_gets_its_own_rows() {
    let rig = rig(Batching::new(4)).await;
    let sent: [&[f32]; 5] = [&[0.0], &[1.0, 2.0], &[3.0, 4.0], &[5.0], &[6.0]];
    assert_eq!(answers(together(&rig, sent.map(rows).into()).await), sent);
    assert_eq!(batches(&rig.mock)[1..], [&[0.0, 1.0, 2.0, 5.0][..], &[3.0, 4.0, 6.0]]);
    rig.assert_healthy().await;
}

#[tokio::test(start_paused = true)]
async fn unlike_shapes_go_in_separate_batches() {
    let rig = rig(Batching::new(16)).await;
    let tensors = [[1, 15], [3, 20], [2, 15], [1, 20]]
        .map(|shape| Tensor::new(shape, vec![shape[0] as f32; shape[0] * shape[1]]).unwrap());
    let requests = tensors.iter().map(|tensor| Request::new().input("x", tensor.clone()));
    let results = together(&rig, requests.collect()).await;
    assert!(results.into_iter().map(Result::unwrap).eq(tensors));
    let shape = |call: &fanin::test::RecordedCall| call.inputs[0].ty().to_string();
    assert!(rig.mock.calls()[1..].iter().map(shape).eq(["f32[3, 15]", "f32[4, 20]"]));
}

#[tokio::test(start_paused = true)]
async fn a_request_over_the_limit_is_split_and_rejoined_in_order() {
    let rig = rig(Batching::new(3)).await;
    let many: Vec<_> = (0..100_u8).map(f32::from).collect();
    let results = together(&rig, vec![rows(&many), x(200.0)]).await;
    assert_eq!(answers(results), [&many[..], &[200.0]]);
    let batches = batches(&rig.mock);
    assert!(batches.iter().all(|batch| batch.len() <= 3));
    let small = batches.iter().position(|batch| batch.contains(&200.0)).unwrap();
    assert!(small < 10, "a small request waited for {small} parts of a large one");
}

#[tokio::test]
async fn a_request_of_no_rows_reaches_no_device() {
    let signature =
        Signature::new().input("x", Spec::f32().dim("n")).output("y", Spec::i64().dim("n").dim(7));
    let program = Program::new("anything", ()).with_signature(signature);
    let declared = from_x_to_y(|graph, x| {
        graph.node("a", program).on("mock").batch(Batching::new(4)).input(x).output()
    });
    let declared = Rig::new(&declared).await;
    let outputs = declared.plan.run(rows(&[])).await.unwrap();
    assert_eq!(outputs.tensor("y").unwrap().to_string(), "i64[0, 7]");

    let undeclared = rig(Batching::new(4)).await;
    let message =
        "node \"a\": the inputs have no rows, and the kernel does not declare its outputs";
    assert_error(undeclared.plan.run(rows(&[])).await, ErrorKind::InvalidInput, message);
    assert!(declared.mock.calls().is_empty() && undeclared.mock.calls().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_output_that_does_not_follow_the_batch_is_an_error_for_all() {
    let rig = rig(Batching::new(4)).await;
    rig.mock.node("a").reply(|_| Ok(Tensor::from([7.0_f32])));
    let message = r#"node "a": output 0 does not follow the batch: expected 2 rows, got f32[1]"#;
    for result in together(&rig, each(0..2)).await {
        assert_error(result, ErrorKind::InvalidReply, message);
    }
    assert_error(rig.plan.run(rows(&[1.0, 2.0])).await, ErrorKind::InvalidReply, message);
}

#[tokio::test(start_paused = true)]
async fn one_bad_request_fails_alone_unless_isolation_is_off() {
    for (isolates, panics) in [(true, false), (true, true), (false, false)] {
        let rig = rig(Batching::new(8).isolate(isolates)).await;
        rig.mock.node("a").reply(move |call| match numbers(call.input(0)?).contains(&3.0) {
            true if panics => std::panic::resume_unwind(Box::new("corrupt")),
            true => anyhow::bail!("corrupt"),
            false => Ok(call.take_input(0)?),
        });
        for (n, result) in together(&rig, each(0..8)).await.into_iter().enumerate() {
            let shared = r#"node "a": a batch that 8 calls shared failed: corrupt"#;
            match (isolates, n) {
                (false, _) => assert_error(result, ErrorKind::KernelFailed, shared),
                (true, 3) if panics => assert_eq!(kind(result), ErrorKind::Panicked),
                (true, 3) => assert_error(result, ErrorKind::KernelFailed, r#"node "a": corrupt"#),
                (true, _) => assert_eq!(numbers(&result.unwrap()), [n as f32]),
            }
        }
        rig.assert_healthy().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_goes_on_while_any_member_wants_it() {
    let rig = rig(Batching::new(8)).await;
    let (gate, mut runs) = behind(&rig, x(-1.0), each(0..3)).await;
    gate.reached(2).await;
    let last = runs.pop().unwrap();
    drop(runs);
    settle().await;
    gate.open();
    assert_eq!(y(last.await), 2.0);

    let (gate, runs) = behind(&rig, x(-1.0), each(0..3)).await;
    gate.reached(2).await;
    drop(runs);
    settle().await;
    let states = rig.mock.calls().into_iter().map(|call| call.state);
    assert!(states.eq([CallState::Replied; 3].into_iter().chain([CallState::Cancelled])));
    gate.open();
    rig.assert_healthy().await;
}

#[tokio::test(start_paused = true)]
async fn expired_and_abandoned_calls_are_in_no_batch() {
    let rig = rig(Batching::new(8)).await;
    let gate = rig.mock.node("a").gate();
    let requests = [x(0.0), x(1.0).timeout(5 * MS), x(2.0), x(3.0), x(4.0)];
    let mut runs = Vec::from(requests.map(|request| rig.plan.run(request)));
    tokio::time::sleep(9 * MS).await;
    drop(runs.remove(3));
    gate.open();
    join_all(runs).await;
    assert_eq!(batches(&rig.mock), [&[0.0][..], &[2.0, 4.0]]);
}

#[tokio::test(start_paused = true)]
async fn higher_priorities_get_the_places_in_a_batch() {
    let rig = rig(Batching::new(2)).await;
    let urgent = |n| x(n).priority(Priority::High);
    together(&rig, vec![x(0.0), x(1.0), urgent(2.0), urgent(3.0)]).await;
    assert_eq!(batches(&rig.mock)[1..], [[2.0, 3.0], [0.0, 1.0]]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_when_it_is_over_the_batch_is_full_or_a_deadline_nears() {
    let rig = rig(Batching::new(3).wait(40 * MS)).await;
    let took = async |requests: Vec<Request>| {
        let start = Instant::now();
        let runs: Vec<_> = requests.into_iter().map(|request| rig.plan.run(request)).collect();
        assert!(join_all(runs).await.iter().all(Result::is_ok));
        start.elapsed()
    };
    assert_eq!(took(each(0..2)).await, 40 * MS);
    assert_eq!(took(each(0..3)).await, Duration::ZERO);
    assert_eq!(took(vec![x(0.0), x(1.0).timeout(20 * MS)]).await, 10 * MS);
    assert!(batches(&rig.mock).iter().map(Vec::len).eq([2, 3, 2]));
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_no_larger_than_its_tightest_deadline_allows() {
    let sizes = Arc::new(Mutex::new(Vec::new()));
    let seen = sizes.clone();
    let ten_ms_a_row = Program::task(async move |mut call| {
        let input = call.take_input(0)?;
        seen.lock().unwrap().push(input.len());
        tokio::time::sleep(10 * MS * input.len() as u32).await;
        Ok(input)
    });
    let graph = from_x_to_y(|graph, x| {
        graph.node("a", ten_ms_a_row).on("one").batch(Batching::new(16)).input(x).output()
    });
    let executor = Executor::builder().device("one", fanin::Host::new().slots(1)).build().unwrap();
    let plan = executor.load(&graph).await.unwrap();
    for size in [1, 2, 4, 8] {
        plan.run(rows(&vec![0.0; size])).await.unwrap();
    }
    let requests = [x(0.0), x(1.0).timeout(55 * MS)].into_iter().chain(each(2..14));
    let runs: Vec<_> = requests.map(|request| plan.run(request)).collect();
    assert!(join_all(runs).await.iter().all(Result::is_ok));
    assert_eq!(sizes.lock().unwrap()[4..], [1, 4, 9]);
}

#[tokio::test(start_paused = true)]
async fn only_calls_with_equal_settings_go_together() {
    let graph = from_x_to_y(|graph, x| {
        let setting = graph.input("setting", Spec::f32().dim(2));
        let weights = graph.constant("weights", Tensor::from([5.0_f32; 3]));
        let node = mocked(graph, "a").batch(Batching::new(8).share("setting"));
        node.inputs([x, setting, weights]).output()
    });
    let rig = Rig::on(MockDevice::new().slots(1), &graph).await;
    let with = |n: u8| x(n.into()).input("setting", [f32::from(n % 2); 2]);
    let (gate, runs) = behind(&rig, with(9), (0..4).map(with).collect()).await;
    gate.open();
    assert!(join_all(runs).await.into_iter().map(y).eq([0.0, 1.0, 2.0, 3.0]));
    assert_eq!(batches(&rig.mock)[1..], [[0.0, 2.0], [1.0, 3.0]]);
    let last = rig.mock.calls().pop().unwrap().inputs;
    assert!(last[1..].iter().map(|it| numbers(it.get().unwrap())).eq([&[1.0; 2][..], &[5.0; 3]]));
}

#[tokio::test(start_paused = true)]
async fn a_kernel_reads_each_members_context_and_a_member_gets_its_own_buffer() {
    let rig = rig(Batching::new(8)).await;
    rig.mock.node("a").reply(|call| {
        assert_eq!(call.context::<f32>().is_ok(), call.members().len() == 1);
        let contexts = call.members().iter().map(|member| member.context::<f32>().copied());
        Ok(Tensor::from(contexts.collect::<Result<Vec<_>, _>>()?))
    });
    let buffer = vec![0.0_f32; 8];
    let address = buffer.as_ptr();
    let requests =
        vec![x(0.0).context(10.0_f32).output_into("y", buffer), x(0.0).context(20.0_f32)];
    let results = together(&rig, requests).await;
    assert_eq!(results[0].as_ref().unwrap().as_slice::<f32>().unwrap().as_ptr(), address);
    assert_eq!(answers(results), [[10.0], [20.0]]);
}

#[tokio::test]
async fn a_node_that_cannot_be_batched_is_refused_at_load() {
    let rig = Rig::new(&chain(&["a"])).await;
    let declared = |input: Spec, output: Spec, batching| {
        let signature = Signature::new().input("x", input).output("y", output);
        let program = Program::new("anything", ()).with_signature(signature);
        from_x_to_y(|graph, x| {
            graph.node("a", program).on("mock").batch(batching).input(x).output()
        })
    };
    let (free, fixed, four) = (|| Spec::f32().dim("n"), Spec::f32().dim(1), || Batching::new(4));
    let cases = [
        (declared(free(), free(), Batching::new(0)), "a batch needs room for at least 1 row"),
        (
            declared(free(), fixed.clone(), four()),
            "output \"y\" cannot follow a batch: it is f32[1]",
        ),
        (declared(fixed, free(), four()), "input \"x\" cannot follow a batch: it is f32[1]"),
        (declared(free(), free(), four().share("x")), "no input has rows to batch"),
        (
            declared(free(), free(), four().share("z")),
            "its batching names no input \"z\" (inputs: \"x\")",
        ),
        (declared(free(), free(), four().pad(["m"], 9)), "no input has a dimension \"m\" to pad"),
        (
            declared(free(), free(), four().pad(["n"], 9)),
            "dimension \"n\" cannot be padded in input \"x\"",
        ),
        (
            declared(free(), free(), four().pad_with("x", 1_i64)),
            "input \"x\" is padded with i64, but it is f32[n]",
        ),
        (
            single(|node| node.batch(four().pad(["n"], 9))),
            "padding needs a kernel with a signature",
        ),
    ];
    for (graph, message) in cases {
        let message = format!("node \"a\": {message}");
        assert_error(rig.executor.load(&graph).await, ErrorKind::InvalidGraph, &message);
    }
}

#[tokio::test(start_paused = true)]
async fn one_slow_batch_does_not_end_batching_for_ever() {
    for first_batch in [10 * MS, 300 * MS] {
        let graph = single(|node| node.batch(Batching::new(8)));
        let rig = Rig::on(MockDevice::new().slots(1), &graph).await;
        rig.mock.node("a").delay(10 * MS);
        let first = rig.plan.run(x(0.0));
        settle().await;
        rig.mock.node("a").delay(first_batch);
        join_all([first, rig.plan.run(x(1.0)), rig.plan.run(x(2.0))]).await;
        rig.mock.node("a").delay(10 * MS);
        sleep(3600 * SECOND).await;
        let mut on_time = 0;
        for _ in 0..20 {
            let runs = join_all((0..60).map(|_| rig.plan.run(x(1.0).timeout(250 * MS)))).await;
            on_time += runs.iter().filter(|run| run.is_ok()).count();
        }
        assert_eq!(on_time, 1200, "after a first batch of {first_batch:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_batch_is_halved_and_counted() {
    let builder = Executor::builder().measure(true);
    let rig = Rig::with(
        builder,
        MockDevice::new().slots(1),
        &single(|node| node.batch(Batching::new(32))),
    )
    .await;
    rig.mock.node("a").reply(|call| {
        anyhow::ensure!(!numbers(call.input(0)?).contains(&21.0), "corrupt");
        Ok(call.take_input(0)?)
    });
    for (n, result) in together(&rig, each(0..32)).await.into_iter().enumerate() {
        assert_eq!(result.ok().map(|it| numbers(&it)), (n != 21).then(|| vec![n as f32]));
    }
    let mut sizes: Vec<_> = batches(&rig.mock)[1..].iter().map(Vec::len).collect();
    sizes.sort_by(|a, b| b.cmp(a));
    assert_eq!(sizes, [32, 16, 16, 8, 8, 4, 4, 2, 2, 1, 1]);
    assert_eq!(rig.executor.metrics().plans[0].nodes[0].failed_batches, 5);
    rig.assert_healthy().await;
}

#[tokio::test(start_paused = true)]
async fn a_long_queue_can_be_drained_or_cancelled() {
    const RUNS: usize = 4000;
    let graph = single(|node| node.batch(Batching::new(8)));
    let builder = limited(RUNS + 1, 0).refuse_early(true);
    let rig = Rig::with(builder, MockDevice::new().slots(1), &graph).await;
    let requests = || (0..RUNS).map(|n| x(n as f32).timeout(SECOND)).collect();
    let answers = answers(together(&rig, requests()).await);
    assert!(answers.iter().enumerate().all(|(n, answer)| answer == &[n as f32]));
    assert_eq!(rig.mock.calls().len(), 1 + RUNS / 8);

    let rig = Rig::with(limited(RUNS + 1, 0), MockDevice::new().slots(1), &graph).await;
    let (_gate, runs) = behind(&rig, x(-1.0), requests()).await;
    drop(runs);
    settle().await;
    assert!(rig.executor.gauges().is_at_rest() && rig.mock.calls().len() <= 2);
}

#[tokio::test(start_paused = true)]
async fn a_split_call_lets_other_tasks_run_and_endless_empty_rows_are_refused() {
    let mut graph = Graph::builder("test");
    let x = graph.input("x", Spec::any());
    let calls = Arc::new(Mutex::new(0));
    let counted = calls.clone();
    let forward = Program::task(async move |mut call| {
        *counted.lock().unwrap() += 1;
        Ok(call.take_input(0)?)
    });
    let y = graph.node("a", forward).batch(Batching::new(1)).input(x).output();
    graph.output("y", y);
    let rig = Rig::new(&graph.build().unwrap()).await;

    let run = rig.plan.run(rows(&[0.0; 50_000]));
    while *calls.lock().unwrap() == 0 {
        tokio::task::yield_now().await;
    }
    drop(run);
    settle().await;
    assert!(*calls.lock().unwrap() < 25_000, "it could not be cancelled");

    let empty =
        |rows: usize| Request::new().input("x", Tensor::new([rows, 0], Vec::<i64>::new()).unwrap());
    let message =
        r#"node "a": its inputs have 1099511627776 empty rows, and at most 65536 are split"#;
    assert_error(rig.plan.run(empty(1 << 40)).await, ErrorKind::InvalidInput, message);
    assert_eq!(rig.plan.run(empty(5)).await.unwrap().tensor("y").unwrap().shape(), [5, 0]);
}
