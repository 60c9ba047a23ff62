//! Where tensors go between devices, on the simulated accelerator.

use fanin::queue::{Queue, QueueOptions};
use fanin::test::Accelerator;
use fanin::{
    DType, ErrorKind, Executor, ExecutorBuilder, Graph, GraphBuilder, Plan, Program, Request, Spec,
    Tensor, TensorMut, Value,
};

use crate::support::*;

fn square(graph: &mut GraphBuilder, name: &str, device: &str, input: Value) -> Value {
    let program = Accelerator::program(0, |inputs| {
        let squares: Vec<f32> = inputs[0].as_slice::<f32>()?.iter().map(|x| x * x).collect();
        Ok(vec![squares.into()])
    });
    graph.node(name, program).on(device).input(input).output()
}

/// Three accelerators, of which `b` can copy from `a`.
async fn load(builder: ExecutorBuilder, graph: &Graph) -> (Executor, Plan, [Accelerator; 3]) {
    let [a, b, c] = ["a", "b", "c"].map(Accelerator::new);
    b.connect(&a);
    let builder = builder.device("a", a.clone()).device("b", b.clone()).device("c", c.clone());
    let executor = builder.build().unwrap();
    let plan = executor.load(graph).await.unwrap();
    (executor, plan, [a, b, c])
}

/// Uploads, peer copies and downloads.
fn transfers(device: &Accelerator) -> [usize; 3] {
    let counts = device.stats();
    [counts.uploads, counts.peer_copies, counts.downloads]
}

#[tokio::test]
async fn tensors_stay_or_go_peer_to_peer_and_each_can_be_turned_off() {
    let graph = from_x_to_y(|graph, x| {
        let places = ["a", "b", "b", "c"].into_iter().zip(["p0", "p1", "p2", "p3"]);
        places.fold(x, |value, (device, name)| square(graph, name, device, value))
    });
    let cases = [
        (true, true, [[1, 0, 0], [0, 1, 1], [1, 0, 1]]),
        (true, false, [[1, 0, 1], [1, 0, 1], [1, 0, 1]]),
        (false, true, [[1, 0, 0], [1, 1, 2], [1, 0, 1]]),
        (false, false, [[1, 0, 1], [2, 0, 2], [1, 0, 1]]),
    ];
    for (resident, peer, expected) in cases {
        let builder = Executor::builder().keep_resident(resident).peer_copies(peer);
        let (executor, plan, devices) = load(builder, &graph).await;
        assert_eq!(y(plan.run(x(2.0)).await), 65536.0);
        assert_eq!(devices.each_ref().map(transfers), expected, "{resident} {peer}");
        executor.shutdown().await;
        assert!(devices.iter().all(|device| device.stats().buffers == 0));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_crosses_the_host_once_for_all_its_readers() {
    let graph = from_x_to_y(|graph, x| {
        let shared = square(graph, "shared", "a", x);
        let read = |tensor: Tensor| Ok(tensor.as_slice::<f32>()?[0]);
        let first = graph.task("task", shared, async move |tensor, _| read(tensor));
        let second = graph.blocking("blocking", shared, move |tensor, _| read(tensor));
        let third = square(graph, "stranger", "c", shared);
        graph.output("shared", shared);
        graph.blocking("sum", (first, second, third), move |(a, b, c), _| {
            Ok([a + b + read(c)?].into())
        })
    });
    let (_, plan, [a, ..]) = load(Executor::builder(), &graph).await;
    for run in 1..=20 {
        let outputs = plan.run(x(2.0)).await.unwrap();
        assert_eq!([number(&outputs, "y"), number(&outputs, "shared")], [24.0, 4.0]);
        assert_eq!(a.stats().downloads, run);
    }
}

#[tokio::test]
async fn a_call_goes_to_the_replica_that_holds_its_input() {
    let graph = from_x_to_y(|graph, x| {
        ["p0", "p1", "p2"].into_iter().fold(x, |value, name| square(graph, name, "gpu", value))
    });
    let devices = ["0", "1"].map(Accelerator::new);
    let builder =
        Executor::builder().device("gpu", devices[0].clone()).device("gpu", devices[1].clone());
    let plan = builder.build().unwrap().load(&graph).await.unwrap();
    for _ in 0..2 {
        assert_eq!(y(plan.run(x(2.0)).await), 256.0);
    }
    assert_eq!(devices.each_ref().map(transfers), [[1, 0, 1]; 2]);
}

#[tokio::test]
async fn an_output_can_stay_on_its_device_and_feed_the_next_run() {
    let (_, plan, [a, ..]) =
        load(Executor::builder(), &from_x_to_y(|g, x| square(g, "p", "a", x))).await;
    let request = Request::new().input("x", [2.0_f32, 3.0]).leave_on_device();
    let left: Tensor = plan.run(request).await.unwrap().take("y").unwrap();
    assert_eq!((left.space(), format!("{left:?}")), (Some(a.space()), "f32[2] on a".into()));
    let unreadable = left.as_slice::<f32>().unwrap_err().to_string();
    assert_eq!(unreadable, "the tensor is on a, not on the host");
    assert!(left.to_mut().is_err());

    let second_row = left.rows(1..2).unwrap();
    let request = Request::new().input("x", second_row.clone()).leave_on_device();
    let buffer = TensorMut::zeros(DType::F32, [1]).unwrap();
    assert_eq!(y(plan.run(request.output_into("y", buffer)).await), 81.0);
    assert_eq!(transfers(&a), [1, 0, 1]);

    assert_eq!(second_row.to_host().await.unwrap(), [9.0_f32].into());
    assert_eq!(left.to_host().await.unwrap(), [4.0_f32, 9.0].into());
    assert_eq!(transfers(&a), [1, 0, 2]);
}

#[tokio::test]
async fn each_value_gets_host_buffers_from_its_own_device() {
    let graph = from_x_to_y(|graph, x| {
        let on_a = square(graph, "on_a", "a", x);
        let copy = Program::blocking(|call| {
            let mut output = call.alloc_output(0, DType::F32, [1])?;
            output.copy_from(call.input(0)?)?;
            Ok(output)
        });
        let on_host = graph.node("copy", copy).input(on_a).output();
        square(graph, "on_c", "c", on_host)
    });
    let (_, plan, devices) = load(Executor::builder(), &graph).await;
    let mut input = plan.alloc("x", [1]).unwrap();
    input.as_mut_slice::<f32>().unwrap()[0] = 2.0;
    assert_eq!(y(plan.run(Request::new().input("x", input)).await), 16.0);
    assert_eq!(devices.map(|device| device.stats().pinned_uploads), [1, 0, 1]);

    let message = r#""copy" has no element type: it is tensor[..]"#;
    assert_error(plan.alloc("copy", [1]), ErrorKind::InvalidInput, message);
}

#[tokio::test]
async fn a_download_that_is_abandoned_or_fails_ends_its_run_and_frees_its_buffer() {
    let (executor, plan, [a, ..]) =
        load(Executor::builder(), &from_x_to_y(|g, x| square(g, "p", "a", x))).await;
    let resident = async || {
        let left: Tensor = plan.run(x(2.0).leave_on_device()).await.unwrap().take("y").unwrap();
        Request::new().supply("y", left)
    };
    let [abandoned, doomed] = [resident().await, resident().await];

    a.set_paused(true);
    assert_eq!(kind(plan.run(abandoned.timeout(MS)).await), ErrorKind::DeadlineExceeded);
    let run = plan.run(doomed);
    a.fail("bus error");
    a.set_paused(false);
    let message = "cannot copy a tensor from a to the host: bus error";
    assert_error(run.await, ErrorKind::TransferFailed, message);
    executor.shutdown().await;
    assert_eq!(a.stats().buffers, 0);
}

#[tokio::test]
async fn a_batch_that_a_queue_has_staged_reaches_its_device_without_another_copy() {
    let gpu = Accelerator::new("gpu");
    let queue =
        Queue::with_factory("q", QueueOptions::new().tensor("x", Spec::f32()), &gpu).unwrap();
    let mut graph = Graph::builder("staged");
    let [x] = graph.node("next", queue.consumer().into_source()).outputs(["x"]);
    let squared = square(&mut graph, "p", "gpu", x);
    graph.output("y", squared);
    let executor = Executor::builder().device("gpu", gpu.clone()).build().unwrap();
    let plan = executor.load(&graph.build().unwrap()).await.unwrap();

    queue.producer("p").unwrap().push(Tensor::from([3.0_f32])).await.unwrap();
    assert_eq!(y(plan.run(Request::new()).await), 9.0);
    assert_eq!(transfers(&gpu), [1, 0, 1]);
}

#[tokio::test]
async fn a_panic_in_an_outputs_download_is_reported_as_one() {
    struct Panicking(fanin::MemorySpace, bool);
    impl fanin::DeviceBuffer for Panicking {
        fn space(&self) -> &fanin::MemorySpace {
            &self.0
        }

        fn download(&self) -> fanin::Download {
            assert!(self.1, "no copy");
            Box::pin(async { panic!("no copy") })
        }
    }
    let rig = Rig::new(&chain(&["a"])).await;
    for starts in [false, true] {
        let buffer = move || Panicking(fanin::MemorySpace::new("gpu"), starts);
        rig.mock.node("a").reply(move |_| Ok(Tensor::on_device(fanin::DType::F32, [1], buffer())?));
        assert_error(
            rig.plan.run(x(1.0)).await,
            ErrorKind::Panicked,
            "an output's download: panicked: no copy",
        );
    }
    rig.executor.shutdown().await;
}

#[tokio::test]
async fn an_optional_node_whose_condition_cannot_be_downloaded_is_done_without() {
    struct Lost(fanin::MemorySpace);
    impl fanin::DeviceBuffer for Lost {
        fn space(&self) -> &fanin::MemorySpace {
            &self.0
        }

        fn download(&self) -> fanin::Download {
            Box::pin(async { panic!("no copy") })
        }
    }
    let graph = from_x_to_y(|graph, x| {
        let condition = mocked(graph, "condition").input(x).output();
        let extra = mocked(graph, "extra").optional().when(condition).input(x).output();
        graph.first_present("merge", [extra, x])
    });
    let rig = Rig::new(&graph).await;
    let buffer = || Lost(fanin::MemorySpace::new("gpu"));
    rig.mock.node("condition").reply(move |_| Ok(Tensor::on_device(DType::Bool, [1], buffer())?));
    let outputs = rig.plan.run(x(1.0)).await.unwrap();
    assert_eq!((number(&outputs, "y"), outputs.failures()[0].node()), (1.0, Some("extra")));
}
