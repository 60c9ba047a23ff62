//! The messages of Triton's extensions and of gRPC's health service, by their field numbers. Fields that fanin neither
//! reads nor writes are left out. Those that REST has too are written there as JSON.

use prost::Message;

use super::messages::{InferResponse, Parameters};

#[derive(Message)]
pub(crate) struct ConfigResponse {
    #[prost(message, optional, tag = "1")]
    pub(crate) config: Option<ModelConfig>,
}

#[derive(Message)]
#[cfg_attr(feature = "server", derive(serde::Serialize))]
pub(crate) struct ModelConfig {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(string, tag = "2")]
    pub(crate) platform: String,
    /// Zero says that `dims` has every axis.
    #[prost(int32, tag = "4")]
    pub(crate) max_batch_size: i32,
    #[prost(message, repeated, tag = "5")]
    pub(crate) input: Vec<InputConfig>,
    #[prost(message, repeated, tag = "6")]
    pub(crate) output: Vec<OutputConfig>,
    #[prost(message, optional, tag = "11")]
    pub(crate) dynamic_batching: Option<DynamicBatching>,
    #[prost(message, optional, tag = "19")]
    pub(crate) model_transaction_policy: Option<TransactionPolicy>,
}

#[derive(Message)]
#[cfg_attr(feature = "server", derive(serde::Serialize))]
pub(crate) struct InputConfig {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(int32, tag = "2")]
    #[cfg_attr(feature = "server", serde(serialize_with = "data_type_name"))]
    pub(crate) data_type: i32,
    #[prost(int64, repeated, tag = "4")]
    pub(crate) dims: Vec<i64>,
    #[prost(bool, tag = "8")]
    pub(crate) optional: bool,
}

#[derive(Message)]
#[cfg_attr(feature = "server", derive(serde::Serialize))]
pub(crate) struct OutputConfig {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(int32, tag = "2")]
    #[cfg_attr(feature = "server", serde(serialize_with = "data_type_name"))]
    pub(crate) data_type: i32,
    #[prost(int64, repeated, tag = "3")]
    pub(crate) dims: Vec<i64>,
}

/// In the order of their numbers in a configuration.
const DATA_TYPES: [&str; 15] = [
    "INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "STRING", "BF16",
];

/// The number of the type that metadata calls `name`.
pub(crate) fn data_type(name: &str) -> i32 {
    let name = if name == "BYTES" { "STRING" } else { name };
    DATA_TYPES.iter().position(|own| *own == name).unwrap_or(0) as i32
}

#[cfg(feature = "server")]
fn data_type_name<S: serde::Serializer>(number: &i32, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&format_args!("TYPE_{}", DATA_TYPES[*number as usize]))
}

#[derive(Message)]
#[cfg_attr(feature = "server", derive(serde::Serialize))]
pub(crate) struct DynamicBatching {
    #[prost(uint64, tag = "4")]
    pub(crate) priority_levels: u64,
    #[prost(uint64, tag = "5")]
    pub(crate) default_priority_level: u64,
}

#[derive(Message)]
#[cfg_attr(feature = "server", derive(serde::Serialize))]
pub(crate) struct TransactionPolicy {
    /// Whether a request on a stream may get several responses.
    #[prost(bool, tag = "1")]
    pub(crate) decoupled: bool,
}

#[derive(Message)]
#[cfg_attr(feature = "server", derive(serde::Serialize))]
pub(crate) struct Statistics {
    #[prost(message, repeated, tag = "1")]
    pub(crate) model_stats: Vec<ModelStatistics>,
}

#[derive(Message)]
#[cfg_attr(feature = "server", derive(serde::Serialize))]
pub(crate) struct ModelStatistics {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(string, tag = "2")]
    pub(crate) version: String,
    #[prost(uint64, tag = "4")]
    pub(crate) inference_count: u64,
    #[prost(uint64, tag = "5")]
    pub(crate) execution_count: u64,
    #[prost(message, required, tag = "6")]
    pub(crate) inference_stats: InferStatistics,
}

#[derive(Message)]
#[cfg_attr(feature = "server", derive(serde::Serialize))]
pub(crate) struct InferStatistics {
    #[prost(message, required, tag = "1")]
    pub(crate) success: Total,
    #[prost(message, required, tag = "2")]
    pub(crate) fail: Total,
    #[prost(message, required, tag = "3")]
    pub(crate) queue: Total,
    #[prost(message, required, tag = "4")]
    pub(crate) compute_input: Total,
    #[prost(message, required, tag = "5")]
    pub(crate) compute_infer: Total,
    #[prost(message, required, tag = "6")]
    pub(crate) compute_output: Total,
    #[prost(message, required, tag = "7")]
    pub(crate) cache_hit: Total,
    #[prost(message, required, tag = "8")]
    pub(crate) cache_miss: Total,
}

#[derive(Message)]
#[cfg_attr(feature = "server", derive(serde::Serialize))]
pub(crate) struct Total {
    #[prost(uint64, tag = "1")]
    pub(crate) count: u64,
    #[prost(uint64, tag = "2")]
    pub(crate) ns: u64,
}

#[derive(Message)]
#[cfg_attr(feature = "server", derive(serde::Deserialize))]
pub(crate) struct IndexRequest {
    /// Whether to list only the models that are ready.
    #[prost(bool, tag = "2")]
    #[cfg_attr(feature = "server", serde(default))]
    pub(crate) ready: bool,
}

#[derive(Message)]
pub(crate) struct Index {
    #[prost(message, repeated, tag = "1")]
    pub(crate) models: Vec<IndexEntry>,
}

#[derive(Message)]
#[cfg_attr(feature = "server", derive(serde::Serialize))]
pub(crate) struct IndexEntry {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(string, tag = "2")]
    pub(crate) version: String,
    #[prost(string, tag = "3")]
    pub(crate) state: String,
    #[prost(string, tag = "4")]
    pub(crate) reason: String,
}

/// Asks to load a model, or to unload it.
#[derive(Message)]
pub(crate) struct ControlRequest {
    #[prost(string, tag = "2")]
    pub(crate) model_name: String,
    #[prost(btree_map = "string, message", tag = "3")]
    pub(crate) parameters: Parameters,
}

#[derive(Message)]
pub(crate) struct StreamResponse {
    /// Empty unless the request has failed.
    #[prost(string, tag = "1")]
    pub(crate) error_message: String,
    #[prost(message, required, tag = "2")]
    pub(crate) infer_response: InferResponse,
}

#[derive(Message)]
pub(crate) struct HealthResponse {
    #[prost(int32, tag = "1")]
    pub(crate) status: i32,
}
