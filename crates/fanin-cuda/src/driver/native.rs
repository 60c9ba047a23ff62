//! The real driver, through cudarc.

use std::ffi::c_void;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::cublas::{self, CudaBlas};
use cudarc::driver::sys::{self, CUevent, CUfunction, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError, LaunchConfig, result};
use fanin::{Error, ErrorKind};
use parking_lot::Mutex;

use super::discover::explain;
use super::{Address, Driver, Event, Function, GpuInfo, Memory, RawStream, compile, gpus};
use crate::Code;

pub(crate) struct Native {
    events: Mutex<Vec<Event>>,
    context: Arc<CudaContext>,
    info: GpuInfo,
}

impl Native {
    pub(crate) fn open(ordinal: usize) -> Result<Self> {
        let all = gpus()?;
        let missing = || format!("there is no GPU {ordinal}: the last is {}", all.len() - 1);
        let info = all.get(ordinal).with_context(missing)?.clone();
        let context = CudaContext::new(ordinal).map_err(explain);
        let context = context.with_context(|| format!("cannot open GPU {ordinal}"))?;
        Ok(Self { events: Mutex::default(), context, info })
    }
}

impl Drop for Native {
    fn drop(&mut self) {
        for event in self.events.get_mut().iter() {
            // SAFETY: it is this driver's, and whoever could use it has gone.
            _ = within(&self.context, || unsafe { result::event::destroy(event.0 as CUevent) });
        }
    }
}

/// Makes a call of the driver with `context` current on this thread.
fn within<T>(
    context: &CudaContext,
    call: impl FnOnce() -> Result<T, DriverError>,
) -> Result<T, DriverError> {
    // Not `bind_to_thread`, which also reports errors that others' destructors have left behind.
    if result::ctx::get_current()? != Some(context.cu_ctx()) {
        // SAFETY: the context is alive.
        unsafe { result::ctx::set_current(context.cu_ctx()) }?;
    }
    call()
}

impl Driver for Native {
    fn info(&self) -> &GpuInfo {
        &self.info
    }

    fn alloc(&self, memory: Memory, bytes: usize) -> Result<Option<Address>> {
        // SAFETY: the memory is only handed out here, not read.
        let allocated = within(&self.context, || unsafe {
            match memory {
                Memory::Device => result::malloc_sync(bytes),
                Memory::Pinned => result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_PORTABLE)
                    .map(|pointer| pointer as Address),
            }
        });
        match allocated {
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Ok(None),
            allocated => allocated.map(Some).map_err(explain),
        }
    }

    unsafe fn free(&self, memory: Memory, address: Address) {
        // SAFETY: the caller's promise. It fails only in a context that is lost.
        _ = within(&self.context, || unsafe {
            match memory {
                Memory::Device => result::free_sync(address),
                Memory::Pinned => result::free_host(address as *mut c_void),
            }
        });
    }

    fn stream(&self) -> Result<Box<dyn RawStream>> {
        let stream = self.context.new_stream().map_err(explain)?;
        Ok(Box::new(NativeStream { stream, blas: Mutex::default() }))
    }

    fn event(&self) -> Result<Event> {
        let create = || result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        let event = within(&self.context, create).map_err(|cause| match cause.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Error::new(ErrorKind::OutOfMemory, "not enough memory for an event").into()
            }
            _ => explain(cause),
        })?;
        Ok(*self.events.lock().push_mut(Event(event as usize)))
    }

    fn is_reached(&self, event: Event) -> Result<bool> {
        // SAFETY: events live as long as `self`.
        match within(&self.context, || unsafe { result::event::query(event.0 as CUevent) }) {
            Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            reached => reached.map(|()| true).map_err(explain),
        }
    }

    fn quiesce(&self) {
        // An error means that the context is lost, and its work aborted.
        _ = within(&self.context, result::ctx::synchronize);
    }

    fn load(&self, code: &Code) -> Result<Function> {
        compile::load(&self.context, &self.info, code)
    }

    fn connect(&self, peer: &dyn Driver) -> Result<bool> {
        let (ours, theirs) = (&self.context, peer.context().context("the peer is not a GPU")?);
        if ours.ordinal() == theirs.ordinal() {
            return Ok(true);
        }
        let mut is_possible = 0;
        // SAFETY: both contexts are alive, and the first call writes one integer.
        let connected = within(ours, || unsafe {
            sys::cuDeviceCanAccessPeer(&mut is_possible, ours.cu_device(), theirs.cu_device())
                .result()?;
            match is_possible {
                0 => Ok(false),
                _ => sys::cuCtxEnablePeerAccess(theirs.cu_ctx(), 0).result().map(|()| true),
            }
        });
        match connected {
            Err(DriverError(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)) => Ok(true),
            Err(DriverError(CUresult::CUDA_ERROR_TOO_MANY_PEERS)) => Ok(false),
            connected => connected.map_err(explain),
        }
    }

    fn context(&self) -> Option<&Arc<CudaContext>> {
        Some(&self.context)
    }
}

struct NativeStream {
    stream: Arc<CudaStream>,
    blas: Mutex<Option<CudaBlas>>,
}

impl NativeStream {
    fn enqueue(&self, call: impl FnOnce(sys::CUstream) -> Result<(), DriverError>) -> Result<()> {
        within(self.stream.context(), || call(self.stream.cu_stream())).map_err(explain)
    }
}

impl RawStream for NativeStream {
    fn bind(&self) -> Result<()> {
        self.enqueue(|_| Ok(()))
    }

    fn record(&self, event: Event) -> Result<()> {
        // SAFETY: whoever holds a stream holds its driver, and so its events.
        self.enqueue(|stream| unsafe { result::event::record(event.0 as CUevent, stream) })
    }

    fn wait(&self, event: Event) -> Result<()> {
        // SAFETY: as in `record`, for the stream that recorded it.
        self.enqueue(|stream| unsafe {
            sys::cuStreamWaitEvent(stream, event.0 as CUevent, 0).result()
        })
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // An empty tensor's address is nowhere.
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        self.enqueue(|stream| unsafe { sys::cuMemcpyAsync(to, from, bytes, stream).result() })
    }

    unsafe fn zero(&self, at: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.enqueue(|stream| unsafe { result::memset_d8_async(at, 0, bytes, stream) })
    }

    unsafe fn launch(
        &self,
        function: &Function,
        shape: LaunchConfig,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let LaunchConfig { grid_dim, block_dim, shared_mem_bytes: shared } = shape;
        let (function, most_shared) = (
            function.handle as CUfunction,
            sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        );
        // SAFETY: the caller's promise.
        self.enqueue(|stream| unsafe {
            // Over 48 KiB, static memory included, it has to be asked for.
            let wanted = shared.try_into().unwrap_or(i32::MAX);
            let allowed = || result::function::get_function_attribute(function, most_shared);
            if wanted > 0 && allowed()? < wanted {
                // Another call may be about to launch with more, so the limit only rises.
                static RAISING: Mutex<()> = Mutex::new(());
                let _raising = RAISING.lock();
                result::function::set_function_attribute(
                    function,
                    most_shared,
                    wanted.max(allowed()?),
                )?;
            }
            result::launch_kernel(function, grid_dim, block_dim, shared, stream, arguments)
        })
    }

    fn cudarc(&self) -> Option<&Arc<CudaStream>> {
        Some(&self.stream)
    }

    fn with_blas(&self, body: &mut dyn FnMut(&CudaBlas) -> Result<()>) -> Result<()> {
        self.bind()?;
        let mut blas = self.blas.lock();
        if let Some(blas) = &*blas {
            return body(blas);
        }
        // SAFETY: loads cuBLAS's library, whose initialisers are trusted like any library's.
        ensure!(unsafe { cublas::sys::is_culib_present() }, "libcublas cannot be loaded");
        body(blas.insert(CudaBlas::new(self.stream.clone()).context("cannot start cuBLAS")?))
    }
}

impl Drop for NativeStream {
    fn drop(&mut self) {
        // cudarc panics if it cannot destroy a handle, as in a context that is lost.
        if self.blas.get_mut().is_some() && self.stream.synchronize().is_err() {
            std::mem::forget(self.blas.get_mut().take());
        }
    }
}
