//! Builds small ONNX models, so that tests need no downloads.

use fanin::{Spec, Tensor};
use prost::Message;

use crate::proto::{self, Attribute, Operator, ValueInfo, Weight};

/// A model under construction. It uses opset 17 unless told otherwise.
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
pub struct ModelBuilder {
    graph: proto::Graph,
    functions: Vec<proto::Function>,
    opset: Option<i64>,
}

impl ModelBuilder {
    /// An empty model.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the version of the standard operators.
    pub fn opset(mut self, version: i64) -> Self {
        self.opset = Some(version);
        self
    }

    /// Declares an input.
    pub fn input(mut self, name: &str, spec: Spec) -> Self {
        self.graph.inputs.push(ValueInfo::new(name, &spec));
        self
    }

    /// Declares an output.
    pub fn output(mut self, name: &str, spec: Spec) -> Self {
        self.graph.outputs.push(ValueInfo::new(name, &spec));
        self
    }

    /// Adds a constant of `f32`s.
    pub fn weight<const N: usize>(mut self, name: &str, shape: [i64; N], values: &[f32]) -> Self {
        self.graph.weights.push(Weight::of_floats(name, &shape, values));
        self
    }

    /// Adds a constant of `i64`s.
    pub fn int_weight<const N: usize>(
        mut self,
        name: &str,
        shape: [i64; N],
        values: &[i64],
    ) -> Self {
        self.graph.weights.push(Weight::of_ints(name, &shape, values));
        self
    }

    /// Adds a constant of any type of numbers.
    ///
    /// # Panics
    /// If it is a tensor of strings, or on a device.
    pub fn constant(mut self, name: &str, tensor: impl Into<Tensor>) -> Self {
        self.graph.weights.push(Weight { name: name.into(), ..Weight::of_tensor(&tensor.into()) });
        self
    }

    /// Adds a vector of `len` floats that are at the start of the file `location`.
    pub fn external_weight(mut self, name: &str, len: i64, location: &str) -> Self {
        let mut weight = Weight { raw_data: None, ..Weight::of_floats(name, &[len], &[]) };
        weight.point_to(location, 0, weight.bytes());
        self.graph.weights.push(weight);
        self
    }

    /// Adds an operator with one output. A type such as `local.Twice` is in the domain before the dot.
    pub fn operator<const N: usize>(
        mut self,
        op_type: &str,
        inputs: [&str; N],
        output: &str,
    ) -> Self {
        let (domain, op_type) = op_type.rsplit_once('.').unwrap_or(("", op_type));
        self.graph
            .operators
            .push(Operator { domain: domain.into(), ..Operator::new(op_type, &inputs, output) });
        self
    }

    /// Gives the last operator one more output.
    pub fn and_output(mut self, name: &str) -> Self {
        if let Some(last) = self.graph.operators.last_mut() {
            last.outputs.push(name.into());
        }
        self
    }

    /// Sets a float attribute of the last operator.
    pub fn float(self, name: &str, value: f32) -> Self {
        self.attribute(Attribute::float(name, value))
    }

    /// Sets an integer attribute of the last operator.
    pub fn int(self, name: &str, value: i64) -> Self {
        self.attribute(Attribute::int(name, value))
    }

    /// Sets a list attribute of the last operator.
    pub fn ints(self, name: &str, values: &[i64]) -> Self {
        self.attribute(Attribute::ints(name, values))
    }

    /// Sets a string attribute of the last operator.
    pub fn text(self, name: &str, value: &str) -> Self {
        self.attribute(Attribute::text(name, value))
    }

    /// Sets a graph attribute of the last operator, such as a branch of an `If`.
    pub fn subgraph(self, name: &str, body: Self) -> Self {
        self.attribute(Attribute::graph(name, proto::Graph { name: name.into(), ..body.graph }))
    }

    /// Defines the operator `local.NAME` as the operators of `body`, from its inputs to its outputs.
    pub fn function(mut self, name: &str, body: Self) -> Self {
        let names = |values: &[ValueInfo]| values.iter().map(|value| value.name.clone()).collect();
        self.functions.push(proto::Function {
            name: name.into(),
            domain: "local".into(),
            inputs: names(&body.graph.inputs),
            outputs: names(&body.graph.outputs),
            operators: body.graph.operators,
            opsets: self.opsets(),
            ..Default::default()
        });
        self
    }

    /// The contents of the model's file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let graph = Some(proto::Graph { name: "test".into(), ..self.graph.clone() });
        let (opsets, functions) = (self.opsets(), self.functions.clone());
        proto::Model { ir_version: 8, graph, opsets, functions, unknown: Vec::new() }
            .encode_to_vec()
    }

    fn attribute(mut self, attribute: Attribute) -> Self {
        self.graph
            .operators
            .last_mut()
            .into_iter()
            .for_each(|last| last.attributes.push(attribute.clone()));
        self
    }

    fn opsets(&self) -> Vec<proto::Opset> {
        let opset = |(domain, version): (&str, _)| proto::Opset {
            domain: Some(domain.into()),
            version,
            unknown: Vec::new(),
        };
        [("", self.opset.unwrap_or(17)), ("local", 1), ("com.microsoft", 1)].map(opset).into()
    }
}
