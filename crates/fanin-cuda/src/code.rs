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
    /// It has the types of `<stdint.h>`, and CUDA's headers from `CUDA_HOME`, `CUDA_PATH` or their usual places.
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
