//! Calls that fail, and GPUs that do.

use fanin::ErrorKind;
use futures::future::join_all;

use super::*;

#[tokio::test]
async fn after_a_sticky_fault_every_waiter_gets_an_error_and_the_device_is_unhealthy() {
    let rig = Rig::with(Cuda::builder().slots(4), &chain(2)).await;
    let trap = rig.executor.load(&twice("trap")).await.unwrap();
    let mut earlier = rig.plan.run(x([1.0_f32]).leave_on_device()).await.unwrap();
    // The trap's stream alone advances.
    rig.sim.lock().held.extend(0..=rig.cuda.0.options.streams);
    let mut runs = vec![trap.run(x([1.0_f32]).leave_on_device())];
    let stream = rig.launched(3).await[2];
    runs.extend((0..10).map(|_| rig.plan.run(x([1.0_f32]))));
    rig.launched(6).await;
    rig.sim.lock().held.retain(|&held| held != stream);

    for result in join_all(runs).await {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceLost, "{error}");
        assert!(error.to_string().ends_with("GPU 0 has failed: an illegal address"), "{error}");
    }
    assert_eq!(rig.plan.check_ready().unwrap_err().kind(), ErrorKind::DeviceLost);
    assert!(earlier.take::<Tensor>("y").unwrap().to_host().await.is_err());
    let another = Executor::builder().device("gpu", rig.cuda.clone()).build().unwrap();
    assert_eq!(another.load(&chain(1)).await.unwrap_err().kind(), ErrorKind::DeviceLost);
    rig.executor.shutdown().await;
}

#[tokio::test]
async fn a_fault_is_a_lost_device_whichever_step_meets_it_first() {
    let graph = from_x_to_y(|graph, x| adder(graph, "a").fallback("spare").inputs([x, x]).output());
    for is_warm in [false, true] {
        let (sim, spare) = (Sim::new(0), Sim::new(0).gpu(Cuda::builder()));
        let executor = Executor::builder().device("gpu", sim.gpu(Cuda::builder()));
        let plan = executor.device("spare", spare).build().unwrap().load(&graph).await.unwrap();
        if is_warm {
            assert_eq!(y(plan.run(x([1.0_f32])).await), [2.0]);
        }
        sim.lock().is_lost = true;
        assert_eq!(y(plan.run(x([2.0_f32])).await), [4.0]);
    }
}

#[tokio::test]
async fn a_fault_after_an_early_reply_is_a_lost_device_and_no_failed_download() {
    let rig = Rig::new(&twice("trap")).await;
    assert_eq!(rig.plan.run(x([1.0_f32])).await.unwrap_err().kind(), ErrorKind::DeviceLost);
}

#[tokio::test]
async fn a_call_that_fails_or_panics_halfway_harms_nothing() {
    let rig = Rig::new(&twice("add")).await;
    let halfway = |end: fn() -> anyhow::Result<()>| {
        crate::closure(move |work| work.output::<f32>([100]).and_then(|_| end()))
    };
    let too_wide = |_: &fanin::Call| Ok(Launch::new([1; 3], [2000, 1, 1]));
    let cases = [
        (halfway(|| anyhow::bail!("no")), ErrorKind::KernelFailed, "no"),
        (halfway(|| std::panic::resume_unwind(Box::new("bug"))), ErrorKind::Panicked, "bug"),
        (
            crate::closure(|work| work.input::<i64>(0).map(drop)),
            ErrorKind::KernelFailed,
            "input 0: expected i64, got f32[1]",
        ),
        (
            crate::closure(|work| work.output::<f32>([usize::MAX, 2]).map(drop)),
            ErrorKind::KernelFailed,
            "overflows",
        ),
        (
            // SAFETY: the launch is refused.
            unsafe { crate::kernel(Code::ptx("", "add"), too_wide) },
            ErrorKind::KernelFailed,
            "cannot launch (1, 1, 1) blocks of (2000, 1, 1) threads and 0 shared bytes",
        ),
    ];
    for (program, kind, message) in cases {
        let graph = from_x_to_y(|graph, x| graph.node("a", program).on("gpu").input(x).output());
        let error = rig.executor.load(&graph).await.unwrap().run(x([1.0_f32])).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(message), "{error}");
        assert_eq!(y(rig.plan.run(x([1.0_f32])).await), [2.0]);
    }
    assert_eq!(rig.cuda.stats().device_bytes, 0);
}

#[tokio::test]
async fn what_a_gpu_cannot_run_or_hold_is_refused() {
    let rig = Rig::new(&twice("add")).await;
    let load = async |program: Program| {
        let mut graph = Graph::builder("test");
        let x = graph.input("x", Spec::any());
        let y = graph.node("a", program).on("gpu").input(x).output();
        graph.output("y", y);
        rig.executor.load(&graph.build().unwrap()).await
    };
    let refusal = async |program| load(program).await.unwrap_err().to_string();
    let message = r#"node "a": device "gpu" runs CUDA programs, not a model"#;
    assert_eq!(refusal(Program::new("a model", ())).await, message);
    assert_eq!(
        refusal(crate::blas(|_, _| Ok(()))).await,
        r#"node "a": libcublas cannot be loaded"#
    );

    let plan = load(crate::closure(|_| Ok(()))).await.unwrap();
    let error = plan.run(x(["text"])).await.unwrap_err();
    let message = r#"node "a": input 0: a GPU cannot hold byte strings"#;
    assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::InvalidInput, message));
}

#[tokio::test]
async fn a_gpu_that_can_make_no_more_events_is_not_lost() {
    let rig = Rig::new(&twice("add")).await;
    rig.sim.lock().has_room_for_events = false;
    for result in join_all((0..20).map(|_| rig.plan.run(x([1.0_f32])))).await {
        // One that must wait for another stream fails alone.
        match result {
            Err(error) => assert!(error.to_string().ends_with("out of memory"), "{error}"),
            result => assert_eq!(y(result), [2.0]),
        }
    }
    rig.plan.check_ready().unwrap();
    rig.sim.lock().has_room_for_events = true;
    assert_eq!(y(rig.plan.run(x([1.0_f32])).await), [2.0]);
}

#[tokio::test]
async fn a_closure_meets_new_shapes_off_the_runtimes_workers() {
    let (sender, threads) = std::sync::mpsc::channel();
    let closure = crate::closure(move |work| {
        sender.send(std::thread::current().id())?;
        work.output::<f32>([1]).map(drop)
    });
    let rig =
        Rig::new(&from_x_to_y(|graph, x| graph.node("own", closure).on("gpu").input(x).output()))
            .await;
    for (len, is_new) in [(1, true), (1, false), (2, true), (1, false)] {
        rig.plan.run(x(vec![1.0_f32; len])).await.unwrap();
        assert_eq!(threads.recv().unwrap() != std::thread::current().id(), is_new);
    }
}
