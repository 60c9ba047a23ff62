//! What both sides put on the wire.

#[cfg(feature = "remote")]
mod codec;
pub(crate) mod extensions;
mod fields;
pub(crate) mod messages;
mod raw;
pub(crate) mod trace;
mod typed;

use anyhow::{Context, ensure};
#[cfg(feature = "remote")]
pub(crate) use codec::Codec;
use fanin::{DType, Dim, Port, Spec, with_element};
pub(crate) use fields::{MOST_TENSORS, decode_bounded};
pub(crate) use raw::{from_raw, to_raw};
pub(crate) use typed::{from_grpc, to_grpc};

pub(crate) const SERVICE: &str = "inference.GRPCInferenceService";
pub(crate) const MAX_MESSAGE_BYTES: usize = 256 << 20;
pub(crate) const HIGHEST_RANK: usize = 64;
/// Of the levels that fanin's server tells apart, of which 1 is the highest.
pub(crate) const LOWEST_PRIORITY: u64 = 3;
/// A header and not a parameter, so that a proxy can set it.
pub(crate) const TENANT: &str = "fanin-tenant";
pub(crate) const LONGEST_TENANT: usize = 256;
/// The parameter of an answer that tells of nodes that have failed without failing the run, each on a line.
pub(crate) const FAILURES: &str = "failures";
pub(crate) const MOST_FAILURES: usize = 8;

const TYPES: [(DType, &str); 14] = [
    (DType::Bool, "BOOL"),
    (DType::U8, "UINT8"),
    (DType::U16, "UINT16"),
    (DType::U32, "UINT32"),
    (DType::U64, "UINT64"),
    (DType::I8, "INT8"),
    (DType::I16, "INT16"),
    (DType::I32, "INT32"),
    (DType::I64, "INT64"),
    (DType::F16, "FP16"),
    (DType::BF16, "BF16"),
    (DType::F32, "FP32"),
    (DType::F64, "FP64"),
    (DType::Bytes, "BYTES"),
];

pub(crate) fn type_name(dtype: DType) -> &'static str {
    TYPES.iter().find(|(own, _)| *own == dtype).map_or("", |(_, name)| name)
}

fn dtype(name: &str) -> anyhow::Result<DType> {
    let found = TYPES.iter().find(|(_, own)| *own == name).map(|&(dtype, _)| dtype);
    found.with_context(|| format!("there is no data type {:?}", clip(name)))
}

/// A peer's text, short enough to repeat in an error.
pub(crate) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(200)]
}

/// The protocol cannot say that a rank is open, so it shows as one open axis.
pub(crate) fn to_metadata(port: &Port) -> messages::TensorMetadata {
    let spec = port.ty().spec();
    let extent = |dim: &Dim| if let Dim::Fixed(extent) = dim { *extent as i64 } else { -1 };
    messages::TensorMetadata {
        name: port.name().into(),
        datatype: spec.and_then(Spec::dtype).map_or("", type_name).into(),
        shape: spec.and_then(Spec::dims).map_or(vec![-1], |dims| dims.iter().map(extent).collect()),
    }
}

pub(crate) fn from_metadata(tensor: &messages::TensorMetadata) -> anyhow::Result<Spec> {
    let spec =
        if tensor.datatype.is_empty() { Spec::any() } else { Spec::of(dtype(&tensor.datatype)?) };
    let dims =
        tensor.shape.iter().map(|&extent| usize::try_from(extent).map_or(Dim::Free, Dim::Fixed));
    // Some servers give no shape at all.
    Ok(if matches!(tensor.shape[..], [] | [-1]) { spec } else { spec.shape(dims) })
}

/// A tensor's type and shape, as a peer claims them.
pub(crate) struct Form {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) len: usize,
}

/// How much memory the tensors of one message may still take. Typed and JSON elements can be many times
/// larger in memory than on the wire.
pub(crate) struct Allowance {
    limit: usize,
    left: usize,
}

#[derive(Debug)]
pub(crate) struct TooLarge {
    shape: Vec<usize>,
    limit: usize,
}

impl std::fmt::Display for TooLarge {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "with shape {:?} the tensors are larger than max ({} bytes)",
            self.shape, self.limit
        )
    }
}

impl Allowance {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, left: limit }
    }

    pub(crate) fn admit(&mut self, datatype: &str, shape: &[i64]) -> anyhow::Result<Form> {
        ensure!(shape.len() <= HIGHEST_RANK, "it has over {HIGHEST_RANK} axes");
        let extents =
            shape.iter().map(|&extent| usize::try_from(extent).ok()).collect::<Option<Vec<_>>>();
        let (dtype, shape) =
            (dtype(datatype)?, extents.with_context(|| format!("shape {shape:?} is negative"))?);
        // Beside a zero the other extents take no room, but a kernel may still loop over them.
        let bytes = shape.iter().fold(with_element!(dtype, T => size_of::<T>()), |all, &it| {
            all.saturating_mul(it.max(1))
        });
        let Self { limit, left } = *self;
        ensure!(bytes <= left, TooLarge { shape, limit });
        self.left -= bytes;
        Ok(Form { dtype, len: shape.iter().product(), shape })
    }
}

impl Form {
    pub(crate) fn check_len(&self, given: usize) -> anyhow::Result<()> {
        let Self { shape, len, .. } = self;
        ensure!(given <= *len, "shape {shape:?} needs {len} elements, and it has more");
        ensure!(given == *len, "shape {shape:?} needs {len} elements, and it has {given}");
        Ok(())
    }
}

/// Does `work` on `bytes` of data, off the Tokio worker if that could take over a millisecond or so.
pub(crate) async fn sized<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes <= 128 << 10 {
        return work();
    }
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is stopping, and drops this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
