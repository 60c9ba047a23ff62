//! A graph for each item.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use fanin::test::MockDevice;
use fanin::{
    Batching, ErrorKind, Executor, Graph, Inputs, MapBuilder, Priority, Request, Retry, Spec,
    Tensor, Value,
};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::support::*;

/// Sleeps for `n` milliseconds and gives `n * factor`. It fails for 13.
fn slow_product() -> (Graph, [Value<u32>; 3]) {
    let mut graph = Graph::builder("product");
    let (n, factor) = (graph.input_value::<u32>("n"), graph.input_value::<u32>("factor"));
    let product = graph.task("multiply", (n, factor), async |(n, factor): (u32, u32), _| {
        sleep(n * MS).await;
        anyhow::ensure!(n != 13, "unlucky");
        Ok(n * factor)
    });
    graph.output("product", product);
    (graph.build().unwrap(), [n, factor, product])
}

async fn products<T>(finish: impl FnOnce(MapBuilder<'_>, Value<u32>) -> Value<T>) -> fanin::Plan {
    let ((body, [n, factor, product]), mut graph) = (slow_product(), Graph::builder("products"));
    let (list, ten) = (graph.input_value::<Vec<u32>>("list"), graph.constant("ten", 10_u32));
    let all = finish(graph.map("map", &body).each(n, list).share(factor, ten), product);
    graph.output("all", all);
    load(graph).await
}

fn list(items: impl Into<Vec<u32>>) -> Request {
    Request::new().value("list", items.into())
}

/// Maps the rows of `x` through `body`.
fn over_rows(body: impl Into<fanin::MapBody>, concurrency: usize) -> Graph {
    from_x_to_y(|graph, x| {
        graph.map("map", body).each_row("x", x).concurrency(concurrency).stack("y")
    })
}

fn rows(numbers: &[f32]) -> Request {
    Request::new().input("x", numbers.to_vec())
}

#[tokio::test(start_paused = true)]
async fn results_come_in_order_and_a_slow_item_holds_up_no_other() {
    let plan = products(|map, product| map.concurrency(2).collect(product)).await;
    let (outputs, took) = timed(plan.run(list([90, 10, 20, 30]))).await;
    assert_eq!(
        (outputs.unwrap().take::<Vec<u32>>("all").unwrap(), took),
        (vec![900, 100, 200, 300], 90)
    );
    assert!(plan.run(list([])).await.unwrap().take::<Vec<u32>>("all").unwrap().is_empty());
    assert_eq!(node_metrics(&plan, "map").mapped_items, 4);
}

#[tokio::test(start_paused = true)]
async fn its_items_in_flight_are_bounded_by_default_and_share_one_admission() {
    let rig = Rig::with(
        limited(2, 0),
        MockDevice::new(),
        &from_x_to_y(|graph, x| graph.map("map", &chain(&["a"])).each_row("x", x).stack("y")),
    )
    .await;
    let (gate, all) = (rig.mock.node("a").gate(), vec![1.0; 1000]);
    let runs = [rig.plan.run(rows(&all)), rig.plan.run(rows(&all))];
    settle().await;
    assert_eq!(rig.executor.gauges().runs, 2 + 2 * 32);
    // Shutting down lets accepted runs start their other items.
    let (answers, ()) = tokio::join!(join_all(runs), async {
        tokio::join!(rig.executor.shutdown(), async { gate.open() });
    });
    assert!(answers.iter().all(|it| it.as_ref().unwrap().slice::<f32>("y").unwrap() == all));
}

#[tokio::test(start_paused = true)]
async fn the_first_failure_ends_it_unless_each_item_keeps_its_result() {
    let message = r#"node "map" > "multiply": item 1: unlucky"#;
    let plan = products(|map, product| map.collect(product)).await;
    let (result, took) = timed(plan.run(list([500, 13, 1]))).await;
    assert_error(result, ErrorKind::KernelFailed, message);
    settle().await;
    assert_eq!(took, 13);
    assert_at_rest(&plan.executor());

    let plan = products(|map, product| map.collect_results(product)).await;
    let mut outputs = plan.run(list([500, 13, 1])).await.unwrap();
    let all: Vec<fanin::Result<u32>> = outputs.take("all").unwrap();
    let all: Vec<_> = all.into_iter().map(|it| it.map_err(|error| error.to_string())).collect();
    assert_eq!(all, [Ok(5000), Err(r#"node "multiply": unlucky"#.into()), Ok(10)]);
    assert_eq!(failures(&outputs), [message]);
    assert_eq!(kind(plan.run(list([500, 1]).timeout(100 * MS)).await), ErrorKind::DeadlineExceeded);
}

#[tokio::test(start_paused = true)]
async fn items_inherit_the_runs_terms_and_end_with_it() {
    let mut body = Graph::builder("terms");
    let item = body.input_value::<u32>("item");
    let terms = body.task("terms", item, async |item: u32, call| {
        sleep(item * MS).await;
        Ok((
            call.deadline(),
            call.priority(),
            call.tenant().map(String::from),
            *call.context::<char>()?,
            call.run_id(),
        ))
    });
    let mut graph = Graph::builder("outer");
    let items = graph.input_value::<Vec<u32>>("list");
    let all = graph.map("map", &body.build().unwrap()).each(item, items).collect(terms);
    graph.output("all", all);
    let plan = load(graph).await;

    let deadline = Instant::now() + SECOND;
    let request = |items: [u32; 2]| {
        list(items).deadline(deadline).priority(Priority::High).tenant("acme").context('c').id(7)
    };
    let expected = (Some(deadline), Priority::High, Some("acme".into()), 'c', 7.into());
    assert_eq!(
        plan.run(request([1, 2])).await.unwrap().take(all).unwrap(),
        [expected.clone(), expected]
    );

    let token = fanin::CancellationToken::new();
    let (dropped, cancelled) =
        (plan.run(request([900; 2])), plan.run(request([900; 2]).cancel_on(token.clone())));
    settle().await;
    drop(dropped);
    token.cancel();
    assert_eq!(kind(cancelled.await), ErrorKind::Cancelled);
    settle().await;
    assert_at_rest(&plan.executor());
}

#[tokio::test(start_paused = true)]
async fn items_share_batches_with_those_of_other_runs_and_with_the_plans_own_callers() {
    let rig = Rig::new(&single(|node| node.batch(Batching::new(8).wait(MS)))).await;
    let outer = rig.executor.load(&over_rows(&rig.plan, 4)).await.unwrap();
    let runs =
        [outer.run(rows(&[1.0, 2.0])), outer.run(rows(&[3.0, 4.0, 5.0])), rig.plan.run(x(6.0))];
    let answers: Vec<_> = join_all(runs)
        .await
        .into_iter()
        .map(|it| numbers(it.unwrap().tensor("y").unwrap()))
        .collect();
    assert_eq!(answers, [vec![1.0, 2.0], vec![3.0, 4.0, 5.0], vec![6.0]]);
    assert_eq!(batches(&rig.mock).iter().map(Vec::len).collect::<Vec<_>>(), [6]);
}

#[tokio::test(start_paused = true)]
async fn all_items_of_a_run_and_of_a_sequence_use_one_version_of_a_loaded_plan() {
    let rig = Rig::new(&chain(&["old"])).await;
    rig.mock.node("old").delay(10 * MS);
    let outer = rig.executor.load(&over_rows(&rig.plan, 1)).await.unwrap();
    let sequence = outer.sequence(Request::new()).await.unwrap();
    sequence.run(x(0.0)).await.unwrap();
    let run = outer.run(rows(&[1.0, 2.0, 3.0]));
    settle().await;
    rig.plan.replace(&chain(&["new"])).await.unwrap();
    run.await.unwrap();
    sequence.run(x(4.0)).await.unwrap();
    drop(sequence);
    outer.run(x(5.0)).await.unwrap();
    assert_eq!(rig.mock.called_nodes(), ["old", "old", "old", "old", "old", "new"]);

    let itself = rig.plan.replace(&over_rows(&outer, 1)).await;
    assert_error(
        itself,
        ErrorKind::InvalidGraph,
        r#"graph "test" maps the plan that it would replace"#,
    );
    rig.plan.unload().await;
    assert_eq!(
        [kind(outer.check_ready()), kind(outer.run(x(1.0)).await)],
        [ErrorKind::Unloaded; 2]
    );
}

#[tokio::test(start_paused = true)]
async fn items_that_fail_together_do_not_come_back_together() {
    let attempts = Arc::new(Mutex::new(HashSet::new()));
    let (times, start) = (attempts.clone(), Instant::now());
    let body = from_x_to_y(|graph, x| {
        let retried = x.with(|node| node.retry(Retry::new(2).backoff(SECOND, SECOND)));
        graph.task("flaky", retried, async move |x: Tensor, _| {
            times.lock().unwrap().insert(start.elapsed());
            if start.elapsed().is_zero() { Err(unavailable()) } else { Ok(x) }
        })
    });
    Rig::new(&over_rows(&body, 16)).await.plan.run(rows(&[0.0; 16])).await.unwrap();
    assert!(attempts.lock().unwrap().len() > 10, "{attempts:?}");
}

#[tokio::test(start_paused = true)]
async fn several_tensors_go_row_by_row_and_come_back_stacked_even_without_rows() {
    let mut body = Graph::builder("row");
    let (a, b) = (body.input("a", Spec::i64().shape([1, 2])), body.input("b", Spec::f32().dim(1)));
    let signature =
        fanin::Signature::new().input("a", Spec::i64()).output("same", Spec::i64().dim("n").dim(2));
    let same = body.node(
        "same",
        fanin::Program::task(async |call: fanin::Call| Ok(call.input(0)?.clone()))
            .with_signature(signature),
    );
    let same = same.input(a).output();
    let scalar = body.task("scalar", b, async |b: Tensor, _| Ok(b.reshape([])?));
    body.output("same", same);
    body.output("scalar", scalar);
    let mut graph = Graph::builder("rows");
    let (all_a, all_b) = (graph.input("a", Spec::any()), graph.input("b", Spec::any()));
    let stacked = graph
        .map("map", &body.build().unwrap())
        .each_row(a, all_a)
        .each_row(b, all_b)
        .stack_list(["scalar", "same"]);
    graph.output("scalars", stacked[0]);
    graph.output("same", stacked[1]);
    let plan = load(graph).await;

    let run = async |a: Vec<i64>, b: Vec<f32>| {
        let (a, b) = (Tensor::new([a.len() / 2, 2], a).unwrap(), Tensor::from(b));
        let outputs = plan.run(Request::new().input("a", a.clone()).input("b", b.clone())).await?;
        assert_eq!((outputs.tensor("same")?, outputs.tensor("scalars")?), (&a, &b));
        Ok(())
    };
    run(vec![1, 2, 3, 4], vec![5.0, 6.0]).await.unwrap();
    run(vec![], vec![]).await.unwrap();
    let message = r#"node "map": input "b" has 1 items, but "a" has 2"#;
    assert_error(run(vec![1, 2, 3, 4], vec![5.0]).await, ErrorKind::InvalidInput, message);
}

#[tokio::test(start_paused = true)]
async fn without_rows_named_extents_follow_from_the_inputs() {
    let step = |graph: &mut fanin::GraphBuilder, name, input| {
        let tokens = || Spec::f32().dim("n").dim(name);
        let signature = fanin::Signature::new().input("x", tokens()).output("y", tokens());
        let program = fanin::Program::task(async |call: fanin::Call| Ok(call.input(0)?.clone()));
        graph.node(name, program.with_signature(signature)).input(input).output()
    };
    let mut body = Graph::builder("row");
    let row = body.input("x", Spec::any());
    let first = step(&mut body, "first", row);
    let second = step(&mut body, "second", first);
    let mut graph = Graph::builder("rows");
    let all = graph.input("x", Spec::any());
    let stacked = graph.map("map", &body.build().unwrap()).each_row(row, all).stack(second);
    graph.output("y", stacked);
    let none = Tensor::new([0, 24], Vec::<f32>::new()).unwrap();
    let outputs = load(graph).await.run(Request::new().input(all, none.clone())).await.unwrap();
    assert_eq!(outputs.tensor("y").unwrap(), &none);
}

#[tokio::test(start_paused = true)]
async fn rows_that_differ_and_countless_empty_rows_are_refused() {
    let mut body = Graph::builder("row");
    let row = body.input("x", Spec::f32());
    let wide = mocked(&mut body, "a").input(row).output();
    body.output("y", wide);
    let mut graph = Graph::builder("rows");
    let all = graph.input("x", Spec::f32());
    let all = graph.map("map", &body.build().unwrap()).each_row(row, all).stack(wide);
    graph.output("y", all);
    let rig = Rig::new(&graph.build().unwrap()).await;
    rig.mock.node("a").reply(|call| {
        let width = numbers(call.input(0)?)[0] as usize;
        Ok(Tensor::new([1, width], vec![0.0_f32; width])?)
    });
    let message = r#"node "map": the rows of "y" cannot be stacked: item 0 gave f32[1, 2], and item 2 f32[1, 3]"#;
    assert_error(rig.plan.run(rows(&[2.0, 2.0, 3.0])).await, ErrorKind::InvalidReply, message);
    for wrong in [Tensor::new([1 << 40, 0], Vec::<f32>::new()).unwrap(), Tensor::scalar(1.0_f32)] {
        assert_eq!(
            kind(rig.plan.run(Request::new().input("x", wrong)).await),
            ErrorKind::InvalidInput
        );
    }
}

#[tokio::test]
async fn a_map_that_does_not_fit_its_body_says_why() {
    type Wire = fn(MapBuilder<'_>, Value<Vec<u32>>, Value<u32>) -> Value<Vec<u32>>;
    let problem = async |wire: Wire| {
        let mut graph = Graph::builder("wrong");
        let (list, ten) = (graph.input_value("list"), graph.constant("ten", 10));
        let all = wire(graph.map("map", &slow_product().0), list, ten);
        graph.output("all", all);
        let error =
            async { Executor::builder().build()?.load(&graph.build()?).await }.await.unwrap_err();
        assert_eq!((error.kind(), error.node()), (ErrorKind::InvalidGraph, Some("map")));
        error.to_string()
    };
    for (message, part) in [
        (
            problem(|map, list, _| map.each("n", list).collect("product")).await,
            r#"also needs "factor""#,
        ),
        (problem(|map, _, ten| map.share("n", ten).collect("product")).await, "it has no items"),
        (
            problem(|map, list, _| map.each("m", list).collect("product")).await,
            r#"has no value "m""#,
        ),
        (problem(|map, list, _| map.each("product", list).collect("n")).await, "is not an input"),
        (
            problem(|map, list, ten| map.each("n", list).share("n", ten).collect("n")).await,
            "wired twice",
        ),
        (
            problem(|map, list, _| map.each("n", list).concurrency(0).collect("n")).await,
            "at least 1",
        ),
    ] {
        assert!(message.contains(part), "{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn of_a_loaded_plan_it_uses_only_what_a_replacement_must_keep() {
    let rig = Rig::new(&chain(&["a", "b"])).await;
    let graph = from_x_to_y(|graph, x| graph.map("map", &rig.plan).each_row("x", x).stack("a"));
    let error = rig.executor.load(&graph).await.unwrap_err().to_string();
    assert!(error.contains(r#""a" is no input or output of graph "test""#), "{error}");
}
