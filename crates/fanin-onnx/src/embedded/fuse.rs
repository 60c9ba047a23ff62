//! Finds the runs of operators that exporters write for one layer, and puts a single operator in their place.
//!
//! A fusion assumes nothing about shapes: the fused operator broadcasts as its parts would. It replaces only
//! the last of them. The others are dropped afterwards, unless something else reads them.

use std::collections::HashMap;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use super::array::{Array, Type};
use super::context::Context;
use super::scope::Scope;
use crate::proto::{Attribute, Graph, Operator, element};

/// The domain of the operators that only fusions make.
const DOMAIN: &str = "fanin";

/// `operators` are what is left of `graph` after its constants are folded, in order.
pub(super) fn fuse(
    operators: &mut [Operator],
    graph: &Graph,
    scope: &Scope<'_>,
    cx: Context<'_>,
    opset: i64,
) {
    let (mut readers, mut producers) = (HashMap::new(), HashMap::new());
    let returned = graph.outputs.iter().map(|output| output.name.as_str());
    for name in operators.iter().flat_map(Operator::reads).chain(returned) {
        *readers.entry(name.to_owned()).or_default() += 1;
    }
    for index in 0..operators.len() {
        let (earlier, [operator, ..]) = operators.split_at_mut(index) else { break };
        let finder = Finder { earlier, producers: &producers, readers: &readers, scope, cx, opset };
        if let Some(fused) = finder.fused(operator) {
            *operator = Operator {
                name: operator.name.clone(),
                outputs: operator.outputs.clone(),
                ..fused
            };
        }
        if let Some(output) = operator.outputs.first() {
            producers.insert(output.clone(), index);
        }
    }
}

struct Finder<'a> {
    earlier: &'a [Operator],
    producers: &'a HashMap<String, usize>,
    readers: &'a HashMap<String, usize>,
    scope: &'a Scope<'a>,
    cx: Context<'a>,
    opset: i64,
}

fn fused(kind: &str, inputs: &[&str]) -> Operator {
    Operator { domain: DOMAIN.into(), ..Operator::new(kind, inputs, "") }
}

/// Its two inputs in both orders.
fn either_way(operator: &Operator) -> [[&str; 2]; 2] {
    [[operator.input(0), operator.input(1)], [operator.input(1), operator.input(0)]]
}

impl<'a> Finder<'a> {
    fn fused(&self, last: &'a Operator) -> Option<Operator> {
        // Old opsets broadcast by attributes.
        match last.standard() {
            _ if !last.attributes.is_empty() => None,
            "Add" => either_way(last).into_iter().find_map(|[x, bias]| {
                self.product_with_bias(x, bias)
                    .or_else(|| self.norm_with(2, x, bias))
                    .or_else(|| self.row_quantized(x, bias))
            }),
            "Div" => self.norm(last.input(0), last.input(1)),
            "MatMul" => self.attention(last),
            "Mul" => either_way(last).into_iter().find_map(|[a, b]| {
                (self
                    .gelu(a, b)
                    .or_else(|| self.silu(a, b))
                    .or_else(|| self.norm(a, self.inverse_of(b)?)))
                .or_else(|| self.norm_with(1, a, b))
                .or_else(|| self.cast_product(a, b))
            }),
            _ => None,
        }
    }

    fn producer(&self, name: &str) -> Option<&'a Operator> {
        Some(&self.earlier[*self.producers.get(name)?])
    }

    /// The standard operator of this kind that computes `name`, if it has no other attributes than `known`.
    fn made_by(&self, name: &str, kind: &str, known: &[&str]) -> Option<&'a Operator> {
        self.producer(name).filter(|own| {
            own.standard() == kind && own.attributes.iter().all(|it| known.contains(&&*it.name))
        })
    }

    fn of(&self, name: &str, kind: &str) -> Option<&'a Operator> {
        self.made_by(name, kind, &[])
    }

    /// `name`, if it is read just this often. Fusing its costly producer then saves computing it.
    fn read_only(&self, times: usize, name: &'a str) -> Option<&'a str> {
        (self.readers.get(name) == Some(&times)).then_some(name)
    }

    fn small_constant(&self, name: &str) -> Option<Array> {
        let constant = self.scope.constant(name)?;
        constant
            .type_and_shape()
            .filter(|(_, shape)| shape.len() <= 1 && shape.iter().all(|&extent| extent <= 8))?;
        constant.array(self.cx).ok()
    }

    /// A constant without axes. `f64` is left out, as the fused operators have constants of their own.
    fn scalar(&self, name: &str) -> Option<f64> {
        self.small_constant(name)
            .filter(|own| own.rank() == 0 && own.ty() != Type::F64)?
            .to_float()
            .ok()
    }

    fn is(&self, name: &str, value: f64) -> bool {
        self.scalar(name).is_some_and(|own| (own / value - 1.0).abs() < 1e-6)
    }

    /// `x`, if `name` is `x` and `value` under the commutative operator `kind`.
    fn beside(&self, name: &str, kind: &str, value: f64) -> Option<&'a str> {
        either_way(self.of(name, kind)?)
            .into_iter()
            .find_map(|[x, other]| self.is(other, value).then_some(x))
    }

    /// `x`, if `name` is `x` to this power.
    fn base_of(&self, name: &str, exponent: f64) -> Option<&'a str> {
        match self.of(name, "Mul") {
            Some(product) => (exponent == 2.0 && product.input(0) == product.input(1))
                .then_some(product.input(0)),
            None => self
                .of(name, "Pow")
                .filter(|power| self.scalar(power.input(1)) == Some(exponent))
                .map(|power| power.input(0)),
        }
    }

    /// `x`, if `name` is `1 / x`.
    fn inverse_of(&self, name: &str) -> Option<&'a str> {
        let quotient = self.of(name, "Div").filter(|own| self.scalar(own.input(0)) == Some(1.0));
        quotient.map(|own| own.input(1)).or_else(|| Some(self.of(name, "Reciprocal")?.input(0)))
    }

    /// `x * sigmoid(x)`
    fn silu(&self, x: &str, gate: &str) -> Option<Operator> {
        (self.of(gate, "Sigmoid")?.input(0) == x).then(|| Operator::new("Swish", &[x], ""))
    }

    /// `0.5 * x * (1 + curve(x))`, with its factors in any order.
    fn gelu(&self, a: &'a str, b: &'a str) -> Option<Operator> {
        let [c, d] = either_way(self.of(b, "Mul")?)[0];
        let orders = [[a, c, d], [a, d, c], [c, a, d], [c, d, a], [d, a, c], [d, c, a]];
        orders.into_iter().filter(|[half, ..]| self.is(half, 0.5)).find_map(|[_, x, gate]| {
            let curve = self.beside(gate, "Add", 1.0)?;
            let forms = [("none", self.erf_curve(curve)), ("tanh", self.tanh_curve(curve))];
            let (approximate, _) = forms.into_iter().find(|&(_, of)| of == Some(x))?;
            Some(Operator::new("Gelu", &[x], "").with(Attribute::text("approximate", approximate)))
        })
    }

    /// `x`, if `name` is `erf(x / √2)`.
    fn erf_curve(&self, name: &str) -> Option<&'a str> {
        let scaled = self.of(name, "Erf")?.input(0);
        let divided = self.of(scaled, "Div").filter(|own| self.is(own.input(1), SQRT_2));
        divided.map(|own| own.input(0)).or_else(|| self.beside(scaled, "Mul", FRAC_1_SQRT_2))
    }

    /// `x`, if `name` is `tanh(√(2 / π) * (x + 0.044715 * x³))`.
    fn tanh_curve(&self, name: &str) -> Option<&'a str> {
        let sum =
            self.beside(self.of(name, "Tanh")?.input(0), "Mul", FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?;
        either_way(self.of(sum, "Add")?).into_iter().find_map(|[x, cubic]| {
            self.base_of(self.beside(cubic, "Mul", 0.044715)?, 3.0).filter(|&base| base == x)
        })
    }

    /// `x` and the axes, if `name` is its mean over those and keeps them.
    fn mean_of(&self, name: &str) -> Option<(&'a str, Vec<i64>)> {
        let mean =
            self.made_by(name, "ReduceMean", &["axes", "keepdims", "noop_with_empty_axes"])?;
        let axes = mean
            .ints("axes")
            .map(Vec::from)
            .or_else(|| Some(self.small_constant(mean.input(1))?.to_ints().ok()?.to_vec()))?;
        (mean.int("keepdims") != Some(0) && !axes.is_empty()).then_some((mean.input(0), axes))
    }

    /// `x / sqrt(mean(x²) + epsilon)`, where `x` may be another value less its mean.
    fn norm(&self, x: &'a str, deviation: &str) -> Option<Operator> {
        let sum = self.of(self.of(deviation, "Sqrt")?.input(0), "Add")?;
        let ((squares, axes), epsilon) = either_way(sum)
            .into_iter()
            .find_map(|[mean, epsilon]| self.mean_of(mean).zip(self.scalar(epsilon)))?;
        (self.base_of(squares, 2.0)? == x).then_some(())?;
        let centring = self
            .of(x, "Sub")
            .filter(|own| self.mean_of(own.input(1)) == Some((own.input(0), axes.clone())));
        Some(
            fused("Normalization", &[centring.map_or(x, |own| own.input(0)), "", ""])
                .with(Attribute::ints("axes", &axes))
                .with(Attribute::int("centred", centring.is_some().into()))
                .with(Attribute::float("epsilon", epsilon as f32)),
        )
    }

    /// A fused normalisation with a constant `term` as its scale (input 1) or its bias (input 2).
    fn norm_with(&self, input: usize, x: &'a str, term: &str) -> Option<Operator> {
        let norm = self
            .producer(self.read_only(1, x)?)
            .filter(|own| own.domain == DOMAIN && own.op_type == "Normalization")?;
        self.scope.constant(term).filter(|_| {
            norm.inputs.get(input..).is_some_and(|rest| rest.iter().all(String::is_empty))
        })?;
        let mut norm = norm.clone();
        *norm.inputs.get_mut(input)? = term.into();
        Some(norm)
    }

    /// `x * weights + bias`, with constant weights.
    fn product_with_bias(&self, product: &'a str, bias: &str) -> Option<Operator> {
        let name = self.read_only(1, product)?;
        let gemm = self.made_by(name, "Gemm", &["transB"]).filter(|own| own.input(2).is_empty());
        let product = gemm.or_else(|| self.of(name, "MatMul"))?;
        self.scope.constant(product.input(1)).and(self.scope.constant(bias))?;
        let inputs = [product.input(0), product.input(1), bias];
        Some(match gemm {
            Some(gemm) => Operator { inputs: inputs.map(String::from).into(), ..gemm.clone() },
            None => fused("MatMulAdd", &inputs),
        })
    }

    /// The scaling of a quantised layer's sums.
    fn cast_product(&self, floats: &'a str, scale: &str) -> Option<Operator> {
        let cast = self
            .made_by(self.read_only(1, floats)?, "Cast", &["to"])
            .filter(|cast| cast.int("to") == Some(element::F32.into()))?;
        self.producer(cast.input(0))
            .filter(|sums| matches!(sums.standard(), "ConvInteger" | "MatMulInteger"))?;
        Some(fused("CastMul", &[cast.input(0), scale]))
    }

    /// A dense layer on 8-bit weights, in which each row of `x` is its least element plus up to 255 steps.
    fn row_quantized(&self, of_steps: &'a str, of_least: &str) -> Option<Operator> {
        let [rescaled, step] = either_way(self.of(self.read_only(1, of_steps)?, "Mul")?)[0];
        let rescaling = self
            .producer(rescaled)
            .filter(|own| own.domain == DOMAIN && own.op_type == "CastMul")?;
        let product =
            self.of(rescaling.input(0), "MatMulInteger").filter(|own| own.inputs.len() == 2)?;
        let rounding = self.of(product.input(0), "QuantizeLinear")?;
        let zero = self.small_constant(rounding.input(2)).filter(|zero| zero.ty() == Type::U8)?;
        let [shifted, divisor] = either_way(self.of(rounding.input(0), "Div")?)[0];
        let [x, least] = either_way(self.of(shifted, "Sub")?)[0];
        let [span, levels] = either_way(self.of(step, "Div")?)[0];
        let [most, subtracted] = either_way(self.of(self.beside(span, "Max", 1e-20)?, "Sub")?)[0];
        let is_bound = |name, kind| {
            self.made_by(name, kind, &["axes"])
                .is_some_and(|own| own.input(0) == x && own.ints("axes") == Some(&[1]))
        };
        let offset = self.of(of_least, "Gemm").filter(|own| own.input(0) == least)?;
        let constants = [product.input(1), rescaling.input(1), offset.input(1), offset.input(2)];
        let [weights, scales, sums, bias] =
            constants.map(|name| Some(self.scope.constant(name)?.type_and_shape()?.1));
        let &[_, columns] = &weights?[..] else { return None };
        let fits = [divisor, subtracted] == [step, least]
            && [self.scalar(levels), self.scalar(rounding.input(1)), zero.to_float().ok()]
                == [255.0, 1.0, 0.0].map(Some)
            && is_bound(least, "ReduceMin")
            && is_bound(most, "ReduceMax")
            && [&scales?[..], &sums?, &bias?] == [&[columns][..], &[1, columns], &[columns]];
        fits.then(|| fused("RowQuantizedGemm", &[&[x], &constants[..]].concat()))
    }

    /// `softmax(scale * queries * keys + mask) * values`. The scale and the mask are optional.
    fn attention(&self, last: &'a Operator) -> Option<Operator> {
        let weights = self.read_only(1, last.input(0))?;
        let cleaned = self.without_nan(weights);
        let softmax = self.made_by(cleaned.unwrap_or(weights), "Softmax", &["axis"])?;
        let masked = self.read_only(1, softmax.input(0))?;
        let ((product, scale), mask) = match self.of(masked, "Add") {
            Some(sum) => either_way(sum).into_iter().find_map(|[scores, mask]| {
                Some((self.scaled_product(self.read_only(1, scores)?)?, mask))
            })?,
            None => (self.scaled_product(masked)?, ""),
        };
        Some(
            fused("Attention", &[product.input(0), product.input(1), last.input(1), mask])
                .with(Attribute::float("scale", scale))
                .with(Attribute::int(
                    "axis",
                    softmax.int("axis").unwrap_or(if self.opset < 13 { 1 } else { -1 }),
                ))
                .with(Attribute::int("zeroes_nan", cleaned.is_some().into())),
        )
    }

    /// `x`, if `name` is `x` with zero in place of NaN.
    fn without_nan(&self, name: &str) -> Option<&'a str> {
        let choice = self.of(name, "Where").filter(|own| self.scalar(own.input(1)) == Some(0.0))?;
        self.read_only(2, choice.input(2))
            .filter(|&x| self.of(choice.input(0), "IsNaN").is_some_and(|test| test.input(0) == x))
    }

    /// The `MatMul` that `name` is a multiple of, and the factor.
    fn scaled_product(&self, name: &'a str) -> Option<(&'a Operator, f32)> {
        let scaling = match (self.of(name, "Div"), self.of(name, "Mul")) {
            (Some(quotient), _) => (quotient.input(0), 1.0 / self.scalar(quotient.input(1))?),
            (_, Some(product)) => either_way(product)
                .into_iter()
                .find_map(|[x, factor]| Some((x, self.scalar(factor)?)))?,
            _ => (name, 1.0),
        };
        Some((self.of(self.read_only(1, scaling.0)?, "MatMul")?, scaling.1 as f32))
            .filter(|(_, scale)| scale.is_normal())
    }
}
