//! Pools, constants, and how long buffers live.

use fanin::ErrorKind;

use super::sim::MEMORY;
use super::*;

fn floats(bytes: usize) -> Request {
    x(vec![1.0_f32; bytes / 4])
}

#[tokio::test]
async fn later_runs_allocate_nothing_and_see_nothing_of_earlier_ones() {
    let rig = Rig::new(&twice("add")).await;
    assert_eq!(y(rig.plan.run(x([1.0_f32; 4])).await), [2.0; 4]);
    let half = rig.executor.load(&twice("add_half")).await.unwrap();
    // As many blocks as a run can need, whichever of its jobs ends first.
    drop([(); 3].map(|()| rig.cuda.pinned(DType::F32, [4]).unwrap()));
    let allocations = rig.cuda.stats().allocations;
    for _ in 0..10 {
        assert_eq!(y(half.run(x([3.0_f32; 4])).await), [6.0, 6.0, 0.0, 0.0]);
        assert_eq!(rig.cuda.pinned(DType::F32, [4]).unwrap().as_slice::<f32>().unwrap(), [0.0; 4]);
    }
    let stats = rig.cuda.stats();
    assert_eq!((stats.allocations, stats.device_bytes, stats.pinned_bytes), (allocations, 0, 0));
}

#[tokio::test]
async fn a_cancelled_runs_buffers_live_until_the_gpu_has_finished() {
    let rig = Rig::new(&twice("add")).await;
    rig.sim.lock().is_paused = true;
    let run = rig.plan.run(x(rig.cuda.pinned(DType::F32, [256]).unwrap()).leave_on_device());
    rig.launched(1).await;
    drop(run);
    let polls = rig.sim.lock().polls;
    until(|| rig.sim.lock().polls > polls + 20).await;
    let stats = rig.cuda.stats();
    assert_eq!((stats.device_bytes, stats.pinned_bytes), (3 * 1024, 1024));
    assert_eq!(rig.executor.gauges().busy_slots, 1);

    rig.sim.lock().is_paused = false;
    rig.executor.shutdown().await;
    assert!(rig.sim.lock().blocks.is_empty());
}

#[tokio::test]
async fn a_constant_is_uploaded_once_at_load_and_freed_with_its_code_at_unload() {
    let rig = Rig::new(&chain(5)).await;
    assert_eq!((rig.cuda.stats().uploads, rig.cuda.stats().device_bytes), (1, 512));
    let gpu = rig.executor.devices().into_iter().find(|device| device.name == "gpu").unwrap();
    assert_eq!((gpu.memory_used, gpu.memory_limit), (4, Some(MEMORY as u64)));
    rig.plan.unload().await;
    assert_eq!(rig.cuda.stats().device_bytes, 0);
    until(|| std::sync::Arc::strong_count(&rig.sim.lock().modules) == 1).await;
}

#[tokio::test]
async fn an_output_left_on_the_gpu_or_some_of_its_rows_feed_the_next_run_without_a_copy() {
    let rig = Rig::new(&twice("add")).await;
    let mut outputs = rig.plan.run(x([1.0_f32, 2.0, 3.0]).leave_on_device()).await.unwrap();
    let resident: Tensor = outputs.take("y").unwrap();
    assert_eq!((resident.space(), rig.cuda.stats().downloads), (Some(rig.cuda.space()), 0));
    let uploads = rig.cuda.stats().uploads;
    assert_eq!(y(rig.plan.run(x(resident.rows(1..3).unwrap())).await), [8.0, 12.0]);
    assert_eq!(rig.cuda.stats().uploads, uploads);
}

#[tokio::test]
async fn empty_and_large_tensors_go_through() {
    let rig = Rig::new(&twice("add")).await;
    assert!(y(rig.plan.run(floats(0)).await).is_empty() && rig.sim.lock().launches.is_empty());
    assert_eq!(y(rig.plan.run(floats(1 << 20)).await), vec![2.0; 1 << 18]);
}

#[tokio::test]
async fn idle_memory_is_given_up_before_a_call_runs_out_and_running_out_is_no_fault() {
    let rig = Rig::new(&twice("add")).await;
    for bytes in [MEMORY / 4, MEMORY / 5, MEMORY / 4] {
        assert_eq!(y(rig.plan.run(floats(bytes)).await)[0], 2.0);
    }
    let error = rig.plan.run(floats(MEMORY / 2)).await.unwrap_err();
    let message = "node \"add\": GPU 0 has no room for 4194304 bytes: this device uses 8388608 of \
                   its 8388608";
    assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::OutOfMemory, message));
    assert_eq!(y(rig.plan.run(floats(4)).await), [2.0]);
}

#[tokio::test]
async fn idle_and_pinned_memory_keep_to_their_limits() {
    let options = Cuda::builder().max_idle_bytes(4096).max_pinned_bytes(100_000);
    let rig = Rig::with(options, &twice("add")).await;
    let mut kept = Vec::new();
    for _ in 0..10 {
        kept.push(rig.plan.run(floats(32 << 10)).await.unwrap());
    }
    let _lent = [(); 10].map(|()| rig.plan.alloc("x", [8 << 10]).unwrap());
    assert_eq!(rig.cuda.stats().pinned_bytes, 3 * (32 << 10));
    until(|| rig.cuda.stats().idle_bytes <= 2 * 4096).await;
}

#[tokio::test]
async fn the_thread_ends_and_all_memory_is_freed_with_the_last_tensor() {
    let Rig { sim, cuda, executor, plan } = Rig::new(&chain(2)).await;
    let mut outputs = plan.run(x([1.0_f32]).leave_on_device()).await.unwrap();
    executor.shutdown().await;
    drop((cuda, executor, plan));
    let last = outputs.take::<Tensor>("y").unwrap().to_host().await.unwrap();
    assert_eq!(last.as_slice::<f32>().unwrap(), [3.0]);
    until(|| !sim.is_in_use()).await;
    assert!(sim.lock().blocks.is_empty());
}
