//! The body of an inference's answer.

use std::collections::BTreeMap;

use bytes::Bytes;
use fanin::{DType, Element, MemoryReservation, Number, Tensor, with_element};
use http::{HeaderMap, HeaderValue, header};
use serde::ser::Error;
use serde::{Serialize, Serializer};

use super::JSON_LENGTH;
use super::request::Wishes;
use crate::server::inference::Answer;
use crate::server::refusal::Refusal;
use crate::wire::{FAILURES, to_raw, type_name};

#[derive(Serialize)]
struct Body<'a> {
    model_name: &'a str,
    model_version: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    parameters: BTreeMap<&'a str, &'a str>,
    outputs: Vec<Output<'a>>,
}

#[derive(Serialize)]
struct Output<'a> {
    name: &'a str,
    datatype: &'static str,
    shape: &'a [usize],
    #[serde(flatten)]
    contents: Contents<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Contents<'a> {
    Data(#[serde(serialize_with = "flat")] &'a Tensor),
    Parameters { binary_data_size: usize },
}

/// The headers and the body, and the memory that is held for that.
pub(super) fn write(
    model_name: &str,
    answer: &Answer,
    wishes: &Wishes,
) -> Result<(HeaderMap, Bytes, Option<MemoryReservation>), Refusal> {
    let (mut outputs, mut blobs, mut most_bytes) = (Vec::new(), Vec::new(), 0_usize);
    for (name, tensor) in &answer.outputs {
        let contents = if wishes.is_binary(name) {
            let blob = blobs.push_mut(to_raw(tensor).map_err(Refusal::internal)?);
            most_bytes = most_bytes.saturating_add(blob.len());
            Contents::Parameters { binary_data_size: blob.len() }
        } else {
            most_bytes = most_bytes.saturating_add(longest_json(tensor));
            Contents::Data(tensor)
        };
        outputs.push(Output {
            name,
            datatype: type_name(tensor.dtype()),
            shape: tensor.shape(),
            contents,
        });
    }
    let parameters = answer.failures.iter().map(|text| (FAILURES, &**text)).collect();
    let body = Body {
        model_name,
        model_version: &answer.version,
        id: wishes.id.as_deref(),
        parameters,
        outputs,
    };
    let mut memory = answer.hold(most_bytes)?;
    // With room for the names and shapes, so that it does not grow by doubling.
    let mut bytes = Vec::with_capacity(most_bytes + 256 * (1 + body.outputs.len()));
    serde_json::to_writer(&mut bytes, &body).map_err(Refusal::invalid)?;
    let json_length = bytes.len();
    blobs.iter().for_each(|blob| bytes.extend_from_slice(blob));
    if let Some(memory) = &mut memory {
        bytes.shrink_to_fit();
        memory.shrink(most_bytes.saturating_sub(bytes.len()) as u64);
    }
    let mut headers = HeaderMap::new();
    let kind = if blobs.is_empty() { "application/json" } else { "application/octet-stream" };
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    if !blobs.is_empty() {
        headers.insert(JSON_LENGTH, json_length.into());
    }
    Ok((headers, bytes.into(), memory))
}

/// The most bytes that the elements take as JSON.
fn longest_json(tensor: &Tensor) -> usize {
    let each = match tensor.dtype() {
        DType::Bytes => {
            let strings = tensor.as_slice::<Vec<u8>>().into_iter().flatten();
            return strings.map(|string| r"\u0000".len() * string.len() + r#""","#.len()).sum();
        }
        DType::Bool | DType::I8 | DType::U8 => "false,".len(),
        DType::F64 | DType::I64 | DType::U64 => "-2.2250738585072014e-308,".len(),
        _ => "-0.0000117549435,".len(),
    };
    tensor.len().saturating_mul(each)
}

fn flat<S: Serializer>(tensor: &Tensor, to: S) -> Result<S::Ok, S::Error> {
    let dtype = tensor.dtype();
    if dtype == DType::Bytes {
        let as_binary =
            |cause| Error::custom(format_args!("an output's {cause}; ask for it as binary data"));
        return tensor.strings().map_err(as_binary)?.serialize(to);
    }
    with_element!(dtype, T => {
        let numbers = tensor.as_slice::<T>().map_err(Error::custom)?.iter().filter_map(T::to_number);
        to.collect_seq(numbers.map(|number| Typed(dtype, number)))
    })
}

struct Typed(DType, Number);

impl Serialize for Typed {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self(DType::Bool, Number::Whole(bit)) => to.serialize_bool(bit == 1),
            Self(_, Number::Whole(whole)) => to.serialize_i128(whole),
            // JSON has no number for these. NumPy and JavaScript read the words.
            Self(_, Number::Float(f64::INFINITY)) => to.serialize_str("Infinity"),
            Self(_, Number::Float(f64::NEG_INFINITY)) => to.serialize_str("-Infinity"),
            Self(_, Number::Float(float)) if float.is_nan() => to.serialize_str("NaN"),
            Self(DType::F64, Number::Float(float)) => to.serialize_f64(float),
            Self(_, Number::Float(float)) => to.serialize_f32(float as f32),
            Self(dtype, _) => {
                Err(serde::ser::Error::custom(format_args!("JSON cannot hold {dtype}")))
            }
        }
    }
}
