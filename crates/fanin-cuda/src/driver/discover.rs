//! Which GPUs there are, or why there are none.

use anyhow::{Result, anyhow, bail, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};

/// As the driver counts: a thousand for each major version, and ten for each minor.
const OLDEST_DRIVER: i32 = 12_000;

/// One GPU, from [`gpus`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// What [`Cuda::open`](crate::Cuda::open) takes.
    pub ordinal: usize,
    /// Its maker's name for it.
    pub name: String,
    /// All its memory, in bytes.
    pub memory: u64,
    /// Its compute capability, such as `(9, 0)`.
    pub capability: (i32, i32),
}

/// The GPUs that this process can see. This blocks, but opens none of them.
///
/// # Errors
/// If there is no NVIDIA driver, it is for a CUDA before 12.0, or it finds no GPU.
pub fn gpus() -> Result<Vec<GpuInfo>> {
    // SAFETY: loads the driver's library, whose initialisers are trusted like any library's.
    let has_driver = unsafe { sys::is_culib_present() };
    ensure!(has_driver, "there is no NVIDIA driver: its library, libcuda, cannot be loaded");
    let version = driver_version()?;
    ensure!(
        version >= OLDEST_DRIVER,
        "the NVIDIA driver is too old: it is for CUDA {}.{}, and 12.0 or later is needed",
        version / 1000,
        version % 1000 / 10
    );
    let count = match result::init().and_then(|()| result::device::get_count()) {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
            bail!("the NVIDIA driver finds no GPU")
        }
        Err(cause) => bail!("the NVIDIA driver cannot start: {}", explain(cause)),
        Ok(count) => count,
    };
    (0..count).map(|ordinal| describe(ordinal).map_err(explain)).collect()
}

pub(super) fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: writes one integer. Every driver has this function.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(explain)?;
    Ok(version)
}

fn describe(ordinal: i32) -> Result<GpuInfo, DriverError> {
    let device = result::device::get(ordinal)?;
    // SAFETY: the driver has just given out `device`.
    let (memory, major, minor) = unsafe {
        let attribute = |which| result::device::get_attribute(device, which);
        (
            result::device::total_mem(device)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        )
    };
    let (ordinal, name) = (ordinal as usize, result::device::get_name(device)?);
    Ok(GpuInfo { ordinal, name, memory: memory as u64, capability: (major, minor) })
}

pub(super) fn explain(error: DriverError) -> anyhow::Error {
    let text = error.error_string().unwrap_or(c"a driver error").to_string_lossy();
    anyhow!("{text} ({:?})", error.0)
}
