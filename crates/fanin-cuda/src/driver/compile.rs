//! From CUDA C or PTX to a function on a GPU.

use std::ffi::{CStr, CString, c_void};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use cudarc::driver::sys::{self, CUjit_option, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};

use super::discover::{driver_version, explain};
use super::nvrtc::Nvrtc;
use super::{Function, GpuInfo};
use crate::Code;
use crate::code::Language;

const LOG_BYTES: usize = 16 << 10;

pub(super) fn load(context: &Arc<CudaContext>, info: &GpuInfo, code: &Code) -> Result<Function> {
    let mut texts = [&code.source, &code.entry].into_iter().chain(&code.options);
    ensure!(!texts.any(|text| text.contains('\0')), "the code holds a NUL character");
    let image = match code.language {
        Language::Cuda => Nvrtc::find(driver_version()? / 1000, info.capability)?
            .compile(code, info.capability)?,
        Language::Ptx => CString::new(&*code.source)?.into_bytes_with_nul(),
    };
    let module = Module::load(context, &image)?;
    let entry = &code.entry;
    // SAFETY: the module is loaded.
    match unsafe { result::module::get_function(module.raw(), CString::new(&**entry)?) } {
        Ok(function) => Ok(Function { handle: function as usize, _module: Box::new(module) }),
        Err(DriverError(CUresult::CUDA_ERROR_NOT_FOUND)) => {
            bail!(
                "the code has no kernel {entry:?}; in CUDA C, declare it `extern \"C\" __global__`"
            )
        }
        Err(cause) => Err(explain(cause)),
    }
}

/// cudarc's own does not keep the log of a failed load.
struct Module {
    handle: usize,
    context: Arc<CudaContext>,
}

impl Module {
    fn load(context: &Arc<CudaContext>, image: &[u8]) -> Result<Self> {
        context.bind_to_thread().map_err(explain)?;
        let (mut log, mut module) = (vec![0_u8; LOG_BYTES + 1], std::ptr::null_mut());
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [log.as_mut_ptr().cast(), LOG_BYTES as *mut c_void];
        // SAFETY: `image` is whole machine code, or PTX that ends in NUL. Both arrays have two entries, and the log has room for its size.
        let loaded = unsafe {
            let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
            sys::cuModuleLoadDataEx(&mut module, image.as_ptr().cast(), 2, options, values).result()
        };
        let log = CStr::from_bytes_until_nul(&log)?.to_string_lossy();
        loaded.map_err(|cause| {
            let problem = match cause.0 {
                CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
                    "the NVIDIA driver is too old for the compiler that made this PTX"
                }
                _ => "the PTX does not load",
            };
            anyhow!("{}", format!("{problem}: {}\n{log}", explain(cause)).trim_end())
        })?;
        Ok(Self { handle: module as usize, context: context.clone() })
    }

    fn raw(&self) -> sys::CUmodule {
        self.handle as sys::CUmodule
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: every launch of its function keeps the `Function`, and so this, until it has ended.
        _ = self.context.bind_to_thread().map(|()| unsafe { result::module::unload(self.raw()) });
    }
}
