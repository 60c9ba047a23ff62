//! The ONNX file format, by the specification's field numbers. Fields that are not declared here are
//! kept, and written back.

mod access;
pub(crate) mod element;
mod stored;
mod wire;

use prost::DecodeError;
use prost::bytes::{Buf, BufMut, Bytes};
use prost::encoding::{DecodeContext, WireType};
use wire::Packed;

pub(crate) use self::stored::{Stored, WeightFile};

wire::messages! {
    Model {
        1 ir_version: i64,
        7 graph: Option<Graph>,
        8 opsets: Vec<Opset>,
        25 functions: Vec<Function>
    }

    Opset { 1 domain: Option<String>, 2 version: i64 }

    Function {
        1 name: String,
        4 inputs: Vec<String>,
        5 outputs: Vec<String>,
        7 operators: Vec<Operator>,
        9 opsets: Vec<Opset>,
        10 domain: String,
        11 defaults: Vec<Attribute>,
        13 overload: String
    }

    Graph {
        1 operators: Vec<Operator>,
        2 name: String,
        5 weights: Vec<Weight>,
        11 inputs: Vec<ValueInfo>,
        12 outputs: Vec<ValueInfo>,
        13 intermediates: Vec<ValueInfo>,
        15 sparse_weights: Vec<SparseWeight>
    }

    /// The specification's `NodeProto`. An empty input or output is one that is left out.
    Operator {
        1 inputs: Vec<String>,
        2 outputs: Vec<String>,
        3 name: String,
        4 op_type: String,
        5 attributes: Vec<Attribute>,
        7 domain: String,
        8 overload: String
    }

    Attribute {
        1 name: String,
        2 float: Option<f32>,
        3 int: Option<i64>,
        4 string: Option<Bytes>,
        5 tensor: Option<Weight>,
        6 graph: Option<Graph>,
        7 floats: Vec<f32>,
        8 ints: Vec<i64>,
        9 strings: Vec<Bytes>,
        10 tensors: Vec<Weight>,
        11 graphs: Vec<Graph>,
        20 kind: i32,
        /// Inside a function, the attribute of the call that this one stands for.
        21 reference: String,
        22 sparse_tensor: Option<SparseWeight>
    }

    /// The specification's `TensorProto`.
    Weight {
        1 dims: Vec<i64>,
        2 element_type: i32,
        7 int64_data: Packed<i64>,
        8 name: String,
        9 raw_data: Option<Bytes>,
        13 external_data: Vec<Entry>,
        /// 1 if the data is external.
        14 data_location: i32;
        /// Where its bytes are, if they were left on disk.
        stored: Option<Stored>
    }

    SparseWeight { 1 values: Option<Weight>, 2 indices: Option<Weight> }

    Entry { 1 key: String, 2 value: String }

    ValueInfo { 1 name: String, 2 ty: Option<Type> }

    Type {
        /// `None` for a sequence, a map, an optional or a sparse tensor.
        1 tensor: Option<TensorType>
    }

    TensorType {
        1 element_type: i32,
        /// `None` if even the rank is unknown.
        2 shape: Option<Shape>
    }

    Shape { 1 dims: Vec<Dimension> }

    Dimension { 1 extent: Option<i64>, 2 name: Option<String> }
}
