//! Makes a session allocate through a [`Meter`].
//!
//! ONNX Runtime does not check what an allocator returns: its own throws a C++ exception when it fails,
//! and the call ends with an error. Rust cannot throw one. So to refuse, this allocator asks ONNX
//! Runtime's own for more than any machine has, and lets that exception pass through it.

#![expect(unsafe_code, reason = "ort has no safe way to supply an allocator")]

use std::ffi::c_void;
use std::mem::transmute;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use ort::AsPointer;
use ort::environment::Environment;
use ort::memory::MemoryInfo;
use ort::session::Session;
use ort::session::builder::SessionBuilder;
use ort::sys::{OrtAllocator, OrtMemoryInfo};
use parking_lot::Mutex;

use super::meter::Meter;

type Allocate = unsafe extern "system" fn(*mut OrtAllocator, usize) -> *mut c_void;
/// The same function, as one that an exception may leave.
type AllocateOrThrow = unsafe extern "system-unwind" fn(*mut OrtAllocator, usize) -> *mut c_void;
type Reserve = unsafe extern "system" fn(*const OrtAllocator, usize) -> *mut c_void;

/// A session takes the allocator that its environment has while it is made, so one is made at a time.
static REGISTERING: Mutex<()> = Mutex::new(());

/// A session, and the allocator that it points to.
pub(super) struct Metered {
    // Dropped in this order, as the session frees its weights through the allocator.
    pub(super) session: Mutex<Session>,
    allocator: Arc<Allocator>,
}

#[repr(C)]
struct Allocator {
    /// First, so that a pointer to it is one to the whole.
    functions: OrtAllocator,
    info: MemoryInfo<'static>,
    meter: Meter,
}

impl Metered {
    /// Loads `model`. Its allocations go through `meter` if there is an `environment` to register that
    /// with, which must be one that only this crate makes sessions in.
    pub(super) fn load(
        mut builder: SessionBuilder,
        model: &[u8],
        meter: Meter,
        environment: Option<&Environment>,
    ) -> anyhow::Result<Self> {
        // SAFETY: the types differ only in whether Rust lets the function unwind, and in a pointer's
        // `const`. Only ONNX Runtime calls it, and expects it to throw.
        let (allocate, reserve) = unsafe {
            let allocate = transmute::<AllocateOrThrow, Allocate>(allocate);
            (allocate, transmute::<Allocate, Reserve>(allocate))
        };
        let functions = OrtAllocator {
            Alloc: Some(allocate),
            Reserve: Some(reserve),
            Free: Some(free),
            Info: Some(info),
            // SAFETY: the functions that it leaves out and ONNX Runtime needs are all set above.
            ..unsafe { OrtAllocator::default() }
        };
        let allocator = Arc::new(Allocator { functions, info: MemoryInfo::default(), meter });
        let Some(environment) = environment else {
            return Ok(Self { session: builder.commit_from_memory(model)?.into(), allocator });
        };
        let mut builder =
            builder.with_env_allocators().map_err(|cause| anyhow::anyhow!("{cause}"))?;

        let _alone = REGISTERING.lock();
        let _registered = Registered::new(environment, &allocator)?;
        Ok(Self {
            session: builder.commit_from_memory(model)?.into(),
            allocator: allocator.clone(),
        })
    }

    pub(super) fn meter(&self) -> &Meter {
        &self.allocator.meter
    }
}

/// While it exists, the environment gives the allocator to new sessions.
struct Registered<'a>(&'a Environment, &'a Allocator);

impl<'a> Registered<'a> {
    fn new(environment: &'a Environment, allocator: &'a Allocator) -> ort::Result<Self> {
        let whole = ptr::from_ref(allocator).cast_mut().cast();
        // SAFETY: the environment keeps the pointer until this is dropped. The one session that takes it
        // meanwhile goes into a `Metered`, which drops it first. Nobody writes through the pointer, and
        // the status is new and ours.
        unsafe {
            let status = (ort::api().RegisterAllocator)(environment.ptr().cast_mut(), whole);
            ort::Error::result_from_status(status)?;
        }
        Ok(Self(environment, allocator))
    }
}

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        let (environment, info) = (self.0.ptr().cast_mut(), self.1.info.ptr());
        // SAFETY: both pointers are live, and the status is new and ours. It fails only if nothing is
        // registered.
        _ = unsafe {
            ort::Error::result_from_status((ort::api().UnregisterAllocator)(environment, info))
        };
    }
}

unsafe extern "system-unwind" fn allocate(this: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    // SAFETY: ONNX Runtime passes the pointer that was registered, and the `Allocator` is still alive.
    let allocator = unsafe { &*this.cast::<Allocator>() };
    allocator.meter.allocate(bytes).unwrap_or_else(throw_out_of_memory)
}

unsafe extern "system" fn free(this: *mut OrtAllocator, address: *mut c_void) {
    // SAFETY: as in `allocate`.
    unsafe { &*this.cast::<Allocator>() }.meter.free(address);
}

unsafe extern "system" fn info(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: as in `allocate`.
    unsafe { &*this.cast::<Allocator>() }.info.ptr()
}

/// Fails as ONNX Runtime's own allocator does.
fn throw_out_of_memory() -> *mut c_void {
    /// With room for the padding that it adds.
    const IMPOSSIBLE: usize = usize::MAX - (1 << 16);
    let mut own = ptr::null_mut();
    // SAFETY: the default allocator is a static of the library, and its `Alloc` takes any size. It is
    // called as a function that may unwind, from frames that allow that and hold no lock.
    unsafe {
        _ = ort::Error::result_from_status((ort::api().GetAllocatorWithDefaultOptions)(&mut own));
        match NonNull::new(own).and_then(|own| own.as_ref().Alloc) {
            Some(allocate) => transmute::<Allocate, AllocateOrThrow>(allocate)(own, IMPOSSIBLE),
            None => ptr::null_mut(),
        }
    }
}
