//! A run's outputs, and the memory that they go into.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use futures::FutureExt;
use futures::future::{Either, select};

use super::run_state::RunGuard;
use super::{PlanVersion, RunState};
use crate::base::{NodeId, ValueId, catch_panic, error};
use crate::graph::Selector;
use crate::graph::outputs::OutputList;
use crate::kernel::Allocation;
use crate::memory::SMALLEST_COUNTED;
use crate::observe::Probes;
use crate::{
    DType, Data, Error, ErrorKind, Outputs, Result, Tensor, TensorError, TensorMut, with_element,
};

#[derive(Default)]
pub(super) struct Results {
    outputs: OutputList,
    missing: usize,
    /// The caller's buffers that no kernel has taken.
    buffers: Vec<(ValueId, TensorMut)>,
    leaves_on_device: bool,
    /// Whether work that nobody waits for still holds the run, which then answers as soon as it has its outputs.
    has_abandoned_work: bool,
    rare: Option<Box<Rare>>,
}

#[derive(Default)]
struct Rare {
    /// What has failed without failing the run.
    failures: Vec<Error>,
    /// A caller who waits for one output.
    waker: Option<Waker>,
}

impl Results {
    #[inline]
    pub(super) fn new(
        count: usize,
        buffers: Vec<(ValueId, TensorMut)>,
        leaves_on_device: bool,
    ) -> Self {
        let outputs = if count <= 2 {
            OutputList::from_buf_and_len([None, None], count)
        } else {
            vec![None; count].into()
        };
        Self {
            outputs,
            missing: count,
            buffers,
            leaves_on_device,
            has_abandoned_work: false,
            rare: None,
        }
    }
}

impl RunState {
    #[inline]
    pub(super) fn deliver_output(self: &Arc<Self>, index: usize, data: Data) {
        let wants_on_host = || {
            let (value, results) = (self.schedule().outputs.values[index], self.results.lock());
            !results.leaves_on_device || results.buffers.iter().any(|(own, _)| *own == value)
        };
        if data.space().is_some() && wants_on_host() {
            self.download_output(index, data)
        } else {
            self.set_output(index, data)
        }
    }

    /// In a task of its own, so that the nodes that read the value need not wait.
    #[cold]
    fn download_output(self: &Arc<Self>, index: usize, mut data: Data) {
        let run = RunGuard::new(self.clone());
        self.plan.shared.spawn(&self.params.runtime, async move {
            let producer = run
                .schedule()
                .producer(&run.plan.compiled.graph, run.schedule().outputs.values[index]);
            let probes = run.params.probe.clone().zip(producer);
            let copying = probes.map(|(probe, node)| {
                Probes { probes: [probe].into(), node, members: 1 }.download_output()
            });
            let download = async {
                if let Either::Left((result, _)) =
                    select(pin!(data.download()), pin!(run.failed())).await
                {
                    result?;
                }
                drop(copying);
                Ok(data)
            };
            match AssertUnwindSafe(download).catch_unwind().await {
                Ok(Ok(data)) => run.set_output(index, data),
                Ok(Err(error)) => run.fail(error),
                Err(payload) => {
                    let cause = Error::from_panic(&*payload);
                    run.fail(Error::caused_by(cause.kind(), "an output's download", cause));
                }
            }
            run.release();
        });
    }

    fn set_output(&self, index: usize, data: Data) {
        let mut results = self.results.lock();
        (results.outputs[index], results.missing) = (Some(data), results.missing - 1);
        let answers_now = results.has_abandoned_work && results.missing == 0;
        let waker = results.rare.as_mut().and_then(|rare| rare.waker.take());
        drop(results);
        if answers_now {
            self.answer_early();
        }
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// One output, as the only value of its own `Outputs`. It stays pending if the run answers first.
    pub(super) fn poll_output(&self, key: &Selector<'_>, cx: &Context<'_>) -> Poll<Outputs> {
        let (layout, mut results) = (&self.schedule().outputs, self.results.lock());
        let mut only: OutputList = layout.values.iter().map(|_| None).collect();
        // Reading the result says what is wrong with a key that is no output's.
        if let Some(index) =
            layout.names.resolve(key, String::new).ok().and_then(|it| layout.index_of(it))
        {
            only[index] = results.outputs.get(index).cloned().flatten();
            if only[index].is_none() {
                results.rare.get_or_insert_default().waker = Some(cx.waker().clone());
                return Poll::Pending;
            }
        }
        Poll::Ready(Outputs::new(self.params.id, layout.clone(), only, Box::default()))
    }

    /// Keeps an error of `node` that does not fail the run for the caller. Returns it as the caller will see it.
    #[cold]
    pub(super) fn add_failure(&self, node: NodeId, error: Error) -> Error {
        let error = error.at_node(&self.plan.compiled.nodes[node].name).in_run(self.params.id);
        tracing::debug!(graph = self.plan.compiled.graph.name(), "the run goes on: {error:#}");
        self.results.lock().rare.get_or_insert_default().failures.push(error.clone());
        self.lineage.iter().flat_map(|it| &it.shared_work).for_each(|work| work.set_degraded());
        error
    }

    /// A call has outlived the future that waited for it. Neither this run nor those around it wait for that call.
    #[cold]
    pub(super) fn note_abandoned_work(&self) {
        let mut results = self.results.lock();
        results.has_abandoned_work = true;
        let is_complete = results.missing == 0 && self.state.get().is_some();
        drop(results);
        if is_complete {
            self.answer_early();
        }
        if let Some(lineage) = &self.lineage {
            lineage.parent.note_abandoned_work();
        }
    }

    /// For a run that has failed, while a kernel that has replied early may still have its call.
    pub(super) fn note_if_work_outlives_reply(&self) {
        if self.state.get().is_some_and(|state| {
            state.nodes.iter().any(|node| node.activity.has_call_after_reply())
        }) {
            self.note_abandoned_work();
        }
    }

    #[cold]
    fn answer_early(&self) {
        self.fail_if_interrupted();
        if let Some(answer) = self.lifecycle.transition_to_answered() {
            let results = std::mem::take(&mut *self.results.lock());
            self.answer(answer, catch_panic(|| self.collect(results)), None);
        }
    }

    /// The outputs of a run that no error has ended.
    #[inline]
    pub(super) fn collect(
        &self,
        Results { mut outputs, missing, buffers, rare, .. }: Results,
    ) -> Result<Outputs> {
        assert_eq!(missing, 0, "a run that has not failed has all its outputs (invariant 2)");
        for (value, mut buffer) in buffers {
            let output =
                self.schedule().outputs.index_of(value).and_then(|index| outputs[index].as_mut());
            let output = output.expect("a value with a buffer is among the outputs");
            // It is a tensor unless it is absent.
            let Some(tensor) = output.get::<Tensor>() else { continue };
            buffer.copy_from(tensor).map_err(|cause| self.unfit_buffer(value, &cause))?;
            self.plan.executor().counters.output_copies.fetch_add(1, Relaxed);
            *output = buffer.into();
        }
        let failures = rare.map(|rare| rare.failures.into()).unwrap_or_default();
        Ok(Outputs::new(self.params.id, self.schedule().outputs.clone(), outputs, failures))
    }

    pub(super) fn alloc_for_node(
        &self,
        node: NodeId,
        buffer: Allocation,
        dtype: DType,
        shape: &[usize],
    ) -> Result<TensorMut> {
        let wiring = &self.plan.compiled.wiring[node];
        let (side, index, value) = match buffer {
            Allocation::Input(index) => ("input", index, wiring.by_port().nth(index).flatten()),
            Allocation::Output { index, .. } => {
                ("output", index, wiring.outputs.get(index).copied().flatten())
            }
        };
        if let (Allocation::Output { may_be_callers: true, .. }, Some(value)) = (buffer, value)
            && let Some(mut buffer) = self.take_callers_buffer(value)
        {
            let Err(cause) = buffer.reset(dtype, shape) else { return Ok(buffer) };
            // The kernel may have guessed the shape, and go on to ask for another.
            self.results.lock().buffers.push((value, buffer));
            return Err(self.unfit_buffer(value, &cause));
        }
        self.plan.alloc(value, dtype, shape).map_err(|cause| match cause.kind() {
            kind @ (ErrorKind::OutOfMemory | ErrorKind::Overloaded) => {
                Error::new(kind, format!("{side} {index}: {cause}"))
            }
            // A shape that makes no sense is the kernel's fault, and not the request's.
            _ => error!(KernelFailed, "{side} {index}: {cause}"),
        })
    }

    fn take_callers_buffer(&self, value: ValueId) -> Option<TensorMut> {
        let buffers = &mut self.results.lock().buffers;
        let index = buffers
            .iter()
            .position(|(known, _)| *known == value && !self.schedule().is_supplied(value))?;
        Some(buffers.swap_remove(index).1)
    }

    fn unfit_buffer(&self, value: ValueId, cause: &TensorError) -> Error {
        error!(
            InvalidInput,
            "the buffer for {:?} does not fit: {cause}", self.plan.compiled.ports[value].name
        )
    }
}

impl PlanVersion {
    /// Zeroed host memory for `value`: from one of its devices if any supplies some, and otherwise from the pool. It
    /// counts against the memory budget if it is large.
    pub(crate) fn alloc(
        &self,
        value: Option<ValueId>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<TensorMut> {
        let len = shape.iter().try_fold(1_isize, |len, &it| len.checked_mul(it.try_into().ok()?));
        let element = with_element!(dtype, T => size_of::<T>() as u64);
        // A shape that overflows is an error of its own.
        let counted = len
            .map(|len| element.saturating_mul(len as u64))
            .filter(|&bytes| bytes >= SMALLEST_COUNTED);
        let held =
            counted.map(|bytes| self.executor().resources.memory.hold_buffer(bytes)).transpose()?;

        let users = value.into_iter().flat_map(|value| self.compiled.users(value));
        let mut buffer = users
            .filter_map(|user| user.device.alloc_host(dtype, shape))
            .find(|buffer| buffer.dtype() == dtype && buffer.shape() == shape)
            .map_or_else(|| self.executor().buffers.zeros(dtype, shape), Ok)?;
        if let Some(held) = held {
            buffer.attach(held);
        }
        Ok(buffer)
    }
}
