//! Traces, their summaries and their Chrome files.

use std::collections::HashMap;
use std::time::Duration;

use fanin::test::{Accelerator, MockDevice};
use fanin::trace::{Level, Phase, Trace};
use fanin::{Batching, ErrorKind, Executor, Program, Request, Retry, Tensor};
use futures::future::join_all;
use serde_json::Value as Json;

use crate::support::*;

/// The name and milliseconds of each event of `phase`.
fn times(trace: &Trace, phase: Phase) -> Vec<(String, u128)> {
    let events = trace.events().into_iter().filter(|event| event.phase == phase);
    events.map(|event| (event.name.to_string(), event.duration.as_millis())).collect()
}

fn millis(trace: &Trace, phase: Phase) -> Vec<u128> {
    times(trace, phase).into_iter().map(|(_, millis)| millis).collect()
}

#[tokio::test(start_paused = true)]
async fn waiting_for_admission_waiting_for_a_device_and_computing_are_told_apart() {
    let rig = Rig::with(limited(2, 8), MockDevice::new().slots(1), &chain(&["a"])).await;
    rig.mock.node("a").delay(10 * MS);
    let trace = Trace::new(Level::Nodes);
    join_all((0..3).map(|_| rig.plan.run(x(1.0).trace(&trace)))).await;
    assert_eq!(millis(&trace, Phase::Admission), [0, 0, 10]);
    assert_eq!(millis(&trace, Phase::Wait), [0, 10, 10]);
    assert_eq!(millis(&trace, Phase::Compute), [10, 10, 10]);
    assert_eq!(millis(&trace, Phase::Node), [10, 20, 20]);
    assert_eq!(millis(&trace, Phase::Run), [10, 20, 30]);
}

#[tokio::test(start_paused = true)]
async fn the_summary_has_each_nodes_share_and_the_critical_path() {
    let rig = Rig::new(&fork()).await;
    for (node, delay) in [("left", 10), ("right", 70), ("join", 20)] {
        rig.mock.node(node).delay(delay * MS).reply(|_| Ok(Tensor::from([1.0_f32])));
    }
    let trace = Trace::new(Level::Nodes);
    join_all((0..2).map(|_| rig.plan.run(x(1.0).trace(&trace)))).await;
    let expected = "\
test: 2 runs, each 90.0ms, with 0.0ns waiting for admission
  node      runs   waiting   copying  computing   share
  left         2     0.0ns     0.0ns     10.0ms   10.0%
  right        2     0.0ns     0.0ns     70.0ms   70.0%
  join         2     0.0ns     0.0ns     20.0ms   20.0%
  critical path: right > join
";
    assert_eq!(trace.summary().to_string(), expected);
    assert!(rig.plan.outline().with_trace(&trace).svg().contains("70.0ms, 70%"));
}

#[tokio::test(start_paused = true)]
async fn a_batch_counts_once_and_a_run_that_never_gets_its_turn_shows_its_wait() {
    let graph = single(|node| node.batch(Batching::new(3)));
    let rig = Rig::on(MockDevice::new().slots(1), &graph).await;
    rig.mock.node("a").delay(10 * MS);
    let trace = Trace::new(Level::Nodes);
    // The leader of the batch is not traced.
    let requests = [
        x(0.0),
        x(1.0),
        x(2.0).trace(&trace),
        x(3.0).trace(&trace),
        x(4.0).trace(&trace).timeout(5 * MS),
    ];
    join_all(requests.map(|request| rig.plan.run(request))).await;
    let events = trace.events();
    let calls: Vec<_> =
        events.iter().filter(|it| it.phase == Phase::Compute).map(|it| it.members).collect();
    assert_eq!((calls, millis(&trace, Phase::Wait)), (vec![3], vec![5, 10, 10]));
    let failed = events.iter().filter(|it| it.phase == Phase::Run).filter_map(|it| it.error);
    assert!(failed.eq([ErrorKind::DeadlineExceeded]));
}

#[tokio::test(start_paused = true)]
async fn each_attempt_is_a_call_and_the_pause_between_is_a_wait() {
    let retry = Retry::new(2).only_if(|_| true).backoff(100 * MS, 100 * MS);
    let rig = Rig::new(&single(|node| node.retry(retry))).await;
    rig.mock.node("a").fail_next("once");
    let trace = Trace::new(Level::Nodes);
    rig.plan.run(x(1.0).trace(&trace)).await.unwrap();
    assert_eq!(millis(&trace, Phase::Compute).len(), 2);
    assert!(matches!(millis(&trace, Phase::Wait)[..], [0, 50..=100]));
}

#[tokio::test]
async fn levels_add_copies_jobs_and_a_kernels_own_events_from_any_thread() {
    let graph = from_x_to_y(|graph, x| {
        let echo = Accelerator::program(0, |inputs| Ok(inputs.to_vec()));
        let resident = graph.node("echo", echo).on("card").input(x).output();
        graph.blocking("loop", resident, |x: Tensor, call| {
            call.pool()?.launch(2, |_| drop(call.span("shard")));
            Ok(x)
        })
    });
    let executor = Executor::builder().device("card", Accelerator::new("card")).build().unwrap();
    let plan = executor.load(&graph).await.unwrap();
    let traces = [Level::Runs, Level::Nodes, Level::Kernels].map(Trace::new);
    plan.run(traces.iter().fold(x(1.0), Request::trace)).await.unwrap();
    let names =
        |trace, phase| times(trace, phase).into_iter().map(|it| it.0).collect::<Vec<_>>().join(" ");
    let seen = traces.each_ref().map(|it| {
        [Phase::Run, Phase::Copy, Phase::Job, Phase::Custom].map(|phase| names(it, phase))
    });
    let copies = "upload download";
    assert_eq!(
        seen,
        [["test", "", "", ""], ["test", copies, "", ""], ["test", copies, "loop", "shard shard"]]
    );
}

#[tokio::test]
async fn a_period_follows_nested_runs_once_and_a_full_trace_counts_what_it_drops() {
    let inner = chain(&["a"]);
    let rig = Rig::new(&from_x_to_y(|graph, x| {
        graph.node("outer", Program::graph(&inner)).input(x).output()
    }))
    .await;
    let (all, small) = (Trace::new(Level::Runs), Trace::with_capacity(Level::Runs, 1));
    let period = rig.executor.trace(&all);
    rig.plan.run(x(1.0).trace(&small).trace(&all)).await.unwrap();
    drop(period);
    rig.assert_healthy().await;
    assert_eq!((all.events().len(), small.events().len(), small.dropped()), (4, 1, 3));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_chrome_file_has_lanes_that_never_overlap_and_an_arrow_inside_each_edges_slices() {
    const ODD: &str = "\"quoted\\\n\u{1}é";
    let graph = from_x_to_y(|graph, x| {
        let top = mocked(graph, ODD).input(x).output();
        let sides = ["left", "right"].map(|name| mocked(graph, name).input(top).output());
        graph.task("join", (sides[0], sides[1]), async |(left, _): (Tensor, Tensor), _| Ok(left))
    });
    let (rig, trace) = (Rig::new(&graph).await, Trace::new(Level::Kernels));
    // Ids need not be unique.
    join_all((0..20).map(|_| rig.plan.run(x(1.0).id(7).trace(&trace)))).await;
    let mut file = Vec::new();
    trace.write_chrome_json(&mut file).unwrap();
    let file: Json = serde_json::from_slice(&file).unwrap();
    let of = |ph| file["traceEvents"].as_array().unwrap().iter().filter(move |it| it["ph"] == ph);
    let time =
        |micros: &Json| Duration::from_nanos((micros.as_f64().unwrap() * 1e3).round() as u64);

    let mut lanes = HashMap::<_, Vec<_>>::new();
    for slice in of("X") {
        let (lane, start) = (lanes.entry(&slice["tid"]).or_default(), time(&slice["ts"]));
        assert!(
            lane.last().is_none_or(|(earlier, _): &(std::ops::Range<_>, _)| earlier.end < start)
        );
        lane.push((start..start + time(&slice["dur"]), slice["name"].as_str().unwrap()));
    }
    let inside = |end: &Json| {
        lanes[&end["tid"]].iter().find(|it| it.0.contains(&time(&end["ts"]))).unwrap().1
    };
    let mut edges = HashMap::new();
    for (from, to) in of("s").zip(of("f")) {
        assert!(from["id"] == to["id"] && time(&from["ts"]) <= time(&to["ts"]));
        *edges.entry((inside(from), inside(to))).or_insert(0) += 1;
    }
    let expected = [(ODD, "left"), (ODD, "right"), ("left", "join"), ("right", "join")];
    assert_eq!(edges, expected.map(|edge| (edge, 20)).into());
    assert_eq!((of("b").count(), of("e").count()), (20 * 5, 20 * 5));
}

#[tokio::test(start_paused = true)]
async fn the_critical_path_goes_through_a_skipped_node_to_its_condition() {
    let graph = from_x_to_y(|graph, x| {
        let (gate, cheap) =
            (mocked(graph, "gate").input(x).output(), mocked(graph, "cheap").input(x).output());
        let big = mocked(graph, "big").when(gate).input(x).output();
        graph.first_present("merge", [big, cheap])
    });
    let (rig, trace) = (Rig::new(&graph).await, Trace::new(Level::Nodes));
    rig.mock.node("gate").delay(SECOND).reply(|_| Ok(Tensor::from([false])));
    rig.plan.run(x(1.0).trace(&trace)).await.unwrap();
    assert_eq!(trace.summary().graphs[0].critical_path, ["gate", "merge"]);
}
