//! A queue's bandwidth, and uploading while computing.

use std::time::Instant;

use anyhow::ensure;
use fanin::queue::{Consumer, Queue, QueueOptions};
use fanin::{DType, Spec, Tensor};
use fanin_cuda::Cuda;
use fanin_cuda::cudarc::driver::CudaSlice;
use futures::TryStreamExt;

use super::{ByHand, chain};
use crate::measure::{Bench, Sampler};

const BATCHES: usize = 64;

pub(super) fn run(
    bench: &mut Bench,
    cuda: &Cuda,
    by_hand: &ByHand,
    len: usize,
) -> anyhow::Result<()> {
    let (runtime, [computing, uploading]) = (bench.runtime.clone(), &by_hand.streams);
    let batch = cuda.pinned(DType::F32, [len])?.freeze();
    // Both contenders read the same pinned memory.
    let upload = |slot: &mut CudaSlice<f32>| {
        anyhow::Ok(uploading.memcpy_htod(batch.as_slice::<f32>()?, slot)?)
    };
    let upload_alone = || {
        let mut slot = by_hand.zeros(len)?;
        seconds_each(|| {
            (0..BATCHES).try_for_each(|_| upload(&mut slot))?;
            Ok(uploading.synchronize()?)
        })
    };
    let compute_alone = |turns| {
        let (x, mut y) = (by_hand.zeros(len)?, by_hand.zeros(len)?);
        seconds_each(|| {
            (0..BATCHES).try_for_each(|_| by_hand.launch(&x, &mut y, turns))?;
            Ok(computing.synchronize()?)
        })
    };

    if bench.wants_case("upload") {
        let ours = || {
            through_a_queue(cuda, &batch, |consumer| {
                let counting = consumer.try_fold(0, async |count, _| Ok(count + 1));
                Ok(runtime.block_on(runtime.spawn(counting))??)
            })
        };
        let rate = |seconds| (4 * len) as f64 / seconds / 1e9;
        let contenders: Vec<(&str, Sampler<'_>)> = vec![
            ("fanin", Box::new(|| ours().map(rate))),
            ("cudarc", Box::new(|| upload_alone().map(rate))),
        ];
        bench.compare("upload", "GB/s", contenders)?;
    }
    if !bench.wants_case("overlap") {
        return Ok(());
    }

    // As much work as the upload takes, where overlapping matters most.
    let (goal, mut turns) = (upload_alone()?, 1_u32);
    while compute_alone(turns)? < goal {
        turns += turns.div_ceil(8);
    }
    let plan = chain(bench, cuda, 1, turns)?;
    let ours = || {
        through_a_queue(cuda, &batch, |consumer| {
            let requests = consumer.into_requests().map_ok(fanin::Request::leave_on_device);
            let counting = plan.stream(requests, 2).try_fold(0, async |count, _| Ok(count + 1));
            Ok(runtime.block_on(runtime.spawn(counting))??)
        })
    };
    let two_slots = || {
        let (mut slots, mut y) = ([by_hand.zeros(len)?, by_hand.zeros(len)?], by_hand.zeros(len)?);
        let mut read = [computing.record_event(None)?, computing.record_event(None)?];
        seconds_each(|| {
            for slot in (0..2).cycle().take(BATCHES) {
                uploading.wait(&read[slot])?;
                upload(&mut slots[slot])?;
                computing.join(uploading)?;
                by_hand.launch(&slots[slot], &mut y, turns)?;
                read[slot] = computing.record_event(None)?;
            }
            Ok(computing.synchronize()?)
        })
    };
    let contenders: Vec<(&str, Sampler<'_>)> = vec![
        ("fanin", Box::new(|| Ok(ours()? * 1e6))),
        ("cudarc", Box::new(|| Ok(two_slots()? * 1e6))),
        ("slower-stage", Box::new(|| Ok(upload_alone()?.max(compute_alone(turns)?) * 1e6))),
    ];
    bench.compare("overlap", "us", contenders)
}

/// Seconds for each batch. `drain` counts what it gets.
fn through_a_queue(
    cuda: &Cuda,
    batch: &Tensor,
    drain: impl FnOnce(Consumer) -> anyhow::Result<usize>,
) -> anyhow::Result<f64> {
    let queue =
        Queue::with_factory("batches", QueueOptions::new().tensor("x", Spec::from(batch)), cuda)?;
    let (producer, batch) = (queue.producer("loader")?, batch.clone());
    seconds_each(|| {
        std::thread::spawn(move || {
            (0..BATCHES).try_for_each(|_| producer.blocking_push(batch.clone()))
        });
        ensure!(drain(queue.consumer())? == BATCHES, "a batch was lost");
        Ok(())
    })
}

fn seconds_each(work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() / BATCHES as f64)
}
