//! Reading and making the messages.

use std::collections::HashSet;
use std::fmt;

use bytemuck::cast_slice;
use fanin::{DType, Dim, Spec, Tensor, bf16, f16};
use half::slice::HalfFloatSliceExt;
use prost::Message;

use super::{
    Attribute, Dimension, Graph, Model, Operator, Opset, Shape, SparseWeight, TensorType, Type,
    ValueInfo, Weight, element,
};

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

impl Model {
    /// The version of the standard operators.
    pub(crate) fn opset(&self) -> i64 {
        self.opsets
            .iter()
            .find(|opset| opset.domain().is_empty())
            .map_or(i64::MAX, |own| own.version)
    }

    pub(crate) fn main(&self) -> &Graph {
        self.graph.as_ref().expect("a model without a graph is refused when it is read")
    }

    pub(crate) fn main_mut(&mut self) -> &mut Graph {
        self.graph.get_or_insert_default()
    }

    /// Every tensor in the model, however deep.
    pub(crate) fn weights_mut(&mut self) -> Vec<&mut Weight> {
        let mut found = Vec::new();
        self.graph.iter_mut().for_each(|graph| graph.collect_weights(&mut found));
        for function in &mut self.functions {
            let attributes = function.operators.iter_mut().flat_map(|own| &mut own.attributes);
            attributes
                .chain(&mut function.defaults)
                .for_each(|own| own.collect_weights(&mut found));
        }
        found
    }
}

impl Opset {
    /// Empty for the standard operators, under either of their names.
    pub(crate) fn domain(&self) -> &str {
        self.domain.as_deref().filter(|domain| !is_standard(domain)).unwrap_or_default()
    }
}

impl Graph {
    /// Dense and sparse weights. A sparse one is its values.
    pub(crate) fn all_weights(&self) -> impl Iterator<Item = &Weight> {
        self.weights.iter().chain(self.sparse_weights.iter().filter_map(|own| own.values.as_ref()))
    }

    /// The names that it gives to values, not counting its subgraphs'.
    pub(crate) fn definitions(&self) -> impl Iterator<Item = &str> {
        let given = self.inputs.iter().map(|input| &input.name);
        let stored = self.all_weights().map(|weight| &weight.name);
        let computed = self.operators.iter().flat_map(Operator::results);
        given.chain(stored).map(String::as_str).chain(computed)
    }

    /// The bytes of its weights and of those in its operators.
    pub(crate) fn weight_bytes(&self) -> u64 {
        let own = self.all_weights().map(Weight::bytes);
        own.chain(self.operators.iter().map(Operator::weight_bytes)).fold(0, u64::saturating_add)
    }

    pub(crate) fn drop_unread_weights(&mut self) {
        let read: HashSet<_> = self.operators.iter().flat_map(Operator::reads).collect();
        self.weights.retain(|weight| read.contains(&*weight.name));
    }

    fn collect_weights<'a>(&'a mut self, found: &mut Vec<&'a mut Weight>) {
        found.extend(&mut self.weights);
        found.extend(self.sparse_weights.iter_mut().flat_map(SparseWeight::parts_mut));
        let attributes = self.operators.iter_mut().flat_map(|operator| &mut operator.attributes);
        attributes.for_each(|attribute| attribute.collect_weights(found));
    }
}

impl SparseWeight {
    fn parts_mut(&mut self) -> impl Iterator<Item = &mut Weight> {
        self.values.iter_mut().chain(&mut self.indices)
    }
}

impl Operator {
    pub(crate) fn new(op_type: &str, inputs: &[&str], output: &str) -> Self {
        let inputs = inputs.iter().map(|&input| input.into()).collect();
        Self { op_type: op_type.into(), inputs, outputs: vec![output.into()], ..Self::default() }
    }

    /// Sets an attribute, in place of any of the same name.
    pub(crate) fn with(mut self, attribute: Attribute) -> Self {
        self.attributes.retain(|own| own.name != attribute.name);
        self.attributes.push(attribute);
        self
    }

    /// Its type if it is a standard operator, and otherwise empty.
    pub(crate) fn standard(&self) -> &str {
        if is_standard(&self.domain) { &self.op_type } else { "" }
    }

    /// Empty if it is left out.
    pub(crate) fn input(&self, index: usize) -> &str {
        self.inputs.get(index).map_or("", String::as_str)
    }

    /// The outputs that are not left out.
    pub(crate) fn results(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().map(String::as_str).filter(|name| !name.is_empty())
    }

    /// Its inputs, and the values that its subgraphs capture.
    pub(crate) fn reads(&self) -> Vec<&str> {
        let given = self.inputs.iter().map(String::as_str).filter(|name| !name.is_empty());
        given.chain(self.captures()).collect()
    }

    /// The values that its subgraphs read from outside.
    pub(crate) fn captures(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for graph in self.subgraphs() {
            let own: HashSet<_> = graph.definitions().collect();
            let returned = graph.outputs.iter().map(|output| output.name.as_str());
            let read = graph.operators.iter().flat_map(Self::reads).chain(returned);
            names.extend(read.filter(|name| !own.contains(name)));
        }
        names.retain(|name| !name.is_empty());
        names
    }

    pub(crate) fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }

    pub(crate) fn int(&self, name: &str) -> Option<i64> {
        Some(self.attribute(name)?.int.unwrap_or(0))
    }

    pub(crate) fn ints(&self, name: &str) -> Option<&[i64]> {
        Some(&self.attribute(name)?.ints)
    }

    pub(crate) fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().flat_map(|own| own.graph.iter().chain(&own.graphs))
    }

    pub(crate) fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        self.attributes.iter_mut().flat_map(|own| own.graph.iter_mut().chain(&mut own.graphs))
    }

    pub(crate) fn weight_bytes(&self) -> u64 {
        let tensors = self.attributes.iter().flat_map(|own| own.tensor.iter().chain(&own.tensors));
        let nested = self.subgraphs().map(Graph::weight_bytes);
        tensors.map(Weight::bytes).chain(nested).fold(0, u64::saturating_add)
    }
}

/// For messages: its type, and its name or else its first output's.
impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = Some(&*self.name).filter(|name| !name.is_empty()).or(self.results().next());
        write!(f, "{} {:?}", self.op_type.escape_debug(), name.unwrap_or_default())
    }
}

impl Attribute {
    pub(crate) fn int(name: &str, value: i64) -> Self {
        Self { name: name.into(), kind: 2, int: Some(value), ..Self::default() }
    }

    pub(crate) fn float(name: &str, value: f32) -> Self {
        Self { name: name.into(), kind: 1, float: Some(value), ..Self::default() }
    }

    pub(crate) fn ints(name: &str, values: &[i64]) -> Self {
        Self { name: name.into(), kind: 7, ints: values.into(), ..Self::default() }
    }

    pub(crate) fn text(name: &str, value: &str) -> Self {
        Self {
            name: name.into(),
            kind: 3,
            string: Some(value.to_owned().into()),
            ..Self::default()
        }
    }

    #[cfg(feature = "test-util")]
    pub(crate) fn graph(name: &str, graph: Graph) -> Self {
        Self { name: name.into(), kind: 5, graph: Some(graph), ..Self::default() }
    }

    fn collect_weights<'a>(&'a mut self, found: &mut Vec<&'a mut Weight>) {
        found.extend(self.tensor.iter_mut().chain(&mut self.tensors));
        found.extend(self.sparse_tensor.iter_mut().flat_map(SparseWeight::parts_mut));
        self.graph.iter_mut().chain(&mut self.graphs).for_each(|own| own.collect_weights(found));
    }
}

impl Weight {
    fn raw(name: &str, element_type: i32, dims: &[i64], bytes: Vec<u8>) -> Self {
        let raw_data = Some(bytes.into());
        Self { name: name.into(), element_type, dims: dims.into(), raw_data, ..Self::default() }
    }

    #[cfg(feature = "test-util")]
    pub(crate) fn of_floats(name: &str, dims: &[i64], values: &[f32]) -> Self {
        Self::raw(
            name,
            element::F32,
            dims,
            values.iter().flat_map(|own| own.to_le_bytes()).collect(),
        )
    }

    pub(crate) fn of_ints(name: &str, dims: &[i64], values: &[i64]) -> Self {
        Self::raw(
            name,
            element::I64,
            dims,
            values.iter().flat_map(|own| own.to_le_bytes()).collect(),
        )
    }

    /// Without a name.
    pub(crate) fn of_tensor(tensor: &Tensor) -> Self {
        macro_rules! bytes {
        ($($dtype:ident: $ty:ty),*) => {
            match tensor.dtype() {
                $(DType::$dtype => tensor.as_slice::<$ty>().map(|own| cast_slice(own).to_vec()).ok(),)*
                DType::F16 => tensor.as_slice::<f16>().map(|own| cast_slice(own.reinterpret_cast()).to_vec()).ok(),
                DType::BF16 => tensor.as_slice::<bf16>().map(|own| cast_slice(own.reinterpret_cast()).to_vec()).ok(),
                _ => None,
            }
        };
    }
        let bytes: Option<Vec<u8>> = bytes!(F32: f32, F64: f64, I8: i8, I16: i16, I32: i32, I64: i64, U8: u8, U16: u16, U32: u32, U64: u64, Bool: bool);
        Self {
            element_type: element::number(Some(tensor.dtype())),
            dims: tensor.shape().iter().map(|&extent| extent as i64).collect(),
            raw_data: Some(bytes.expect("a constant holds numbers, on the host").into()),
            ..Self::default()
        }
    }

    /// The size that its shape and type call for, if they have one.
    pub(crate) fn declared_bytes(&self) -> Option<u64> {
        let size = element::size(self.element_type)?;
        self.dims.iter().try_fold(size, |bytes, &dim| bytes.checked_mul(dim.try_into().ok()?))
    }

    pub(crate) fn bytes(&self) -> u64 {
        let as_encoded = || self.stored.as_ref().map_or(self.encoded_len() as u64, |own| own.len);
        self.declared_bytes().unwrap_or_else(as_encoded)
    }

    /// Its elements, if they are `i64`s and in memory, as those of a small tensor are.
    pub(crate) fn int64s(&self) -> Option<Vec<i64>> {
        (self.element_type == element::I64 && self.stored.is_none()).then(|| match &self.raw_data {
            Some(raw) => raw.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect(),
            None => self.int64_data.to_vec(),
        })
    }
}

impl ValueInfo {
    pub(crate) fn new(name: &str, spec: &Spec) -> Self {
        let dimension = |dim: &Dim| match dim {
            Dim::Fixed(extent) => {
                Dimension { extent: Some(*extent as i64), ..Dimension::default() }
            }
            Dim::Named(name) => Dimension { name: Some(name.to_string()), ..Dimension::default() },
            _ => Dimension::default(),
        };
        let shape =
            |dims: &[Dim]| Shape { dims: dims.iter().map(dimension).collect(), unknown: vec![] };
        let (element_type, shape) = (element::number(spec.dtype()), spec.dims().map(shape));
        let tensor = Some(TensorType { element_type, shape, unknown: vec![] });
        Self { name: name.into(), ty: Some(Type { tensor, unknown: vec![] }), unknown: vec![] }
    }

    pub(crate) fn tensor(&self) -> Option<&TensorType> {
        self.ty.as_ref()?.tensor.as_ref()
    }

    #[cfg(any(feature = "ort", feature = "tract"))]
    pub(crate) fn shape_mut(&mut self) -> Option<&mut Option<Shape>> {
        Some(&mut self.ty.as_mut()?.tensor.as_mut()?.shape)
    }
}
