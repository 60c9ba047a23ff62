//! The ONNX devices by name, for files and command lines.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::bail;
use fanin::ExecutorBuilder;
use fanin_onnx::{Embedded, Model};

/// What runs an ONNX model. It is written, and parsed, as the `kind` of a device in a pipeline file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// `embedded`: [`fanin_onnx::Embedded`].
    Embedded,
    /// `ort`: ONNX Runtime on the CPU, which needs the feature `ort`.
    Ort,
    /// `cuda`: tract on GPU 0, which needs the feature `cuda`.
    Cuda,
    /// `ort-cuda` or `ort-cuda:N`: ONNX Runtime on that GPU, which needs the feature `ort`. Operators
    /// that its CUDA provider leaves, such as those on shapes, run on the CPU, and TF32 is off.
    OrtCuda(usize),
}

/// A device's settings in a pipeline file.
#[derive(Debug, Default)]
pub(crate) struct Options {
    pub(crate) threads: Option<usize>,
    pub(crate) slots: Option<usize>,
    pub(crate) memory: Option<u64>,
    pub(crate) library: Option<PathBuf>,
    pub(crate) flush_to_zero: Option<bool>,
}

impl Engine {
    /// One of each kind.
    pub const ALL: &[Self] = &[Self::Embedded, Self::Ort, Self::Cuda, Self::OrtCuda(0)];

    /// Adds a device of this kind, with default options.
    ///
    /// # Errors
    /// If this program was built without it.
    pub fn add_to(self, builder: ExecutorBuilder, name: &str) -> anyhow::Result<ExecutorBuilder> {
        self.add_with(builder, name, &Options::default())
    }

    /// Whether it can run on this machine. This blocks, and loads its libraries.
    ///
    /// # Errors
    /// Says what is missing.
    pub fn check(self) -> anyhow::Result<()> {
        match self {
            Self::Embedded => Ok(()),
            #[cfg(feature = "ort")]
            Self::Ort | Self::OrtCuda(_) => self.ort(&Options::default()).check(),
            #[cfg(feature = "cuda")]
            Self::Cuda => fanin_onnx::Tract::cuda().check(),
            #[allow(unreachable_patterns, reason = "it depends on the features")]
            _ => Err(self.not_built()),
        }
    }

    /// Why `model` needs ONNX Runtime, if the embedded device refuses some of its operators and ONNX
    /// Runtime is there to run them. This blocks, and loads the library only for such a model.
    #[doc(hidden)]
    pub fn need_for_ort(model: &Model) -> Option<String> {
        // A model that cannot be analysed says so when it is loaded.
        let refusals = model.refusals(&Embedded::new()).ok()?;
        let (first, others) = refusals.split_first()?;
        // What follows is advice to use ONNX Runtime.
        let first = first.rsplit_once("; ").map_or(&**first, |(cause, _)| cause);
        let reason = match others.len() {
            0 => first.to_owned(),
            more => format!("{first} (and {more} more)"),
        };
        Self::Ort.check().is_ok().then_some(reason)
    }

    /// Why a model that is quantised at load is hardly faster here than in `f32`, if that is known.
    #[doc(hidden)]
    pub fn lacks_for_int8(self) -> Option<&'static str> {
        match self {
            Self::Cuda | Self::OrtCuda(_) => Some("fanin has no fast kernels for it on a GPU"),
            #[cfg(target_arch = "x86_64")]
            Self::Ort
                if !is_x86_feature_detected!("avx512vnni")
                    && !is_x86_feature_detected!("avxvnni") =>
            {
                Some("ONNX Runtime needs a processor with VNNI for that")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Embedded if !is_x86_feature_detected!("avx2") => {
                Some("that takes a processor with AVX2")
            }
            _ => None,
        }
    }

    pub(crate) fn add_with(
        self,
        builder: ExecutorBuilder,
        name: &str,
        options: &Options,
    ) -> anyhow::Result<ExecutorBuilder> {
        let Options { threads, slots, memory, .. } = options;
        match self {
            Self::Embedded => {
                let device = threads.iter().copied().fold(Embedded::new(), Embedded::threads);
                let device = slots.iter().copied().fold(device, Embedded::slots);
                Ok(builder.device(name, memory.iter().copied().fold(device, Embedded::memory)))
            }
            #[cfg(feature = "ort")]
            Self::Ort | Self::OrtCuda(_) => Ok(builder.device(name, self.ort(options))),
            #[cfg(feature = "cuda")]
            Self::Cuda => {
                use fanin_onnx::Tract;
                let device = slots.iter().copied().fold(Tract::cuda(), Tract::slots);
                Ok(builder.device(name, memory.iter().copied().fold(device, Tract::memory)))
            }
            #[allow(unreachable_patterns, reason = "it depends on the features")]
            _ => Err(self.not_built()),
        }
    }

    pub(crate) fn is_ort(self) -> bool {
        matches!(self, Self::Ort | Self::OrtCuda(_))
    }

    #[cfg(feature = "ort")]
    fn ort(self, options: &Options) -> fanin_onnx::Ort {
        use fanin_onnx::Ort;
        let mut device = Ort::new().flush_to_zero(options.flush_to_zero.unwrap_or(false));
        if let Self::OrtCuda(gpu) = self {
            device = device.cuda(gpu).allow_cpu_fallback(true);
        }
        let device = options.library.iter().fold(device, Ort::library);
        let device = options.threads.into_iter().fold(device, Ort::threads);
        let device = options.slots.into_iter().fold(device, Ort::slots);
        options.memory.into_iter().fold(device, Ort::memory)
    }

    fn not_built(self) -> anyhow::Error {
        let feature = if self.is_ort() { "ort" } else { "cuda" };
        anyhow::anyhow!(
            "this program was built without {self}; build it with `--features {feature}`"
        )
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedded => f.pad("embedded"),
            Self::Ort => f.pad("ort"),
            Self::Cuda => f.pad("cuda"),
            Self::OrtCuda(0) => f.pad("ort-cuda"),
            Self::OrtCuda(gpu) => f.pad(&format!("ort-cuda:{gpu}")),
        }
    }
}

impl FromStr for Engine {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let numbered = || text.strip_prefix("ort-cuda:")?.parse().ok().map(Self::OrtCuda);
        match Self::ALL.iter().copied().find(|own| own.to_string() == text).or_else(numbered) {
            Some(engine) => Ok(engine),
            None => {
                bail!("there is no engine {text:?}; there are embedded, ort, cuda and ort-cuda[:N]")
            }
        }
    }
}
