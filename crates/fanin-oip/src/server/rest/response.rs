//! The body of an inference's answer.

use axum::response::{IntoResponse, Response};
use fanin::{DType, Element, Number, Tensor, with_element};
use http::header;
use serde::ser::Error;
use serde::{Serialize, Serializer};

use super::JSON_LENGTH;
use super::request::Wishes;
use crate::server::gate::Held;
use crate::server::models::Answer;
use crate::server::refusal::Refusal;
use crate::wire::{to_raw, type_name};

#[derive(Serialize)]
struct Body<'a> {
    model_name: &'a str,
    model_version: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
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

pub(super) fn write(
    model_name: &str,
    answer: &Answer,
    wishes: &Wishes,
    held: &Held,
) -> Result<Response, Refusal> {
    let (mut outputs, mut blobs) = (Vec::new(), Vec::new());
    for (name, tensor) in &answer.outputs {
        let contents = if wishes.is_binary(name) {
            let blob = blobs.push_mut(to_raw(tensor).map_err(Refusal::internal)?);
            Contents::Parameters { binary_data_size: blob.len() }
        } else {
            Contents::Data(tensor)
        };
        outputs.push(Output {
            name,
            datatype: type_name(tensor.dtype()),
            shape: tensor.shape(),
            contents,
        });
    }
    let body =
        Body { model_name, model_version: &answer.version, id: wishes.id.as_deref(), outputs };
    let mut body = serde_json::to_vec(&body).map_err(Refusal::invalid)?;
    if blobs.is_empty() {
        return Ok(([(header::CONTENT_TYPE, "application/json")], held.charge(body.into()))
            .into_response());
    }
    let json_length = body.len().to_string();
    blobs.iter().for_each(|blob| body.extend_from_slice(blob));
    Ok(([(JSON_LENGTH, json_length)], held.charge(body.into())).into_response())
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
