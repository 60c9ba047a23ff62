//! Elementwise operators of one input.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use anyhow::ensure;
use rten_simd::SimdUnaryOp;
use rten_vecmath as vecmath;

use super::binary::{Bitwise, add_optional, bitwise, mul};
use super::node::Node;
use crate::embedded::array::{Array, Number, Type, map, update, with_float, with_number};
use crate::embedded::context::Context;
use crate::embedded::value::Kernel;

/// A function from arrays to arrays of the same shape.
pub(super) type Function = Box<dyn Fn(Context<'_>, Array) -> anyhow::Result<Array> + Send + Sync>;

/// A [`Function`] on floats from its formula, in which `F` is the float type. `f32` may have one of rten's
/// vectorised routines instead.
macro_rules! on_floats {
    (|$x:ident| $formula:expr) => {
        on_floats!(@ |$x| $formula, |all: &mut [f32]| {
            #[allow(dead_code, reason = "not every formula names it")]
            type F = f32;
            all.iter_mut().for_each(|own| *own = { let $x = *own; $formula });
        })
    };
    (|$x:ident| $formula:expr, $vectorised:expr) => {
        on_floats!(@ |$x| $formula, |all: &mut [f32]| $vectorised.map_mut(all))
    };
    (@ |$x:ident| $formula:expr, $on_f32:expr) => {
        Box::new(move |cx: Context<'_>, x: Array| {
            if x.ty() != Type::F64 {
                return update::<f32>(cx, x, 1, &|_, all| $on_f32(all));
            }
            #[allow(dead_code, reason = "not every formula names it")]
            type F = f64;
            update::<f64>(cx, x, 1, &|_, all| all.iter_mut().for_each(|own| *own = { let $x = *own; $formula }))
        }) as Function
    };
}

/// A [`Function`] on all numbers from its formula, in which `T` is the type.
macro_rules! on_numbers {
    (|$x:ident| $formula:expr) => {
        Box::new(move |cx: Context<'_>, x: Array| {
            let (ty, x) = (x.ty(), x.widened(cx)?);
            let y = with_number!(ty, T => {
                update::<T>(cx, x, 1, &|_, all| all.iter_mut().for_each(|own| *own = { let $x = *own; $formula }))
            });
            y?.converted_to(cx, ty)
        }) as Function
    };
}

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    let gated = |gate: Function| Kernel::binary(move |cx, a, b| mul(cx, gate(cx, a)?, b));
    let after_bias = |activation: Function| {
        Kernel::new(move |cx, mut inputs| {
            activation(cx, add_optional(cx, inputs.array(0)?, inputs.optional(1)?)?)
        })
    };
    let approximates = || node.choice("approximate", &[("none", false), ("tanh", true)]);
    Ok(Some(match kind {
        "Gelu" | "com.microsoft.Gelu" => Kernel::unary(gelu(approximates()?)),
        "com.microsoft.BiasGelu" => after_bias(gelu(false)),
        "com.microsoft.FastGelu" => after_bias(gelu(true)),
        "com.microsoft.QuickGelu" => Kernel::unary(swish(node.float("alpha").unwrap_or(1.702))),
        "GeGLU" => gated(gelu(approximates()?)),
        "SwiGLU" => gated(swish(node.float("alpha").unwrap_or(1.0))),
        "Clip" => {
            let attributes = [("min", f32::MIN), ("max", f32::MAX)]
                .map(|(name, default)| node.float(name).or((node.opset() < 11).then_some(default)));
            Kernel::new(move |cx, mut inputs| {
                let x = inputs.array(0)?;
                let mut bound = |side: usize| match attributes[side] {
                    Some(bound) => Array::scalar(cx, x.ty(), bound.into()).map(Some),
                    None => inputs.optional(1 + side),
                };
                let bounds = [bound(0)?, bound(1)?];
                clip(cx, x, bounds)
            })
        }
        "Cast" | "CastLike" => {
            // Both concern only 8-bit floats.
            node.ignore(&["saturate", "round_mode"]);
            match node.ty("to")? {
                Some(to) => Kernel::unary(move |cx, x| x.cast(cx, to)),
                None => Kernel::binary(|cx, x, like| x.cast(cx, like.ty())),
            }
        }
        "BitCast" => {
            let to = Type::from_onnx(node.int("to").unwrap_or(0))?;
            Kernel::unary(move |cx, x| bit_cast(cx, x, to))
        }
        "Not" | "BitwiseNot" => Kernel::unary(|cx, x| {
            let ones = Array::scalar(cx, Type::I64, -1.0)?.converted_to(cx, x.ty())?;
            bitwise(cx, Bitwise::Xor, x, ones)
        }),
        "IsNaN" => Kernel::unary(|cx, x| test(cx, &x, f64::is_nan)),
        "IsInf" => {
            let (above, below) =
                (node.flag("detect_positive", true), node.flag("detect_negative", true));
            Kernel::unary(move |cx, x| {
                test(cx, &x, |x| x.is_infinite() && if x > 0.0 { above } else { below })
            })
        }
        _ => return Ok(function(kind, &mut |name| node.float(name)).map(Kernel::unary)),
    }))
}

/// The standard operator `kind`, if it is a function of one input and some float attributes.
#[allow(
    clippy::unnecessary_cast,
    clippy::absurd_extreme_comparisons,
    reason = "each formula is compiled for several types"
)]
pub(super) fn function(
    kind: &str,
    attribute: &mut dyn FnMut(&str) -> Option<f32>,
) -> Option<Function> {
    let mut or = |name, default| attribute(name).unwrap_or(default);
    Some(match kind {
        "Abs" => on_numbers!(|x| if x <= T::ZERO { T::ZERO.minus(x) } else { x }),
        // Multiplying gives zero its sign too.
        "Neg" => on_numbers!(|x| x.times(T::ZERO.minus(T::ONE))),
        "Relu" => on_numbers!(|x| if x < T::ZERO { T::ZERO } else { x }),
        "Sign" => on_numbers!(|x| match x {
            _ if x > T::ZERO => T::ONE,
            _ if x < T::ZERO => T::ZERO.minus(T::ONE),
            _ => x,
        }),
        "Shrink" => {
            let (bias, limit) = (f64::from(or("bias", 0.0)), f64::from(or("lambd", 0.5)));
            on_numbers!(|x| match x as f64 {
                x if x < -limit => (x + bias) as T,
                x if x > limit => (x - bias) as T,
                _ => T::ZERO,
            })
        }
        "Acos" => on_floats!(|x| x.acos()),
        "Acosh" => on_floats!(|x| if x < 1.0 { F::NAN } else { libm::acosh(x as f64) as F }),
        "Asin" => on_floats!(|x| x.asin()),
        "Asinh" => on_floats!(|x| libm::asinh(x as f64) as F),
        "Atan" => on_floats!(|x| x.atan()),
        "Atanh" => on_floats!(|x| libm::atanh(x as f64) as F),
        "Ceil" => on_floats!(|x| x.ceil()),
        "Cos" => on_floats!(|x| x.cos(), vecmath::Cos::new()),
        "Cosh" => on_floats!(|x| x.cosh()),
        "Erf" => on_floats!(@ |x| libm::erf(x), erf),
        "Exp" => on_floats!(|x| x.exp(), vecmath::Exp {}),
        "Expm1" => on_floats!(|x| x.exp_m1()),
        "Floor" => on_floats!(|x| x.floor()),
        "HardSwish" => on_floats!(|x| x * (x / 6.0 + 0.5).clamp(0.0, 1.0)),
        "Log" => on_floats!(|x| x.ln(), vecmath::Ln::default()),
        "Log1p" => on_floats!(|x| x.ln_1p()),
        "Mish" => on_floats!(|x| x * (x.max(0.0) + (-x.abs()).exp().ln_1p()).tanh()),
        "Reciprocal" => on_floats!(|x| 1.0 / x),
        "Round" => on_floats!(|x| x.round_ties_even()),
        "Sigmoid" => on_floats!(|x| 1.0 / (1.0 + (-x).exp()), vecmath::Sigmoid {}),
        "Sin" => on_floats!(|x| x.sin(), vecmath::Sin::new()),
        "Sinh" => on_floats!(|x| x.sinh()),
        "Softplus" => on_floats!(|x| x.max(0.0) + (-x.abs()).exp().ln_1p(), vecmath::Softplus {}),
        "Softsign" => on_floats!(|x| x / (1.0 + x.abs())),
        "Sqrt" => on_floats!(|x| x.sqrt()),
        "Swish" => swish(or("alpha", 1.0)),
        "Tan" => on_floats!(|x| x.tan()),
        "Tanh" => on_floats!(|x| x.tanh(), vecmath::Tanh {}),
        "Celu" => {
            let alpha = or("alpha", 1.0);
            on_floats!(|x| if x > 0.0 { x } else { alpha as F * (x / alpha as F).exp_m1() })
        }
        "Elu" => {
            let alpha = or("alpha", 1.0);
            on_floats!(
                |x| if x > 0.0 { x } else { alpha as F * x.exp_m1() },
                vecmath::Elu { alpha }
            )
        }
        "HardSigmoid" => {
            let (alpha, beta) = (or("alpha", 0.2), or("beta", 0.5));
            on_floats!(|x| (alpha as F * x + beta as F).clamp(0.0, 1.0))
        }
        "LeakyRelu" => {
            let alpha = or("alpha", 0.01);
            on_floats!(|x| if x < 0.0 { alpha as F * x } else { x })
        }
        "Selu" => {
            let (alpha, gamma) = (or("alpha", 1.673_263_2), or("gamma", 1.050_701));
            on_floats!(|x| gamma as F * if x > 0.0 { x } else { alpha as F * x.exp_m1() })
        }
        "ThresholdedRelu" => {
            let alpha = or("alpha", 1.0);
            on_floats!(|x| if x > alpha as F { x } else { 0.0 })
        }
        _ => return None,
    })
}

/// Applies the standard operator `kind` with its default attributes.
pub(super) fn apply(cx: Context<'_>, kind: &str, x: Array) -> anyhow::Result<Array> {
    function(kind, &mut |_| None).expect("callers name a known function")(cx, x)
}

fn gelu(approximates: bool) -> Function {
    const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    if approximates {
        on_floats!(
            |x| 0.5 * x * (1.0 + (SQRT_2_OVER_PI * (x + 0.044715 * x * x * x)).tanh()),
            vecmath::ApproxGelu {}
        )
    } else {
        on_floats!(|x| 0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)), vecmath::Gelu {})
    }
}

fn swish(alpha: f32) -> Function {
    on_floats!(|x| x / (1.0 + (-x * f64::from(alpha)).exp()), vecmath::Swish { alpha })
}

pub(super) fn clip_to(cx: Context<'_>, x: Array, bounds: [f32; 2]) -> anyhow::Result<Array> {
    let [low, high] = bounds.map(|bound| Array::scalar(cx, x.ty(), bound.into()));
    clip(cx, x, [Some(low?), Some(high?)])
}

/// A bound that is left out is the type's least or greatest finite number. NaN stays NaN.
fn clip(cx: Context<'_>, x: Array, [low, high]: [Option<Array>; 2]) -> anyhow::Result<Array> {
    let (ty, x) = (x.ty(), x.widened(cx)?);
    let half_limit = match ty {
        Type::F16 => Some(fanin::f16::MAX.to_f64()),
        Type::BF16 => Some(fanin::bf16::MAX.to_f64()),
        _ => None,
    };
    let or_limit = |given: Option<Array>, sign: f64| match (given, half_limit) {
        (None, Some(limit)) => Array::scalar(cx, ty, sign * limit).map(Some),
        (given, _) => Ok(given),
    };
    let (low, high) = (or_limit(low, -1.0)?, or_limit(high, 1.0)?);
    let clipped = with_number!(ty, T => {
        let bound = |given: Option<Array>, default: T| given.map_or(Ok(default), |own| own.widened(cx)?.item());
        let (low, high) = (bound(low, T::MIN)?, bound(high, T::MAX)?);
        update::<T>(cx, x, 1, &|_, all| {
            for x in all {
                let raised = if *x < low { low } else { *x };
                *x = if raised > high { high } else { raised };
            }
        })
    });
    clipped?.converted_to(cx, ty)
}

#[allow(clippy::useless_conversion, reason = "one of the types is `f64`")]
pub(super) fn test(
    cx: Context<'_>,
    x: &Array,
    holds: impl Fn(f64) -> bool + Sync,
) -> anyhow::Result<Array> {
    let flags = with_float!(x.ty(), T => map::<T, u8>(cx, x, &|x, flags| {
        flags.iter_mut().zip(x).for_each(|(flag, &x)| *flag = holds(x.into()).into());
    }));
    Ok(flags?.typed(Type::Bool))
}

fn bit_cast(cx: Context<'_>, x: Array, to: Type) -> anyhow::Result<Array> {
    use fanin::{bf16, f16};
    fn convert<I: Copy, O>(apply: impl Fn(I) -> O) -> impl Fn(&[I], &mut [O]) {
        move |x, y| y.iter_mut().zip(x).for_each(|(y, &x)| *y = apply(x))
    }
    let bits = match x.ty() {
        Type::F16 => map(cx, &x, &convert(|x| f16::from_f32(x).to_bits()))?,
        Type::BF16 => map(cx, &x, &convert(|x| bf16::from_f32(x).to_bits()))?,
        _ => x.into_words(),
    };
    let size = if matches!(to, Type::F16 | Type::BF16) { 2 } else { to.size() };
    ensure!(bits.ty().size() == size, "its input's elements are not of the size of {to}");
    let result = match to {
        Type::F16 => map(cx, &bits, &convert(|bits| f16::from_bits(bits).to_f32()))?,
        Type::BF16 => map(cx, &bits, &convert(|bits| bf16::from_bits(bits).to_f32()))?,
        _ => bits,
    };
    Ok(result.typed(to))
}

/// rten's routine has an absolute error of about 1e-7, which is all of a tiny result. Near zero a series replaces it.
fn erf(all: &mut [f32]) {
    let mut given = [0.0; 256];
    for chunk in all.chunks_mut(given.len()) {
        given[..chunk.len()].copy_from_slice(chunk);
        vecmath::Erf {}.map_mut(chunk);
        for (y, x) in chunk.iter_mut().zip(given) {
            let series =
                x * std::f32::consts::FRAC_2_SQRT_PI * (1.0 - x * x * (1.0 / 3.0 - x * x / 10.0));
            *y = if x.abs() < 0.125 { series } else { *y };
        }
    }
}
