//! Elementwise operators of two or more inputs, which they broadcast.

use anyhow::{Context as _, ensure};

use super::node::Node;
use crate::embedded::array::{
    Array, Number, Reader, Stored, Type, broadcast_shapes, combine, compare, update, with_float,
    with_number, with_word,
};
use crate::embedded::context::Context;
use crate::embedded::error::invalid_input;
use crate::embedded::value::Kernel;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    let of = |op| Kernel::binary(move |cx, a, b| arithmetic(cx, op, a, b));
    let of_all = |op| Kernel::new(move |cx, mut inputs| fold(cx, op, inputs.all()?));
    let comparing = |op| Kernel::binary(move |cx, a, b| comparison(cx, op, a, b));
    let on_bits = |op| Kernel::binary(move |cx, a, b| bitwise(cx, op, a, b));
    Ok(Some(match kind {
        "Add" => of(Arithmetic::Add),
        "Sub" => of(Arithmetic::Sub),
        "Mul" => of(Arithmetic::Mul),
        "Div" => of(Arithmetic::Div),
        "Mod" if node.flag("fmod", false) => of(Arithmetic::Remainder),
        "Mod" => of(Arithmetic::Modulo),
        // Its slopes were then those of the channels, and not broadcast from the last axis.
        "PRelu" if node.opset() < 7 => Kernel::binary(|cx, x, slopes| {
            let slopes = slopes.with_trailing_axes(x.rank().saturating_sub(1));
            fold(cx, Arithmetic::PRelu, vec![x, slopes])
        }),
        "PRelu" => of(Arithmetic::PRelu),
        "Pow" => Kernel::binary(power),
        "Max" => of_all(Arithmetic::Max),
        "Min" => of_all(Arithmetic::Min),
        "Sum" => of_all(Arithmetic::Add),
        "Mean" => Kernel::new(|cx, mut inputs| {
            let sum = fold(cx, Arithmetic::Add, inputs.all()?)?;
            with_scalar(cx, Arithmetic::Div, sum, inputs.len() as f64)
        }),
        "Equal" => comparing(Comparison::Equal),
        "Less" => comparing(Comparison::Less),
        "LessOrEqual" => comparing(Comparison::LessOrEqual),
        "Greater" => Kernel::binary(|cx, a, b| comparison(cx, Comparison::Less, b, a)),
        "GreaterOrEqual" => {
            Kernel::binary(|cx, a, b| comparison(cx, Comparison::LessOrEqual, b, a))
        }
        "And" | "BitwiseAnd" => on_bits(Bitwise::And),
        "Or" | "BitwiseOr" => on_bits(Bitwise::Or),
        "Xor" | "BitwiseXor" => on_bits(Bitwise::Xor),
        "BitShift" => {
            let is_left = node.choice("direction", &[("LEFT", true), ("RIGHT", false)])?;
            Kernel::binary(move |cx, a, b| shift(cx, is_left, a, b))
        }
        "Where" => Kernel::new(|cx, mut inputs| {
            select(cx, inputs.array(0)?, inputs.array(1)?, inputs.array(2)?)
        }),
        _ => return Ok(None),
    }))
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arithmetic {
    Add,
    Sub,
    Mul,
    Div,
    /// With the sign of the divisor.
    Modulo,
    /// With the sign of the dividend.
    Remainder,
    /// Like `Min`, it is NaN if either is.
    Max,
    Min,
    PRelu,
}

fn each<T: Copy, U: Copy>(a: &mut [T], b: &[U], apply: impl Fn(T, U) -> T) {
    a.iter_mut().zip(b).for_each(|(a, &b)| *a = apply(*a, b));
}

pub(super) fn greater_of<T: Number>(a: T, b: T) -> T {
    if a > b || a.is_nan() { a } else { b }
}

pub(super) fn lesser_of<T: Number>(a: T, b: T) -> T {
    if a < b || a.is_nan() { a } else { b }
}

impl Arithmetic {
    /// Replaces each element of the first slice with its result.
    pub(super) fn kernel<T: Number>(self) -> fn(&mut [T], &[T]) {
        match self {
            Self::Add => |a, b| each(a, b, T::plus),
            Self::Sub => |a, b| each(a, b, T::minus),
            Self::Mul => |a, b| each(a, b, T::times),
            Self::Div => |a, b| each(a, b, T::over),
            Self::Remainder => |a, b| each(a, b, T::remainder),
            Self::Modulo => |a, b| {
                each(a, b, |a, b| match a.remainder(b) {
                    rest if rest != T::ZERO && (rest < T::ZERO) != (b < T::ZERO) => rest.plus(b),
                    rest => rest,
                });
            },
            Self::Max => |a, b| each(a, b, greater_of),
            Self::Min => |a, b| each(a, b, lesser_of),
            Self::PRelu => {
                |a, b| each(a, b, |x, slope| if x < T::ZERO { x.times(slope) } else { x })
            }
        }
    }
}

pub(super) fn check_same_type(a: &Array, b: &Array) -> anyhow::Result<()> {
    ensure!(a.ty().stored() == b.ty().stored(), "{a} and {b} are of different types");
    Ok(())
}

pub(super) fn arithmetic(
    cx: Context<'_>,
    op: Arithmetic,
    a: Array,
    b: Array,
) -> anyhow::Result<Array> {
    use Arithmetic::{Add, Div, Max, Min, Modulo, Mul, Remainder};
    check_same_type(&a, &b)?;
    let ty = a.ty();
    let (mut a, mut b) = (a.widened(cx)?, b.widened(cx)?);
    if matches!(op, Div | Modulo | Remainder) && !ty.is_float() && !a.is_empty() {
        b = b.contiguous(cx)?;
        if with_number!(ty, T => b.elements::<T>()?.contains(&T::ZERO)) {
            return Err(invalid_input("an integer is divided by zero"));
        }
    }
    // The result takes the place of the first.
    if matches!(op, Add | Mul | Max | Min)
        && (b.len(), b.is_writable()) > (a.len(), a.is_writable())
    {
        std::mem::swap(&mut a, &mut b);
    }
    with_number!(ty, T => combine(cx, a, b, &op.kernel::<T>()))?.converted_to(cx, ty)
}

pub(super) fn with_scalar(
    cx: Context<'_>,
    op: Arithmetic,
    a: Array,
    b: f64,
) -> anyhow::Result<Array> {
    let b = Array::scalar(cx, a.ty(), b)?;
    arithmetic(cx, op, a, b)
}

pub(super) fn add(cx: Context<'_>, a: Array, b: Array) -> anyhow::Result<Array> {
    arithmetic(cx, Arithmetic::Add, a, b)
}

/// Adds `b` if there is one.
pub(super) fn add_optional(cx: Context<'_>, a: Array, b: Option<Array>) -> anyhow::Result<Array> {
    match b {
        Some(b) => add(cx, a, b),
        None => Ok(a),
    }
}

pub(super) fn sub(cx: Context<'_>, a: Array, b: Array) -> anyhow::Result<Array> {
    arithmetic(cx, Arithmetic::Sub, a, b)
}

pub(super) fn mul(cx: Context<'_>, a: Array, b: Array) -> anyhow::Result<Array> {
    arithmetic(cx, Arithmetic::Mul, a, b)
}

pub(super) fn div(cx: Context<'_>, a: Array, b: Array) -> anyhow::Result<Array> {
    arithmetic(cx, Arithmetic::Div, a, b)
}

/// Multiplies by `factor`. An integer is multiplied as a float, and the product is cut to a whole number.
pub(super) fn scaled(cx: Context<'_>, x: Array, factor: f64) -> anyhow::Result<Array> {
    match x.ty() {
        _ if factor == 1.0 => Ok(x),
        ty if ty.is_float() || factor.fract() == 0.0 => with_scalar(cx, Arithmetic::Mul, x, factor),
        ty => scaled(cx, x.converted_to(cx, Type::F64)?, factor)?.converted_to(cx, ty),
    }
}

fn fold(cx: Context<'_>, op: Arithmetic, arrays: Vec<Array>) -> anyhow::Result<Array> {
    let mut arrays = arrays.into_iter();
    let first = arrays.next().context("it has no inputs")?;
    arrays.try_fold(first, |result, next| arithmetic(cx, op, result, next))
}

pub(super) fn power(cx: Context<'_>, base: Array, exponent: Array) -> anyhow::Result<Array> {
    let ty = base.ty();
    let only = (exponent.len() == 1 && exponent.rank() <= base.rank())
        .then(|| exponent.to_float())
        .transpose()?;
    match (ty.is_float(), exponent.ty()) {
        (true, _) if only == Some(2.0) => with_float!(ty, T => {
            update::<T>(cx, base, 1, &|_, all| all.iter_mut().for_each(|x| *x = x.powi(2)))
        }),
        (true, _) if only == Some(3.0) => with_float!(ty, T => {
            update::<T>(cx, base, 1, &|_, all| all.iter_mut().for_each(|x| *x = x.powi(3)))
        }),
        (true, other) if other.stored() == ty.stored() => {
            with_float!(ty, T => combine::<T, T>(cx, base, exponent, &|a, b| each(a, b, T::powf)))
        }
        (false, other) if !other.is_float() => {
            let (base, exponent) =
                (base.converted_to(cx, Type::I64)?, exponent.converted_to(cx, Type::I64)?);
            combine::<i64, i64>(cx, base, exponent, &|a, b| each(a, b, integer_power))?
                .converted_to(cx, ty)
        }
        _ => {
            let (base, exponent) =
                (base.converted_to(cx, Type::F64)?, exponent.converted_to(cx, Type::F64)?);
            power(cx, base, exponent)?.converted_to(cx, ty)
        }
    }
}

fn integer_power(base: i64, exponent: i64) -> i64 {
    match (base, u32::try_from(exponent)) {
        (_, Ok(exponent)) => base.wrapping_pow(exponent),
        (-1, _) if exponent % 2 != 0 => -1,
        (-1 | 1, _) => 1,
        // A fraction is cut to zero.
        _ => 0,
    }
}

#[derive(Clone, Copy)]
pub(super) enum Comparison {
    Equal,
    Less,
    LessOrEqual,
}

pub(super) fn comparison(
    cx: Context<'_>,
    op: Comparison,
    a: Array,
    b: Array,
) -> anyhow::Result<Array> {
    fn pairs<T>(a: &[T], b: &[T], out: &mut [u8], holds: impl Fn(&T, &T) -> bool) {
        out.iter_mut().zip(a.iter().zip(b)).for_each(|(out, (a, b))| *out = holds(a, b).into());
    }
    check_same_type(&a, &b)?;
    let (a, b) = (a.widened(cx)?, b.widened(cx)?);
    with_number!(a.ty(), T => compare::<T>(cx, a, b, match op {
        Comparison::Equal => |a, b, out| pairs(a, b, out, T::eq),
        Comparison::Less => |a, b, out| pairs(a, b, out, T::lt),
        Comparison::LessOrEqual => |a, b, out| pairs(a, b, out, T::le),
    }))
}

#[derive(Clone, Copy)]
pub(super) enum Bitwise {
    And,
    Or,
    Xor,
}

pub(super) fn bitwise(cx: Context<'_>, op: Bitwise, a: Array, b: Array) -> anyhow::Result<Array> {
    check_same_type(&a, &b)?;
    let (ty, a, b) = (a.ty(), a.into_words(), b.into_words());
    let result = with_word!(ty, W => combine::<W, W>(cx, a, b, &|a, b| match op {
        Bitwise::And => each(a, b, |a, b| a & b),
        Bitwise::Or => each(a, b, |a, b| a | b),
        Bitwise::Xor => each(a, b, |a, b| a ^ b),
    }));
    Ok(result?.typed(ty))
}

/// A shift by the type's width or more, or by a negative amount, leaves only copies of the sign.
fn shift(cx: Context<'_>, is_left: bool, x: Array, amounts: Array) -> anyhow::Result<Array> {
    let ty = x.ty();
    let (x, amounts) = (x.converted_to(cx, Type::I64)?, amounts.converted_to(cx, Type::I64)?);
    let shifted = combine::<i64, i64>(cx, x, amounts, &|x, amounts| {
        each(x, amounts, |x, amount| match u32::try_from(amount).unwrap_or(u32::MAX) {
            amount if is_left => x.unbounded_shl(amount),
            amount if ty == Type::U64 => x.cast_unsigned().unbounded_shr(amount).cast_signed(),
            amount => x.unbounded_shr(amount),
        });
    });
    shifted?.converted_to(cx, ty)
}

/// Takes from `a` where `condition` holds, and from `b` elsewhere.
pub(super) fn select(
    cx: Context<'_>,
    condition: Array,
    a: Array,
    b: Array,
) -> anyhow::Result<Array> {
    fn replace<W: Stored>(
        cx: Context<'_>,
        condition: &Array,
        a: &Array,
        b: Array,
    ) -> anyhow::Result<Array> {
        update::<W>(cx, b, 1, &|start, out| {
            let (mut condition, mut a) =
                (Reader::<u8>::new(condition, start), Reader::<W>::new(a, start));
            let choices = condition.next(out.len()).iter().zip(a.next(out.len()));
            out.iter_mut()
                .zip(choices)
                .for_each(|(b, (&holds, &a))| *b = if holds != 0 { a } else { *b });
        })
    }
    check_same_type(&a, &b)?;
    condition.expect::<u8>()?;
    let (ty, shape) =
        (a.ty(), broadcast_shapes(&broadcast_shapes(a.shape(), b.shape())?, condition.shape())?);
    let (condition, a, b) =
        (condition.broadcast(&shape)?, a.broadcast(&shape)?, b.broadcast(&shape)?);
    Ok(with_word!(ty, W => replace::<W>(cx, &condition, &a, b.into_words()))?.typed(ty))
}
