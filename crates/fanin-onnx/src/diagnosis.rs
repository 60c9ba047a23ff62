//! Forms of a model that show where two engines part, and how far apart they may be.

use std::collections::HashSet;

use fanin::{DType, Spec};

use crate::analysis::{Facts, Flow};
use crate::proto::{self, Operator, ValueInfo, element};
use crate::{Model, signature};

/// The coarsest arithmetic in a model, from [`Model::precision`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Precision {
    /// Floats of 32 bits or more.
    Full,
    /// Floats of 16 bits.
    Half,
    /// Integers of a few bits that stand for floats. A value that one engine rounds up and another
    /// down moves by a whole step, so two right answers drift apart.
    Quantized,
}

impl Model {
    /// What [`Model::with_operators_apart`] adds to the name of a tensor, for the input that stands in for it.
    #[doc(hidden)]
    pub const GIVEN: &str = "/fanin:given";

    /// How coarsely it computes.
    #[doc(hidden)]
    pub fn precision(&self) -> Precision {
        let in_functions = self.proto().functions.iter().flat_map(|own| &own.operators);
        in_functions.map(of_operator).fold(of_graph(self.proto().main()), Precision::max)
    }

    /// The same model with every intermediate tensor of known type as an output, in the order in which
    /// they are computed. Use it to find where two engines part; it keeps them from fusing operators.
    ///
    /// # Errors
    /// If its local functions are malformed.
    pub fn with_intermediates(&self) -> anyhow::Result<Self> {
        let mut proto = self.flattened().map_err(|cause| self.error(&cause))?;
        let (graph, facts) = (proto.main(), Facts::of(&proto));
        let flow = Flow::new(graph)?;
        let computed = flow.order.iter().map(|&index| &graph.operators[index]);
        let outputs = computed
            .filter(|operator| operator.standard() != "Constant")
            .flat_map(Operator::results)
            .filter_map(|name| Some(ValueInfo::new(name, &Spec::of(facts.dtype(name)?))))
            .chain(graph.outputs.iter().cloned());
        proto.main_mut().outputs = signature::without_repeats(outputs.collect());
        Self::new(self.label().into(), self.path(), proto)
    }

    /// As [`Model::with_intermediates`], but operators take the floats and 8-bit integers that others
    /// compute from new inputs, named like those tensors with [`Model::GIVEN`] added. Given the same
    /// values there, two engines differ only by what each operator adds, and nothing accumulates.
    ///
    /// # Errors
    /// As that.
    #[doc(hidden)]
    pub fn with_operators_apart(&self) -> anyhow::Result<Self> {
        use DType::{BF16, F16, F32, F64, I8, U8};
        let exposed = self.with_intermediates()?;
        let (graph, facts) = (exposed.proto().main(), Facts::of(exposed.proto()));
        let computed: HashSet<_> = graph.operators.iter().flat_map(Operator::results).collect();

        let mut proto = exposed.proto().clone();
        let proto::Graph { operators, inputs, .. } = proto.main_mut();
        for name in operators.iter_mut().flat_map(|operator| &mut operator.inputs) {
            let is_rounded = matches!(facts.dtype(name), Some(BF16 | F16 | F32 | F64 | I8 | U8));
            let varies = computed.contains(name.as_str()) && !facts.get(name).is_constant;
            if let Some(spec) = facts.spec(name).filter(|_| is_rounded && varies) {
                name.push_str(Self::GIVEN);
                inputs.push(ValueInfo::new(name, &spec));
            }
        }
        *inputs = signature::without_repeats(std::mem::take(inputs));
        Self::new(self.label().into(), self.path(), proto)
    }
}

fn of_graph(graph: &proto::Graph) -> Precision {
    let weights = graph.all_weights().map(|weight| weight.element_type);
    let inputs = graph.inputs.iter().filter_map(|input| Some(input.tensor()?.element_type));
    let values = weights.chain(inputs).map(of_element);
    values.chain(graph.operators.iter().map(of_operator)).max().unwrap_or(Precision::Full)
}

fn of_operator(operator: &Operator) -> Precision {
    const QUANTIZED: [&str; 8] =
        ["Quantize", "Dequantize", "QLinear", "QAttention", "QGemm", "QMoE", "NBits", "Bnb4"];
    let own = match operator.op_type.as_str() {
        kind if QUANTIZED.iter().any(|word| kind.contains(word)) => Precision::Quantized,
        "Cast" => of_element(operator.int("to").unwrap_or(0) as i32),
        _ => Precision::Full,
    };
    operator.subgraphs().map(of_graph).fold(own, Precision::max)
}

fn of_element(element: i32) -> Precision {
    match element::dtype(element) {
        Some(DType::F16 | DType::BF16) => Precision::Half,
        _ => Precision::Full,
    }
}
