//! Results that are kept, and calls that are shared.

use fanin::test::MockDevice;
use fanin::{
    Batching, Cache, Call, ErrorKind, Executor, Graph, Inputs, Priority, Program, Request, Retry,
    Tensor,
};
use futures::future::join_all;

use crate::support::*;

fn cache() -> Cache {
    Cache::new(1 << 20)
}

async fn cached(cache: Cache) -> Rig {
    let graph = single(|node| node.cache(cache));
    Rig::with(Executor::builder().measure(true), MockDevice::new().slots(1), &graph).await
}

#[tokio::test(start_paused = true)]
async fn equal_inputs_get_the_kept_result_until_it_is_too_old() {
    let rig = cached(cache().ttl(SECOND)).await;
    for n in [1.0, 0.0, 1.0, -0.0, 0.0] {
        assert_eq!(y(rig.plan.run(x(n)).await).to_bits(), n.to_bits());
    }
    rig.plan.run(Request::new().input("x", [1.0_f32, 0.0])).await.unwrap();
    assert_eq!(rig.mock.calls().len(), 4);
    let metrics = node_metrics(&rig.plan, "a");
    assert_eq!((metrics.cache_hits, metrics.cache_misses), (2, 4));

    tokio::time::sleep(999 * MS).await;
    rig.plan.run(x(1.0)).await.unwrap();
    assert_eq!(rig.mock.calls().len(), 4);
    settle().await;
    rig.plan.run(x(1.0)).await.unwrap();
    assert_eq!(rig.mock.calls().len(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_works_in_place_does_not_change_what_is_kept() {
    let graph = from_x_to_y(|graph, x| {
        let kept = mocked(graph, "a").cache(cache()).input(x).output();
        graph.task("double", kept, async |kept: Tensor, _| {
            let mut kept = kept.into_mut()?;
            kept.as_mut_slice::<f32>()?[0] *= 2.0;
            Ok(kept.freeze())
        })
    });
    let rig = Rig::new(&graph).await;
    for _ in 0..3 {
        assert_eq!(y(rig.plan.run(x(1.0)).await), 2.0);
    }
}

#[tokio::test(start_paused = true)]
async fn it_keeps_no_more_than_its_bytes_and_takes_them_from_the_budget() {
    let rig = cached(cache()).await;
    assert_eq!(rig.executor.memory().held(), 1 << 20);
    // With its key, each takes an eighth of the cache.
    let request = |n: usize| Request::new().input("x", vec![n as f32; 16 << 10]);
    for n in (0..50).chain((0..50).rev()) {
        assert_eq!(y(rig.plan.run(request(n)).await), n as f32);
    }
    assert!((1..=8).contains(&node_metrics(&rig.plan, "a").cache_hits));

    let too_large = || rig.plan.run(Request::new().input("x", vec![7.0_f32; 1 << 20]));
    let calls = rig.mock.calls().len();
    assert_eq!([y(too_large().await), y(too_large().await)], [7.0; 2]);
    assert_eq!(rig.mock.calls().len(), calls + 2);
    rig.plan.unload().await;
    assert_eq!(rig.executor.memory().held(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_expires_or_is_dropped_takes_neither_its_followers_nor_its_slot() {
    for is_dropped in [false, true] {
        let rig = cached(cache()).await;
        rig.mock.node("a").delay(100 * MS);
        let leader = rig.plan.run(x(1.0).timeout(20 * MS));
        settle().await;
        let followers = join_all([x(1.0), x(1.0).timeout(SECOND)].map(|it| rig.plan.run(it)));
        settle().await;
        match is_dropped {
            true => drop(leader),
            false => assert_eq!(kind(leader.await), ErrorKind::DeadlineExceeded),
        }
        let (answers, took) = timed(followers).await;
        assert_eq!(
            (answers.into_iter().map(y).collect(), took),
            (vec![1.0; 2], if is_dropped { 98 } else { 80 })
        );
        assert_eq!(served(&rig.mock), [1.0]);
        assert_at_rest(&rig.executor);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_all_have_left_is_cancelled_and_the_next_starts_anew() {
    let rig = cached(cache()).await;
    rig.mock.node("a").delay(SECOND);
    let runs = [rig.plan.run(x(1.0)), rig.plan.run(x(1.0))];
    settle().await;
    drop(runs);
    settle().await;
    assert_at_rest(&rig.executor);
    assert_eq!(timed(async { y(rig.plan.run(x(1.0)).await) }).await, (1.0, 1000));
}

#[tokio::test(start_paused = true)]
async fn errors_panics_and_wrong_replies_reach_all_who_wait_and_are_not_kept() {
    let rig = cached(cache()).await;
    let node = rig.mock.node("a");
    node.delay(MS).fail_next("no").panic_next("oh no");
    let both = async || {
        join_all([x(1.0), x(1.0)].map(|it| rig.plan.run(it)))
            .await
            .into_iter()
            .map(kind)
            .collect::<Vec<_>>()
    };
    assert_eq!(both().await, [ErrorKind::KernelFailed; 2]);
    assert_eq!(both().await, [ErrorKind::Panicked; 2]);
    node.reply(|_| Ok(fanin::Reply::value(3_u8)));
    assert_eq!(both().await, [ErrorKind::InvalidReply; 2]);
    node.reply(|call| Ok(call.input(0)?.clone()));
    assert_eq!((y(rig.plan.run(x(1.0)).await), rig.mock.calls().len()), (1.0, 4));
}

#[tokio::test(start_paused = true)]
async fn nothing_crosses_tenants_unless_asked_and_nothing_outlasts_a_replacement() {
    for (is_across, calls) in [(false, 3), (true, 1)] {
        let rig = cached(cache().across_tenants(is_across)).await;
        rig.mock.node("a").delay(MS);
        for _ in 0..2 {
            let requests = [x(1.0).tenant("a"), x(1.0).tenant("b"), x(1.0)];
            assert!(join_all(requests.map(|it| rig.plan.run(it))).await.iter().all(Result::is_ok));
        }
        assert_eq!(rig.mock.calls().len(), calls);
        rig.plan.replace(&rig.plan.graph()).await.unwrap();
        rig.plan.run(x(1.0)).await.unwrap();
        assert_eq!(rig.mock.calls().len(), calls + 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_from_another_plan_goes_when_that_is_replaced_even_through_two_caches() {
    let rig = Rig::new(&chain(&["old"])).await;
    rig.mock.node("new").reply(|_| Ok(Tensor::from([2.0_f32])));
    let inner = rig.plan.clone();
    let middle = from_x_to_y(|graph, x| {
        graph.task("run", x.with(|node| node.cache(cache())), async move |x: Tensor, call| {
            Ok(call.run(&inner, Request::new().input("x", x)).await?.take::<Tensor>("y")?)
        })
    });
    let outer = from_x_to_y(|graph, x| {
        graph.node("middle", Program::graph(&middle)).cache(cache().ttl(SECOND)).input(x).output()
    });
    let outer = rig.executor.load(&outer).await.unwrap();
    assert_eq!(y(outer.run(x(1.0)).await), 1.0);
    // The outer cache is filled again from the inner one.
    tokio::time::sleep(SECOND).await;
    assert_eq!((y(outer.run(x(1.0)).await), rig.mock.calls().len()), (1.0, 1));

    let sequence = outer.sequence(Request::new()).await.unwrap();
    assert_eq!(y(sequence.run(x(3.0)).await), 3.0);
    rig.plan.replace(&chain(&["new"])).await.unwrap();
    assert_eq!(y(outer.run(x(1.0)).await), 2.0);
    // The sequence keeps to the old version, and its results stay its own.
    assert_eq!([y(sequence.run(x(1.0)).await), y(outer.run(x(1.0)).await)], [1.0, 2.0]);
}

#[tokio::test(start_paused = true)]
async fn a_degraded_result_is_shared_with_its_failure_and_not_kept() {
    let inner = from_x_to_y(|graph, x| {
        let a = mocked(graph, "a").optional().input(x).output();
        graph.first_present("merge", [a, x])
    });
    let graph = from_x_to_y(|graph, x| {
        graph.node("outer", Program::graph(&inner)).cache(cache()).input(x).output()
    });
    let rig = Rig::new(&graph).await;
    rig.mock.node("a").delay(MS).fail_next("no");
    for outputs in join_all([x(1.0), x(1.0)].map(|it| rig.plan.run(it))).await {
        assert_eq!(failures(&outputs.unwrap()), [r#"node "outer" > "a": no"#]);
    }
    assert!(rig.plan.run(x(1.0)).await.unwrap().failures().is_empty());
    assert_eq!(rig.mock.calls().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn misses_are_batched_and_retried_and_an_urgent_call_does_not_wait_for_a_low_one() {
    let graph = single(|node| node.cache(cache()).retry(Retry::new(2)).batch(Batching::new(3)));
    let rig = Rig::on(MockDevice::new().slots(1), &graph).await;
    let gate = rig.mock.node("a").gate();
    let mut runs = Vec::new();
    for n in [0.0, 1.0, 1.0, 2.0, 3.0, 4.0] {
        runs.push(rig.plan.run(x(n).priority(Priority::Low)));
        settle().await;
    }
    runs.push(rig.plan.run(x(4.0).priority(Priority::High)));
    settle().await;
    gate.open();
    assert_eq!(
        join_all(runs).await.into_iter().map(y).collect::<Vec<_>>(),
        [0.0, 1.0, 1.0, 2.0, 3.0, 4.0, 4.0]
    );
    assert_eq!(batches(&rig.mock), [vec![0.0], vec![4.0, 1.0, 2.0], vec![3.0, 4.0]]);
}

#[tokio::test(start_paused = true)]
async fn a_busy_device_has_misses_refused_early_and_hits_answered() {
    let graph = single(|node| node.cache(cache()));
    let rig =
        Rig::with(Executor::builder().refuse_early(true), MockDevice::new().slots(1), &graph).await;
    rig.mock.node("a").delay(10 * MS);
    for n in [-1.0, -2.0] {
        rig.plan.run(x(n)).await.unwrap();
    }
    let _busy: Vec<_> = (0..20).map(|n| rig.plan.run(x(n as f32))).collect();
    settle().await;
    assert_eq!(y(rig.plan.run(x(-1.0).timeout(30 * MS)).await), -1.0);
    assert_eq!(
        timed(async { kind(rig.plan.run(x(-3.0).timeout(30 * MS)).await) }).await,
        (ErrorKind::Overloaded, 0)
    );
}

#[derive(Clone)]
struct User(String);

async fn greeting(cache: Cache, weighs: bool) -> fanin::Result<fanin::Plan> {
    let mut graph = Graph::builder("greet");
    let word = graph.input_value::<String>("word");
    let user =
        graph.task("user", word.with(|node| node.cache(cache)), async |word: String, call| {
            Ok(User(format!("{word}, {}", call.context::<User>()?.0)))
        });
    graph.output("user", user);
    if weighs {
        graph.weigh(|user: &User| user.0.len());
    }
    Executor::builder().build()?.load(&graph.build()?).await
}

#[tokio::test]
async fn a_context_is_seen_only_under_a_key_and_what_cannot_be_compared_or_weighed_is_refused() {
    let greet = async |plan: &fanin::Plan, user: &str| {
        let request = Request::new().value("word", "hi".to_owned()).context(User(user.into()));
        Ok::<_, fanin::Error>(plan.run(request).await?.take::<User>("user")?.0)
    };
    let error = greet(&greeting(cache(), true).await.unwrap(), "Ann").await.unwrap_err();
    assert!(error.to_string().contains("a cached call has no context"), "{error}");

    let by_user = cache().key(|call: &Call| {
        Ok((call.value::<String>(0)?.clone(), call.context::<User>()?.0.clone()))
    });
    let plan = greeting(by_user, true).await.unwrap();
    for user in ["Ann", "Bo", "Ann"] {
        assert_eq!(greet(&plan, user).await.unwrap(), format!("hi, {user}"));
    }

    let error = greeting(cache(), false).await.unwrap_err();
    assert!(error.to_string().contains("cannot tell the size of \"user\""), "{error}");
    let mut graph = Graph::builder("unhashable");
    let user = graph.input_value::<User>("user");
    let length =
        graph.task("length", user.with(|node| node.cache(cache())), async |it: User, _| {
            Ok(it.0.len())
        });
    graph.output("length", length);
    let error = plan.executor().load(&graph.build().unwrap()).await.unwrap_err();
    assert!(error.to_string().contains("give it a key with `Cache::key`"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_hangs_is_not_kept_alive_by_a_stream_of_new_callers() {
    let graph = single(|node| node.cache(cache()));
    let rig = Rig::new(&graph).await;
    rig.mock.node("a").delay(1000 * SECOND);
    let mut runs = Vec::new();
    for _ in 0..4 {
        runs.push(tokio::spawn(rig.plan.run(x(1.0).timeout(100 * MS))));
        tokio::time::sleep(40 * MS).await;
        rig.mock.node("a").delay(MS);
    }
    let served: Vec<_> = join_all(runs).await.into_iter().map(|it| it.unwrap().is_ok()).collect();
    assert_eq!((served, rig.mock.calls().len()), (vec![false, false, false, true], 2));
}

#[tokio::test(start_paused = true)]
async fn a_node_inside_a_shared_call_is_given_up_in_time_and_the_result_not_kept() {
    let rig = Rig::new(&from_x_to_y(|graph, x| {
        let a = mocked(graph, "a").give_up_before(10 * MS).input(x).output();
        graph.first_present("merge", [a, x])
    }))
    .await;
    let inner = rig.plan.clone();
    let graph = from_x_to_y(|graph, x| {
        graph.task("run", x.with(|node| node.cache(cache())), async move |x: Tensor, call| {
            Ok(call.run(&inner, Request::new().input("x", x)).await?.take::<Tensor>("y")?)
        })
    });
    let plan = rig.executor.load(&graph).await.unwrap();
    rig.mock.node("a").delay(SECOND).reply(|_| Ok(Tensor::from([2.0_f32])));
    assert_eq!(timed(async { y(plan.run(x(1.0).timeout(100 * MS)).await) }).await, (1.0, 90));
    assert_eq!(y(plan.run(x(1.0)).await), 2.0);
}

#[tokio::test(start_paused = true)]
async fn a_hit_makes_a_sequence_keep_to_the_version_that_it_came_from() {
    let rig = Rig::new(&chain(&["old"])).await;
    let graph = from_x_to_y(|graph, x| {
        let map = graph.map("map", &rig.plan).each_row("x", x);
        map.with(|node| node.cache(cache())).stack("y")
    });
    let outer = rig.executor.load(&graph).await.unwrap();
    outer.run(x(1.0)).await.unwrap();
    let sequence = outer.sequence(Request::new()).await.unwrap();
    sequence.run(x(1.0)).await.unwrap();
    rig.plan.replace(&chain(&["new"])).await.unwrap();
    sequence.run(x(2.0)).await.unwrap();
    assert_eq!(rig.mock.called_nodes(), ["old", "old"]);
}

#[tokio::test(start_paused = true)]
async fn a_cache_inside_a_batch_of_several_tenants_is_not_used() {
    let row = single(|node| node.cache(cache()));
    let graph = from_x_to_y(|graph, x| {
        let map = graph.map("map", &row).each_row("x", x).concurrency(1);
        map.with(|node| node.batch(Batching::new(2).wait(MS))).stack("y")
    });
    let rig = Rig::new(&graph).await;
    for (tenants, calls) in [(["a", "b"], 2), (["c", "c"], 3)] {
        let answers = join_all(tenants.map(|tenant| rig.plan.run(x(1.0).tenant(tenant)))).await;
        assert!(answers.iter().all(Result::is_ok));
        assert_eq!(rig.mock.calls().len(), calls);
    }
}
