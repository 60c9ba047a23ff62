//! Tensors as nested JSON arrays.

use fanin::{DType, Element, Graph, Number, Outputs, Tensor, with_element};
use serde::ser::{Error, Serialize, Serializer};

/// A run's outputs by name. One that was skipped is null.
pub struct Named<'a> {
    pub graph: &'a Graph,
    pub outputs: &'a Outputs,
}

impl Serialize for Named<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let nested = |name: &str| {
            let tensor = self.outputs.tensor(name).ok()?;
            Some(Nested { tensor, shape: tensor.shape(), first: 0 })
        };
        serializer.collect_map(self.graph.output_names().map(|name| (name, nested(name))))
    }
}

struct Nested<'a> {
    tensor: &'a Tensor,
    shape: &'a [usize],
    first: usize,
}

impl Serialize for Nested<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let &Self { tensor, shape, first } = self;
        if let Some((&rows, shape)) = shape.split_first() {
            let width: usize = shape.iter().product();
            return serializer.collect_seq((0..rows).map(|row| Self {
                tensor,
                shape,
                first: first + row * width,
            }));
        }
        if let Ok(strings) = tensor.as_slice::<Vec<u8>>() {
            return match str::from_utf8(&strings[first]) {
                Ok(text) => serializer.serialize_str(text),
                Err(_) => serializer.collect_map([("bytes", &strings[first])]),
            };
        }
        let number = with_element!(tensor.dtype(), T => tensor.as_slice::<T>().map_err(Error::custom)?[first].to_number());
        match (number, tensor.dtype()) {
            (Some(Number::Whole(bit)), DType::Bool) => serializer.serialize_bool(bit == 1),
            (Some(Number::Whole(whole)), _) => serializer.serialize_i128(whole),
            (Some(Number::Float(f64::INFINITY)), _) => serializer.serialize_str("Infinity"),
            (Some(Number::Float(f64::NEG_INFINITY)), _) => serializer.serialize_str("-Infinity"),
            (Some(Number::Float(float)), _) if float.is_nan() => serializer.serialize_str("NaN"),
            (Some(Number::Float(float)), DType::F64) => serializer.serialize_f64(float),
            (Some(Number::Float(float)), _) => serializer.serialize_f32(float as f32),
            (_, dtype) => Err(Error::custom(format_args!("JSON cannot hold {dtype}"))),
        }
    }
}
