//! The real driver. `docs/cuda.md` has the command.

#![allow(unsafe_code, reason = "nothing checks a kernel's arguments")]

mod support;

use fanin::queue::{Queue, QueueOptions};
use fanin::{DType, ErrorKind, Executor, Graph, Request, Spec, Tensor};
use fanin_cuda::cudarc::nvrtc;
use fanin_cuda::{Code, Cuda};
use futures::TryStreamExt;
use support::*;

fn floats(value: f32, len: usize) -> Tensor {
    vec![value; len].into()
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_the_device_conforms() {
    let pair = |a, b| [floats(a, 100_000), floats(b, 100_000)];
    fanin::test::Conformance::new(|| Cuda::open(0).unwrap(), add())
        .example(pair(1.0, 2.0), [floats(3.0, 100_000)])
        .example(pair(3.0, 4.0), [floats(7.0, 100_000)])
        .check()
        .unwrap();
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn on_gpu_a_chain_of_ptx_crosses_the_host_only_at_its_ends() {
    let cuda = Cuda::open(0).unwrap();
    let program = adder(Code::ptx(nvrtc::compile_ptx(SOURCE).unwrap().to_src(), "add"));
    let plan = executor(&cuda).load(&doubling(&program, &["gpu"; 4])).await.unwrap();
    // Small and large inputs take different ways up and down.
    for len in [1, 1 << 20] {
        assert_eq!(apply(&plan, floats(1.0, len)).await.unwrap(), floats(16.0, len));
    }
    // The first node reads its input twice.
    assert_eq!((cuda.stats().uploads, cuda.stats().downloads), (4, 2));
    assert_eq!(apply(&plan, floats(1.0, 0)).await.unwrap(), floats(1.0, 0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a GPU"]
async fn on_gpu_concurrent_diamonds_are_right_while_others_are_dropped() {
    const LEN: usize = 1 << 16;
    let mut graph = Graph::builder("diamond");
    let (x, one) = (graph.input("x", Spec::f32()), graph.constant("one", floats(1.0, LEN)));
    let mut sum = |name, inputs: [_; 2]| graph.node(name, add()).on("gpu").inputs(inputs).output();
    let top = sum("top", [x, one]);
    let sides = [sum("left", [top, top]), sum("right", [top, one])];
    let y = sum("bottom", sides);
    graph.output("y", y);
    let cuda = Cuda::open(0).unwrap();
    let executor = executor(&cuda);
    let plan = executor.load(&graph.build().unwrap()).await.unwrap();

    let run = async |n: u8| {
        let dropped = plan.run(Request::new().input(x, floats(999.0, LEN)));
        tokio::task::yield_now().await;
        drop(dropped);
        let y = apply(&plan, floats(n.into(), LEN)).await.unwrap();
        assert_eq!(y, floats(3.0 * f32::from(n) + 4.0, LEN));
    };
    futures::future::join_all((0..100).map(run)).await;
    executor.shutdown().await;
    assert_eq!((cuda.stats().device_bytes, cuda.stats().pinned_bytes), (0, 0));
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn on_gpu_code_that_does_not_load_says_why() {
    let executor = executor(&Cuda::open(0).unwrap());
    for (code, cause) in [
        (Code::cuda(SOURCE.replace("b[i]", "typo[i]"), "add"), "typo"),
        (Code::cuda(SOURCE, "subtract"), r#"no kernel "subtract""#),
        (Code::ptx("nonsense", "add"), "the PTX does not load"),
    ] {
        let error = executor.load(&doubling(&adder(code), &["gpu"])).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert!(Cuda::open(999).unwrap_err().to_string().contains("there is no GPU 999"));
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn on_gpu_a_call_without_memory_fails_alone() {
    let cuda = Cuda::open(0).unwrap();
    let copy = fanin_cuda::closure(|work| {
        let x = work.input::<f32>(0)?;
        work.scratch::<u8>(if x.shape() == [2] { 1 << 40 } else { 1 })?;
        Ok(work.stream().memcpy_dtod(&x, &mut work.output::<f32>(x.shape())?)?)
    });
    let plan = executor(&cuda).load(&doubling(&copy, &["gpu"])).await.unwrap();
    assert_eq!(apply(&plan, floats(1.0, 2)).await.unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(apply(&plan, floats(5.0, 3)).await.unwrap(), floats(5.0, 3));
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn on_gpu_a_queue_uploads_pinned_and_ordinary_batches_of_any_shape() {
    let cuda = Cuda::open(0).unwrap();
    let plan = executor(&cuda).load(&doubling(&add(), &["gpu"])).await.unwrap();
    let options = QueueOptions::new().tensor("x", Spec::f32().dim("n"));
    let queue = Queue::with_factory("batches", options, &cuda).unwrap();
    let (producer, gpu) = (queue.producer("loader").unwrap(), cuda.clone());
    std::thread::spawn(move || {
        for n in 0..20 {
            let ordinary = floats(n as f32, n * 10_000);
            let mut pinned = gpu.pinned(DType::F32, ordinary.shape()).unwrap();
            pinned.copy_from(&ordinary).unwrap();
            producer.blocking_push(if n % 2 == 0 { ordinary } else { pinned.freeze() }).unwrap();
        }
    });
    let results: Vec<_> =
        plan.stream(queue.consumer().into_requests(), 3).try_collect().await.unwrap();
    let sums = results.iter().map(|outputs| outputs.tensor("y").unwrap().clone());
    assert!(sums.eq((0..20).map(|n| floats(2.0 * n as f32, n * 10_000))));
    assert_eq!(cuda.stats().uploads, 20);
}

#[tokio::test]
#[ignore = "needs two GPUs that allow peer copies"]
async fn on_two_gpus_a_tensor_goes_peer_to_peer() {
    let gpus = Cuda::builder().open_all().unwrap();
    let [first, second, ..] = gpus.as_slice() else { panic!("there is only one GPU") };
    let executor = Executor::builder().device("a", first.clone()).device("b", second.clone());
    let plan = executor.build().unwrap().load(&doubling(&add(), &["a", "b"])).await.unwrap();
    assert_eq!(apply(&plan, floats(1.0, 1 << 20)).await.unwrap(), floats(4.0, 1 << 20));
    assert_eq!((first.stats().downloads, second.stats().peer_copies), (0, 2));
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn on_gpu_a_calls_memory_is_refused_to_another_stream() {
    let forked = fanin_cuda::closure(|work| {
        Ok(work.stream().fork()?.memset_zeros(&mut work.output::<f32>([1])?)?)
    });
    let plan = executor(&Cuda::open(0).unwrap()).load(&doubling(&forked, &["gpu"])).await.unwrap();
    let error = apply(&plan, floats(1.0, 1)).await.unwrap_err();
    assert!(error.to_string().contains("only on `Work::stream`"), "{error}");
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn on_gpu_a_closure_has_its_context_though_nothing_is_copied_or_zeroed() {
    use fanin_cuda::cudarc::driver::result::ctx;
    let cuda = Cuda::open(0).unwrap();
    let check = fanin_cuda::closure(|work| {
        anyhow::ensure!(ctx::get_current()? == Some(work.stream().context().cu_ctx()));
        // SAFETY: no context is always allowed, and an empty output has nothing to write.
        unsafe {
            ctx::set_current(std::ptr::null_mut())?;
            work.unzeroed_output::<f32>([0]).map(drop)
        }
    });
    let plan = executor(&cuda).load(&doubling(&add(), &["gpu"])).await.unwrap();
    let request = Request::new().input("x", floats(1.0, 1)).leave_on_device();
    let resident: Tensor = plan.run(request).await.unwrap().take("y").unwrap();
    let plan = executor(&cuda).load(&doubling(&check, &["gpu"])).await.unwrap();
    for _ in 0..3 {
        plan.run(Request::new().input("x", resident.clone()).leave_on_device()).await.unwrap();
    }
}
