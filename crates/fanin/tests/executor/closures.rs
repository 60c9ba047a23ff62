//! Typed closures, Rust values and request context.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use fanin::{ErrorKind, Executor, Graph, GraphBuilder, Plan, Request, Tensor, Value};

use crate::support::*;

async fn load<T>(mut graph: GraphBuilder, output: Value<T>) -> Plan {
    graph.output("result", output);
    let executor = Executor::builder().threads(2).build().unwrap();
    executor.load(&graph.build().unwrap()).await.unwrap()
}

#[tokio::test]
async fn closures_take_tuples_arrays_and_lists() {
    let mut graph = Graph::builder("typed");
    let word = graph.input_value::<String>("word");
    let two = graph.constant("two", 2_usize);
    let three = graph.task("three", (), async |(), _| Ok(3_usize));
    let weights =
        graph.blocking("weights", [two, three], |[a, b], _| Ok(Tensor::from([a as u8, b as u8])));
    let inputs = (word, vec![two, three, three], weights);
    let line = graph.task("line", inputs, async |(word, counts, weights), _| {
        Ok(format!("{word} {counts:?} {:?}", weights.as_slice::<u8>()?))
    });
    let mut outputs =
        load(graph, line).await.run(Request::new().value(word, "hi".into())).await.unwrap();
    assert_eq!(outputs.take(line).unwrap(), "hi [2, 3, 3] [2, 3]");
}

#[tokio::test]
async fn a_value_is_moved_to_its_only_reader_and_need_not_be_clone_if_shared() {
    struct Unique(u32);
    struct Counted(Arc<AtomicUsize>);
    impl Clone for Counted {
        fn clone(&self) -> Self {
            self.0.fetch_add(1, SeqCst);
            Self(self.0.clone())
        }
    }

    let mut graph = Graph::builder("moves");
    let counted = graph.input_value::<Counted>("counted");
    let passed = graph.task("pass", counted, async |value, _| Ok(value));
    let unique = graph.blocking("make", passed, |_, _| Ok(Unique(2)));
    let inputs = (unique.shared(), unique.shared());
    let product = graph.task("product", inputs, async |(a, b), _| Ok(Unique(a.0 * b.0)));

    let clones = Arc::new(AtomicUsize::new(0));
    let run =
        load(graph, product).await.run(Request::new().value(counted, Counted(clones.clone())));
    assert_eq!(run.await.unwrap().take_shared(product).unwrap().0, 4);
    assert_eq!(clones.load(SeqCst), 0);
}

#[tokio::test]
async fn every_node_sees_its_own_requests_context() {
    struct User(&'static str);
    let mut graph = Graph::builder("context");
    let first = graph.task("first", (), async |(), call| Ok(call.context::<User>()?.0));
    let both = graph.blocking("both", first, |first, call| Ok([first, call.context::<User>()?.0]));
    let plan = load(graph, both).await;

    let ann = plan.run(Request::new().context(1_u8).context(User("ann")));
    let bob = plan.run(Request::new().context(User("replaced")).context(User("bob")));
    assert_eq!(ann.await.unwrap().get(both).unwrap(), &["ann"; 2]);
    assert_eq!(bob.await.unwrap().get(both).unwrap(), &["bob"; 2]);

    let error = plan.run(Request::new()).await.unwrap_err();
    assert_eq!((error.kind(), error.node()), (ErrorKind::InvalidInput, Some("first")));
    assert!(error.to_string().ends_with("::User"), "{error}");
}

#[tokio::test]
async fn blocking_siblings_run_at_once_on_compute_threads() {
    let barrier = Arc::new(Barrier::new(2));
    let mut graph = Graph::builder("meet");
    let threads = ["a", "b"].map(|name| {
        let barrier = barrier.clone();
        graph.blocking(name, (), move |(), _| {
            barrier.wait();
            Ok(std::thread::current().name().map(str::to_owned))
        })
    });
    let joined = graph.task("join", threads, async |threads, _| Ok(threads));
    let mut names =
        load(graph, joined).await.run(Request::new()).await.unwrap().take(joined).unwrap();
    names.sort();
    assert_eq!(names, ["fanin-blocking-0", "fanin-blocking-1"].map(|name| Some(name.to_owned())));
}

#[tokio::test]
async fn an_async_closure_may_borrow_what_it_captures() {
    let table = Arc::new(vec![10, 20]);
    let mut graph = Graph::builder("captures");
    let index = graph.input_value::<usize>("index");
    let entry = graph.task("entry", index, async move |index, _| {
        tokio::task::yield_now().await;
        Ok(table[index])
    });
    let plan = load(graph, entry).await;
    for (at, expected) in [(0, 10), (1, 20)] {
        assert_eq!(
            plan.run(Request::new().value(index, at)).await.unwrap().get(entry).unwrap(),
            &expected
        );
    }
}

#[tokio::test]
async fn misreading_a_call_is_an_error_that_leaves_the_input() {
    let rig = Rig::new(&chain(&["a"])).await;
    rig.mock.node("a").reply(|call| {
        let wrong_type = call.take_value::<u8>(0).unwrap_err().to_string();
        assert_eq!(wrong_type, "input 0: expected a Rust value of type u8, got f32[1]");
        assert_eq!(call.input(1).unwrap_err().to_string(), "there is no input 1: the node has 1");
        let input = call.take_input(0)?;
        let taken = call.input(0).unwrap_err().to_string();
        assert_eq!(taken, "input 0 is absent, or has been taken already");
        Ok(input)
    });
    rig.assert_healthy().await;
}

#[tokio::test]
async fn a_blocking_closure_can_keep_small_calls_off_the_pool() {
    let runtime = std::thread::current().id();
    let is_inline = fanin::Program::blocking(move |_| {
        Ok(fanin::Tensor::from([f32::from(std::thread::current().id() == runtime)]))
    });
    let graph =
        from_x_to_y(|graph, x| graph.node("a", is_inline.inline_below(3)).input(x).output());
    let rig = Rig::new(&graph).await;
    let sized = |size| rig.plan.run(fanin::Request::new().input("x", vec![0.0_f32; size]));
    assert_eq!([y(sized(2).await), y(sized(3).await)], [1.0, 0.0]);
}

#[tokio::test]
async fn a_closure_may_return_several_values_of_different_types() {
    let mut graph = fanin::Graph::builder("several");
    let text = graph.input_value::<String>("text");
    let (first, length) =
        graph.blocking_outputs("split", text, ["first", "length"], |text: String, _| {
            Ok((text.chars().next(), text.len()))
        });
    let (_, sum, tensor) =
        graph.task_outputs("again", length, ["same", "sum", "tensor"], async |length: usize, _| {
            Ok((length, length + 1, fanin::Tensor::from([length as f32])))
        });
    let plan = crate::support::load(graph).await;
    let request = fanin::Request::new()
        .value(text, "fan".to_owned())
        .output(first)
        .output(sum)
        .output(tensor);
    let mut outputs = plan.run(request).await.unwrap();
    assert_eq!((outputs.take(first).unwrap(), outputs.take(sum).unwrap()), (Some('f'), 4));
    assert_eq!(number(&outputs, "again.tensor"), 3.0);
}
