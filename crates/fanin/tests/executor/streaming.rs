//! Items and outputs that reach the caller while a run goes on.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use fanin::graph::NodeBuilder;
use fanin::{
    Batching, Call, ErrorKind, Graph, Inputs, Plan, Program, Request, Retry, RunStream, Signature,
    Spec, Tensor, Type,
};
use futures::{StreamExt, TryStreamExt};
use tokio::time::sleep;

use crate::support::*;

/// Emits the numbers below `n` to `items`, and counts in `sent` how many have gone. It then fails if `n` is 3.
fn counter(
    sent: &Arc<AtomicU32>,
    options: impl FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_> + Send + Sync + 'static,
) -> fanin::GraphBuilder {
    let (mut graph, sent) = (Graph::builder("count"), sent.clone());
    let (n, items) = (graph.input_value::<u32>("n"), graph.channel::<u32>("items"));
    let total = graph.task("count", (n, items).with(options), async move |(n, items), _| {
        for item in 0..n {
            items.emit(item).await?;
            sent.fetch_add(1, SeqCst);
        }
        if n == 3 { Err(unavailable()) } else { Ok(n) }
    });
    graph.output("total", total);
    graph
}

fn n(n: u32) -> Request {
    Request::new().value("n", n)
}

fn stream(plan: &Plan, request: Request) -> RunStream<u32> {
    plan.run_streaming(request, "items")
}

async fn all(stream: &mut RunStream<u32>) -> Vec<Result<u32, ErrorKind>> {
    stream.map_err(|error| error.kind()).collect().await
}

#[tokio::test(start_paused = true)]
async fn items_come_in_order_with_back_pressure_and_then_the_result() {
    let sent = Arc::default();
    let plan = load(counter(&sent, |node| node)).await;
    let mut items = stream(&plan, n(100));
    settle().await;
    assert_eq!(sent.load(SeqCst), 32);
    assert_eq!(all(&mut items).await, (0..100).map(Ok).collect::<Vec<_>>());
    assert_eq!(items.finish().await.unwrap().take::<u32>("total").unwrap(), 100);
    assert_eq!(node_metrics(&plan, "count").emitted_items, 100);

    // Neither a caller who skips the items nor one who never asks for them holds the run up.
    assert!(stream(&plan, n(100)).finish().await.is_ok() && plan.run(n(100)).await.is_ok());
    assert!(plan.graph().inputs().map(|it| it.name()).eq(["n"]));
}

#[tokio::test(start_paused = true)]
async fn an_error_follows_the_items_before_it_and_nothing_is_emitted_twice() {
    let sent = Arc::default();
    let plan = load(counter(&sent, |node| node.retry(Retry::new(5)))).await;
    let mut items = stream(&plan, n(3));
    assert_eq!(all(&mut items).await, [Ok(0), Ok(1), Ok(2), Err(ErrorKind::Unavailable)]);
    assert_eq!((kind(items.finish().await), sent.load(SeqCst)), (ErrorKind::Unavailable, 3));
    // Nobody has seen the items of a plain run, so it is retried.
    assert_eq!(
        (kind(plan.run(n(3)).await), sent.load(SeqCst)),
        (ErrorKind::Unavailable, 3 + 5 * 3)
    );

    let wrong = plan.run_streaming::<String>(n(1), "items").finish().await;
    let message =
        r#"input "items": expected a channel of u32, got a channel of alloc::string::String"#;
    assert_error(wrong, ErrorKind::InvalidInput, message);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_stream_cancels_the_run_and_a_reader_who_stops_meets_the_deadline() {
    let plan = load(counter(&Arc::default(), |node| node)).await;
    let (dropped, mut ignored) = (stream(&plan, n(100)), stream(&plan, n(100).timeout(SECOND)));
    settle().await;
    drop(dropped);
    assert_eq!(timed(plan.executor().shutdown()).await.1, 999);
    let items = all(&mut ignored).await;
    assert_eq!((items.len(), items[32]), (33, Err(ErrorKind::DeadlineExceeded)));
}

#[tokio::test]
async fn a_blocking_closure_emits_until_its_reader_has_gone() {
    let mut graph = Graph::builder("endless");
    let items = graph.channel::<u32>("items");
    let done = graph
        .blocking("count", items, |items, _| Ok((0..).try_for_each(|n| items.blocking_emit(n))?));
    graph.output("done", done);
    let plan = load(graph).await;
    let first: Vec<_> =
        plan.run_streaming(Request::new(), items).take(100).try_collect().await.unwrap();
    assert!(first.into_iter().eq(0..100));
    plan.executor().shutdown().await;
}

#[tokio::test(start_paused = true)]
async fn of_two_hedged_attempts_only_the_first_to_emit_does() {
    let (mut graph, attempts) = (Graph::builder("hedged"), Arc::new(AtomicU32::new(0)));
    let items = graph.channel::<u32>("items");
    let winner = graph.task("a", items.with(|node| node.hedge(10 * MS)), async move |items, _| {
        let attempt = attempts.fetch_add(1, SeqCst);
        sleep([30 * MS, 5 * MS][attempt as usize]).await;
        for _ in 0..2 {
            items.emit(attempt).await?;
            sleep(20 * MS).await;
        }
        Ok(attempt)
    });
    graph.output("winner", winner);
    let mut items = stream(&load(graph).await, Request::new());
    assert_eq!(all(&mut items).await, [Ok(1), Ok(1)]);
    assert_eq!(items.finish().await.unwrap().take(winner).unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_hedged_attempt_that_has_emitted_decides_the_result() {
    for fails in [false, true] {
        let (mut graph, attempts) = (Graph::builder("hedged"), Arc::new(AtomicU32::new(0)));
        let items = graph.channel::<u32>("items");
        let hedged = items.with(|node| node.hedge(10 * MS));
        let winner = graph.task("a", hedged, async move |items, _| {
            let attempt = attempts.fetch_add(1, SeqCst);
            sleep(20 * MS).await;
            if items.emit(attempt).await.is_ok() {
                sleep(if fails { MS } else { SECOND }).await;
                anyhow::ensure!(!fails, unavailable());
            }
            Ok(attempt)
        });
        graph.output("winner", winner);
        let mut items = stream(&load(graph).await, Request::new());
        assert_eq!(items.next().await.unwrap().unwrap(), 0);
        let result = items.finish().await.map(|mut outputs| outputs.take(winner).unwrap());
        assert_eq!(result.ok(), (!fails).then_some(0));
    }
}

/// Emits each of its rows.
fn echo(options: Batching) -> fanin::GraphBuilder {
    let mut graph = Graph::builder("echo");
    let (rows, items) = (graph.input("x", Spec::f32().dim("n")), graph.channel::<u32>("items"));
    let inputs = (rows, items).with(|node| node.batch(options));
    let same = graph.task("echo", inputs, async |(rows, items): (Tensor, _), _| {
        for number in numbers(&rows) {
            sleep((9 - number as u32) * MS).await;
            items.emit(number as u32).await?;
        }
        Ok(rows)
    });
    graph.output("y", same);
    graph
}

#[tokio::test(start_paused = true)]
async fn closures_and_graphs_that_are_read_go_alone_and_the_others_are_batched() {
    let batching = || Batching::new(2).wait(MS);
    let mut outer = Graph::builder("outer");
    let (rows, items) = (outer.input("x", Spec::f32().dim("n")), outer.channel::<u32>("items"));
    let inner = Program::graph(&echo(Batching::new(1)).build().unwrap());
    let same = outer.node("inner", inner).batch(batching()).input(rows).emits(items).output();
    outer.output("y", same);
    for plan in [load(echo(batching())).await, load(outer).await] {
        let (mut one, mut two) = (stream(&plan, x(1.0)), stream(&plan, x(2.0)));
        let unread = [plan.run(x(3.0)), plan.run(x(4.0))];
        assert_eq!([all(&mut one).await, all(&mut two).await], [[Ok(1)], [Ok(2)]]);
        assert_eq!(futures::future::join_all(unread).await.into_iter().map(y).sum::<f32>(), 7.0);
        let split = Request::new().input("x", [1.0_f32, 2.0, 3.0, 4.0]);
        assert_eq!(all(&mut stream(&plan, split)).await, [1, 2, 3, 4].map(Ok));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_who_leaves_a_batch_does_not_fail_the_others_and_no_row_is_emitted_twice() {
    let program = Program::task(async |call: Call| {
        for member in call.members().iter().chain(call.members()) {
            sleep(5 * MS).await;
            member.emitter(1)?.emit(numbers(member.input(0)?)[0] as u32).await?;
        }
        Ok(call.input(0)?.clone())
    });
    let rows = || Spec::f32().dim("n");
    let signature = Signature::new().input("x", rows()).input("items", Type::channel::<u32>());
    let program = program.with_signature(signature.output("y", rows()).hinted());
    let mut graph = Graph::builder("batched");
    let (input, items) = (graph.input("x", rows()), graph.channel::<u32>("items"));
    let node = graph.node("a", program).batch(Batching::new(2).wait(MS));
    let same = node.input(input).emits(items).output();
    graph.output("y", same);
    let plan = load(graph).await;

    // Hinted shapes are checked by one more call with the first row.
    let split = Request::new().input("x", [1.0_f32, 2.0, 3.0, 4.0]);
    assert_eq!(all(&mut stream(&plan, split)).await, [1, 1, 3, 3].map(Ok));

    let (mut leaving, mut staying) = (stream(&plan, x(1.0)), stream(&plan, x(2.0)));
    leaving.next().await.unwrap().unwrap();
    drop(leaving);
    assert_eq!(all(&mut staying).await, [Ok(2); 2]);
}

#[tokio::test(start_paused = true)]
async fn each_member_of_a_batch_emits_to_its_own_caller_once() {
    let mut graph = Graph::builder("batched");
    let (rows, items) = (graph.input("x", Spec::f32().dim("n")), graph.channel::<u32>("items"));
    let program = Program::task(async |call: Call| {
        for member in call.members() {
            for number in numbers(member.input(0)?) {
                member.emitter(1)?.emit(number as u32 * 10 + call.members().len() as u32).await?;
            }
        }
        anyhow::ensure!(!numbers(call.input(0)?).contains(&9.0), "not nine");
        Ok(call.input(0)?.clone())
    });
    let same =
        graph.node("a", program).batch(Batching::new(3).wait(MS)).input(rows).emits(items).output();
    graph.output("y", same);
    let plan = load(graph).await;

    let (mut one, mut two, unread) =
        (stream(&plan, x(1.0)), stream(&plan, x(2.0)), plan.run(x(3.0)));
    assert_eq!(
        (all(&mut one).await, all(&mut two).await, y(unread.await)),
        (vec![Ok(13)], vec![Ok(23)], 3.0)
    );
    // The pieces of a call that is split all emit.
    assert_eq!(
        all(&mut stream(&plan, Request::new().input(rows, [1.0_f32; 4]))).await,
        [Ok(11); 4]
    );

    let (mut innocent, mut guilty, unread) =
        (stream(&plan, x(1.0)), stream(&plan, x(9.0)), plan.run(x(3.0)));
    assert_eq!(all(&mut innocent).await, [Ok(13), Err(ErrorKind::KernelFailed)]);
    assert_eq!(
        (all(&mut guilty).await, y(unread.await)),
        (vec![Ok(93), Err(ErrorKind::KernelFailed)], 3.0)
    );
}

#[tokio::test(start_paused = true)]
async fn items_pass_out_of_graphs_and_maps_whose_retries_they_stop() {
    let sent = Arc::default();
    let inner = counter(&sent, |node| node).build().unwrap();
    let mut graph = Graph::builder("outer");
    let (one, list, items) = (
        graph.input_value::<u32>("n"),
        graph.input_value::<Vec<u32>>("list"),
        graph.channel::<u32>("items"),
    );
    let nested = graph
        .node("nested", Program::graph(&inner))
        .retry(Retry::new(3))
        .input(one)
        .emits(items)
        .output_value::<u32>();
    let mapped = graph
        .map("map", &inner)
        .each("n", list)
        .forward("items", items)
        .concurrency(1)
        .collect::<u32>("total");
    let plan = load(graph).await;

    assert_eq!(
        all(&mut stream(&plan, n(3).output(nested))).await,
        [Ok(0), Ok(1), Ok(2), Err(ErrorKind::Unavailable)]
    );
    assert_eq!(sent.load(SeqCst), 3);
    assert_eq!(
        all(&mut stream(&plan, Request::new().value(list, vec![2, 1]).output(mapped))).await,
        [Ok(0), Ok(1), Ok(0)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_channel_holds_across_a_replacement_and_in_a_sequence() {
    let mut first = Graph::builder("count");
    let (total, items) = (first.input_value::<u32>("n"), first.channel::<u32>("items"));
    first.output("total", total);
    let plan = load(first).await;
    let sequence = plan.sequence(Request::new()).await.unwrap();
    plan.replace(&counter(&Arc::default(), |node| node).build().unwrap()).await.unwrap();
    assert_eq!(all(&mut plan.run_streaming(n(2), items)).await, [Ok(0), Ok(1)]);
    assert_eq!(all(&mut sequence.run_streaming(n(2), items)).await, []);

    let mut without = Graph::builder("count");
    let total = without.input_value::<u32>("n");
    without.output("total", total);
    let message = r#"graph "count" cannot replace "count": it has no channel "items""#;
    assert_error(plan.replace(&without.build().unwrap()).await, ErrorKind::InvalidGraph, message);

    let cached = counter(&Arc::default(), |node| node.cache(fanin::Cache::new(1 << 20)));
    let error = plan.executor().load(&cached.build().unwrap()).await.unwrap_err();
    assert!(error.to_string().contains("it emits to \"items\", so it cannot be cached"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn an_output_can_be_taken_as_soon_as_it_is_ready() {
    let rig = Rig::new(&chain(&["a", "b"])).await;
    rig.mock.node("a").delay(10 * MS);
    rig.mock.node("b").delay(SECOND);
    let request = || x(1.0).output("a").output("y");
    let mut run = rig.plan.run(request());
    let (early, took) = timed(run.output::<Tensor>("a")).await;
    assert_eq!((numbers(&early.unwrap()), took), (vec![1.0], 10));
    assert_error(
        run.output::<Tensor>("x").await,
        ErrorKind::InvalidInput,
        r#"output "x" was not asked for"#,
    );
    assert_eq!(numbers(&run.output("y").await.unwrap()), [1.0]);
    assert_eq!(number(&run.await.unwrap(), "a"), 1.0);

    let mut run = rig.plan.run(request().timeout(100 * MS));
    assert_eq!(
        [kind(run.output::<Tensor>("y").await), kind(run.await)],
        [ErrorKind::DeadlineExceeded; 2]
    );

    // An output that comes after more items than may be unread.
    let mut items = stream(&load(counter(&Arc::default(), |node| node)).await, n(100));
    assert_eq!(items.output::<u32>("total").await.unwrap(), 100);
    assert_eq!(all(&mut items).await, (0..100).map(Ok).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn waiting_for_an_output_keeps_a_bounded_number_of_items_and_loses_none() {
    let sent = Arc::default();
    let mut items = stream(&load(counter(&sent, |node| node)).await, n(70_000));
    let message = "the run has emitted 65536 items before this output: read them first";
    assert_error(items.output::<u32>("total").await, ErrorKind::QueueFull, message);
    settle().await;
    assert_eq!(sent.load(SeqCst), 65_536 + 32);

    let first: Vec<_> = items.by_ref().take(10_000).try_collect().await.unwrap();
    assert_eq!(items.output::<u32>("total").await.unwrap(), 70_000);
    let rest: Vec<_> = items.try_collect().await.unwrap();
    assert!(first.into_iter().chain(rest).eq(0..70_000));
}

#[tokio::test]
async fn a_channel_can_be_wired_by_name() {
    let mut graph = Graph::builder("named");
    let (rows, items) = (graph.input("x", Spec::f32().dim("n")), graph.channel::<u32>("items"));
    let ports =
        Signature::new().input("x", Spec::f32()).optional_input("out", Type::channel::<u32>());
    let program = Program::task(async |call: Call| {
        call.emitter(1)?.emit(7_u32).await?;
        Ok(call.input(0)?.clone())
    });
    let node = graph.node("a", program.with_signature(ports.output("y", Spec::f32())));
    let same = node.named_emits("out", items).named_input("x", rows).output();
    graph.output("y", same);
    assert_eq!(all(&mut stream(&load(graph).await, x(1.0))).await, [Ok(7)]);
}
