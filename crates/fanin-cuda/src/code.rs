//! A kernel's source.

/// A kernel's source, which is compiled when its graph is loaded.
#[derive(Clone, Debug)]
#[must_use]
pub struct Code {
    pub(crate) language: Language,
    pub(crate) source: String,
    pub(crate) entry: String,
    pub(crate) options: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Language {
    Cuda,
    Ptx,
}

impl Code {
    /// CUDA C, in which `entry` is an `extern "C" __global__` function. It needs NVRTC at run time.
    ///
    /// NVRTC 12 works with every supported driver. NVRTC 13 needs a driver for CUDA 13, and a
    /// Turing or later GPU. If compilation fails, the load's error includes the compiler's log.
    ///
    /// The source can use the types of `<stdint.h>`, and CUDA's headers such as `cuda_fp16.h`.
    /// The headers come from `CUDA_HOME`, `CUDA_PATH` or a usual place such as `/usr/local/cuda`.
    pub fn cuda(source: impl Into<String>, entry: impl Into<String>) -> Self {
        let (source, entry) = (source.into(), entry.into());
        Self { language: Language::Cuda, source, entry, options: Vec::new() }
    }

    /// PTX, which needs only the driver.
    pub fn ptx(source: impl Into<String>, entry: impl Into<String>) -> Self {
        Self { language: Language::Ptx, ..Self::cuda(source, entry) }
    }

    /// Adds an option for NVRTC, such as `-DWIDTH=64` or `-I/opt/cutlass/include`.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }
}
