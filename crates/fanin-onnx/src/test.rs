//! Builds small ONNX models, so that tests need no downloads.

use fanin::{DType, Dim, Spec};
use prost::Message;

use crate::proto;

/// A model under construction. Operators take their default attributes.
///
/// ```
/// # use fanin::Spec;
/// let bytes = fanin_onnx::test::ModelBuilder::new()
///     .input("x", Spec::f32().dim("n"))
///     .operator("Relu", ["x"], "y")
///     .output("y", Spec::f32().dim("n"))
///     .to_bytes();
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ModelBuilder(proto::Graph);

impl ModelBuilder {
    /// An empty model.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares an input.
    pub fn input(mut self, name: &str, spec: Spec) -> Self {
        self.0.inputs.push(value_info(name, &spec));
        self
    }

    /// Declares an output.
    pub fn output(mut self, name: &str, spec: Spec) -> Self {
        self.0.outputs.push(value_info(name, &spec));
        self
    }

    /// Adds a constant.
    pub fn weight<const N: usize>(mut self, name: &str, shape: [i64; N], values: &[f32]) -> Self {
        self.0.weights.push(proto::Weight {
            name: name.to_owned(),
            dims: shape.into(),
            element_type: element_type(Some(DType::F32)),
            raw_data: values.iter().flat_map(|value| value.to_le_bytes()).collect(),
            ..Default::default()
        });
        self
    }

    /// Adds a vector of `len` floats that are at the start of the file `location`.
    pub fn external_weight(mut self, name: &str, len: i64, location: &str) -> Self {
        let entries = [("location", location), ("offset", "0"), ("length", &(len * 4).to_string())];
        self.0.weights.push(proto::Weight {
            name: name.to_owned(),
            dims: vec![len],
            element_type: element_type(Some(DType::F32)),
            external_data: entries
                .map(|(key, value)| proto::Entry { key: key.into(), value: value.into() })
                .into(),
            data_location: 1,
            ..Default::default()
        });
        self
    }

    /// Adds an operator with one output.
    pub fn operator<const N: usize>(
        mut self,
        op_type: &str,
        inputs: [&str; N],
        output: &str,
    ) -> Self {
        self.0.operators.push(proto::Operator {
            op_type: op_type.to_owned(),
            inputs: inputs.map(str::to_owned).into(),
            outputs: vec![output.to_owned()],
            attributes: Vec::new(),
        });
        self
    }

    /// The contents of the model's file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let opsets = vec![proto::Opset { domain: String::new(), version: 17 }];
        proto::Model { ir_version: 8, graph: Some(self.0.clone()), opsets }.encode_to_vec()
    }
}

fn value_info(name: &str, spec: &Spec) -> proto::ValueInfo {
    let dimension = |dim: &Dim| match dim {
        Dim::Fixed(extent) => proto::Dimension { extent: Some(*extent as i64), name: None },
        Dim::Named(name) => proto::Dimension { extent: None, name: Some(name.to_string()) },
        _ => proto::Dimension::default(),
    };
    let shape = spec.dims().map(|dims| proto::Shape { dims: dims.iter().map(dimension).collect() });
    let tensor = proto::TensorType { element_type: element_type(spec.dtype()), shape };
    proto::ValueInfo { name: name.to_owned(), ty: Some(proto::Type { tensor: Some(tensor) }) }
}

/// Zero, which is "undefined", for a spec without a type.
fn element_type(dtype: Option<DType>) -> i32 {
    proto::ELEMENT_TYPES
        .iter()
        .find(|(_, known)| Some(*known) == dtype)
        .map_or(0, |(number, _)| *number)
}
