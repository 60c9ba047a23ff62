use crate::analysis::FreshNames;
use crate::proto::{Attribute, Operator, Weight};

/// Collects operators, and gives each one's output a new name, which it returns.
pub(super) struct Emitter<'a> {
    pub(super) names: &'a mut FreshNames,
    pub(super) operators: Vec<Operator>,
}

impl<'a> Emitter<'a> {
    pub(super) fn new(names: &'a mut FreshNames) -> Self {
        Self { names, operators: Vec::new() }
    }

    /// The operators, of which the last now computes `output`.
    pub(super) fn finish_as(mut self, output: &str) -> Vec<Operator> {
        self.operators.last_mut().into_iter().for_each(|last| last.outputs = vec![output.into()]);
        self.operators
    }

    pub(super) fn add(&mut self, operator: Operator) -> String {
        let output = self.names.like("repaired");
        self.operators.push(Operator { outputs: vec![output.clone()], ..operator });
        output
    }

    pub(super) fn op(&mut self, op_type: &str, inputs: &[&str]) -> String {
        self.add(Operator::new(op_type, inputs, ""))
    }

    pub(super) fn op_with(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        name: &str,
        value: i64,
    ) -> String {
        self.add(Operator::new(op_type, inputs, "").with(Attribute::int(name, value)))
    }

    pub(super) fn cast(&mut self, x: &str, element: i32) -> String {
        self.op_with("Cast", &[x], "to", element.into())
    }

    pub(super) fn concat(&mut self, inputs: &[&str], axis: i64) -> String {
        self.op_with("Concat", inputs, "axis", axis)
    }

    pub(super) fn reshape(&mut self, x: &str, shape: &str) -> String {
        self.op_with("Reshape", &[x, shape], "allowzero", 1)
    }

    pub(super) fn reverse(&mut self, x: &str, axes: &[i64]) -> String {
        let [back, end] = [-1, i64::MIN].map(|bound| self.ints(&vec![bound; axes.len()]));
        let axes = self.ints(axes);
        self.op("Slice", &[x, &back, &end, &axes, &back])
    }

    pub(super) fn float(&mut self, value: f32) -> String {
        self.constant(Weight::of_floats("", &[], &[value]))
    }

    pub(super) fn int(&mut self, value: i64) -> String {
        self.constant(Weight::of_ints("", &[], &[value]))
    }

    pub(super) fn ints(&mut self, values: &[i64]) -> String {
        self.constant(Weight::of_ints("", &[values.len() as i64], values))
    }

    fn constant(&mut self, value: Weight) -> String {
        self.add(Operator::new("Constant", &[], "").with(Attribute::tensor("value", value)))
    }
}
