//! The element type and shape of each value, as far as they follow from the model.
//!
//! Element types and ranks are certain or unknown. An extent is certain or a guess, which serves only
//! to estimate costs. Declared shapes of intermediates are not believed, as exports get them wrong.

use std::collections::HashMap;

use fanin::{DType, Dim, Spec};

use super::{elements, shapes};
use crate::proto::{Graph, Model, Operator, TensorType, Weight, element};

/// The guess for a free axis other than the first, which is usually the batch.
const LENGTH: i64 = 128;
/// Longer tensors are data, not shapes.
const LONGEST_TRACKED: usize = 64;

/// An extent, or an element of a tensor that may become a shape.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Number {
    pub(crate) value: i64,
    pub(crate) is_certain: bool,
}

impl Number {
    pub(super) fn certain(value: i64) -> Self {
        Self { value, is_certain: true }
    }

    pub(super) fn guess(value: i64) -> Self {
        Self { value, is_certain: false }
    }

    pub(crate) fn known(self) -> Option<i64> {
        self.is_certain.then_some(self.value)
    }

    pub(super) fn with(self, other: Self, combine: impl Fn(i64, i64) -> Option<i64>) -> Self {
        let is_certain = self.is_certain && other.is_certain;
        combine(self.value, other.value).map_or(Self::guess(1), |value| Self { value, is_certain })
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Fact {
    /// `None` if it is unknown, or the value is not a tensor.
    pub(crate) element: Option<i32>,
    pub(crate) shape: Option<Vec<Number>>,
    /// The elements of a short tensor of integers.
    pub(crate) numbers: Option<Vec<Number>>,
    /// About how many elements it has.
    pub(crate) len: f64,
    /// Whether it follows from weights alone.
    pub(crate) is_constant: bool,
}

impl Fact {
    fn new(element: Option<i32>, shape: Option<Vec<Number>>) -> Self {
        let shape = shape.filter(|shape| shape.len() <= LONGEST_TRACKED);
        let len = shape.iter().flatten().map(|extent| extent.value.max(0) as f64).product::<f64>();
        Self {
            element: element.filter(|&own| own != 0),
            shape,
            len: len.min(1e18),
            ..Self::default()
        }
    }

    fn of_weight(weight: &Weight) -> Self {
        let shape = weight.dims.iter().copied().map(Number::certain).collect();
        let mut fact = Self::new(Some(weight.element_type), Some(shape));
        fact.is_constant = true;
        if fact.len <= LONGEST_TRACKED as f64 {
            let ints = weight.int64s().filter(|ints| ints.len() == fact.len as usize);
            fact.numbers = ints.map(|ints| ints.into_iter().map(Number::certain).collect());
        }
        fact
    }

    fn of_input(tensor: &TensorType, batch: i64) -> Self {
        let extent = |(axis, dim): (usize, &crate::proto::Dimension)| match dim.extent {
            Some(extent @ 0..) => Number::certain(extent),
            _ => Number::guess(if axis == 0 { batch } else { LENGTH }),
        };
        let shape =
            tensor.shape.as_ref().map(|shape| shape.dims.iter().enumerate().map(extent).collect());
        Self::new(Some(tensor.element_type), shape)
    }

    fn of_constant(operator: &Operator) -> Option<Self> {
        let attribute = operator.attributes.first()?;
        let vector = |len: usize| Some(vec![Number::certain(len as i64)]);
        let ints =
            |dims: &[i64], values: &[i64]| Self::of_weight(&Weight::of_ints("", dims, values));
        let fact = match attribute.name.as_str() {
            "value" => Self::of_weight(attribute.tensor.as_ref()?),
            "value_int" => ints(&[], &[attribute.int.unwrap_or(0)]),
            "value_ints" => ints(&[attribute.ints.len() as i64], &attribute.ints),
            "value_float" => Self::new(Some(element::F32), Some(Vec::new())),
            "value_floats" => Self::new(Some(element::F32), vector(attribute.floats.len())),
            "value_string" | "value_strings" => Self::new(Some(element::STRING), None),
            _ => return None,
        };
        Some(Self { is_constant: true, ..fact })
    }
}

/// The facts of one graph, inside those of the graphs around it.
#[derive(Default)]
pub(crate) struct Facts<'a> {
    outer: Option<&'a Facts<'a>>,
    own: HashMap<String, Fact>,
    declared: HashMap<String, i32>,
    unknown: Fact,
    pub(crate) opset: i64,
}

impl<'a> Facts<'a> {
    /// For a model whose operators are in order.
    pub(crate) fn of(model: &Model) -> Self {
        let mut facts = Self::before(model);
        model.main().operators.iter().for_each(|operator| facts.learn(operator));
        facts
    }

    /// What is known before the first operator.
    pub(crate) fn before(model: &Model) -> Self {
        Self::for_batch(model, 1)
    }

    /// As [`Facts::before`], with this guess for the inputs' free first axes.
    pub(crate) fn for_batch(model: &Model, batch: i64) -> Self {
        Self { opset: model.opset(), ..Self::default() }.entering(model.main(), batch)
    }

    /// What is known before the first operator of a subgraph.
    pub(crate) fn inside(&'a self, graph: &Graph) -> Self {
        Self { outer: Some(self), opset: self.opset, ..Self::default() }.entering(graph, 1)
    }

    /// What is known after the last operator of a subgraph.
    pub(crate) fn through(&'a self, graph: &Graph) -> Self {
        let mut facts = self.inside(graph);
        graph.operators.iter().for_each(|operator| facts.learn(operator));
        facts
    }

    fn entering(mut self, graph: &Graph, batch: i64) -> Self {
        for input in &graph.inputs {
            let mut fact = input.tensor().map(|it| Fact::of_input(it, batch)).unwrap_or_default();
            // Only the main graph's inputs are checked against what they declare.
            fact.shape.take_if(|_| self.outer.is_some());
            self.own.insert(input.name.clone(), fact);
        }
        self.own.extend(graph.weights.iter().map(|own| (own.name.clone(), Fact::of_weight(own))));
        for values in graph.sparse_weights.iter().filter_map(|own| own.values.as_ref()) {
            self.own.insert(values.name.clone(), Fact::new(Some(values.element_type), None));
        }
        let declared = graph.intermediates.iter().chain(&graph.outputs);
        self.declared = declared
            .filter_map(|own| Some((own.name.clone(), own.tensor()?.element_type)))
            .collect();
        self
    }

    pub(crate) fn get(&self, name: &str) -> &Fact {
        match (self.own.get(name), self.outer) {
            (Some(fact), _) => fact,
            (None, Some(outer)) => outer.get(name),
            (None, None) => &self.unknown,
        }
    }

    pub(crate) fn input(&self, operator: &Operator, index: usize) -> &Fact {
        self.get(operator.input(index))
    }

    /// Its type, if a fanin tensor can have it.
    pub(crate) fn dtype(&self, name: &str) -> Option<DType> {
        element::dtype(self.get(name).element?)
    }

    /// All that is certain about a value, if it can be a fanin tensor.
    pub(crate) fn spec(&self, name: &str) -> Option<Spec> {
        let dim = |extent: &Number| {
            extent.known().and_then(|own| own.try_into().ok()).map_or(Dim::Free, Dim::Fixed)
        };
        let spec = Spec::of(self.dtype(name)?);
        Some(
            self.get(name).shape.iter().fold(spec, |spec, shape| spec.shape(shape.iter().map(dim))),
        )
    }

    /// About how many bytes a value has.
    pub(crate) fn bytes(&self, name: &str) -> f64 {
        let fact = self.get(name);
        fact.len * fact.element.and_then(element::size).unwrap_or(4) as f64
    }

    /// Works out the outputs of `operator`.
    pub(crate) fn learn(&mut self, operator: &Operator) {
        let constant =
            (operator.standard() == "Constant").then(|| Fact::of_constant(operator)).flatten();
        let elements = elements::of_outputs(operator, self);
        for (index, name) in
            operator.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty())
        {
            let fact = constant.clone().unwrap_or_else(|| {
                let element = elements[index].or(self.declared.get(name).copied());
                let mut fact = Fact::new(element, shapes::of_output(operator, index, self));
                if fact.shape.is_none() {
                    fact.len = self.input(operator, 0).len.max(1.0);
                }
                let is_whole = |numbers: &Vec<_>| numbers.len() <= LONGEST_TRACKED;
                fact.numbers = shapes::numbers(operator, self).filter(is_whole);
                fact.is_constant = operator.reads().iter().all(|name| self.get(name).is_constant);
                fact
            });
            self.own.insert(name.clone(), fact);
        }
    }
}
