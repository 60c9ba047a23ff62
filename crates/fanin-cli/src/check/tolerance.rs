//! How far apart two right answers may be.

use fanin::{DType, Tensor};
use fanin_onnx::Precision;

#[derive(Clone, Copy)]
pub enum Tolerance {
    /// For each number: `atol`, and `rtol` of the reference's. The default `atol` follows the tensor.
    Each { rtol: f64, atol: Option<f64> },
    /// For the length of the difference, as a share of the reference's length. In coarse arithmetic
    /// single numbers may be far off while the whole is right.
    Overall(f64),
    /// For one step of an 8-bit integer, to either side of which a value may be rounded.
    Step,
}

impl Tolerance {
    pub const RTOL: f64 = 1e-3;
    const FULL: Self = Self::Each { rtol: Self::RTOL, atol: None };
    /// For the outputs of a quantised model in which no operator is wrong, and only flipped roundings add up.
    pub const DRIFT: Self = Self::Overall(0.3);

    /// For a model's outputs. Within it they agree, whatever happens inside.
    pub fn of_outputs(precision: Precision) -> Self {
        if precision == Precision::Full { Self::FULL } else { Self::Overall(0.01) }
    }

    /// For a result of `dtype` that both devices compute from the same operands.
    pub fn of_operator(precision: Precision, dtype: DType) -> Self {
        match dtype {
            DType::I8 | DType::U8 if precision == Precision::Quantized => Self::Step,
            // An engine may round the operands of a product with 4-bit weights to 8 bits.
            DType::F16 | DType::BF16 | DType::F32 if precision != Precision::Full => {
                Self::Overall(0.02)
            }
            _ => Self::FULL,
        }
    }

    /// How `ours` differs from the reference `theirs`, unless it is within this tolerance.
    pub fn judge(self, ours: &Tensor, theirs: &Tensor) -> Option<String> {
        if (ours.dtype(), ours.shape()) != (theirs.dtype(), theirs.shape()) {
            return Some(format!("{ours} against {theirs}"));
        }
        let (Some(a), Some(b)) = (numbers(ours), numbers(theirs)) else {
            return unequal_elements(ours, theirs);
        };
        let (rtol, atol) = match self {
            // Beyond 53 bits, different integers are the same float.
            Self::Each { .. } if !is_float(ours.dtype()) => return unequal_elements(ours, theirs),
            Self::Each { rtol, atol } => (rtol, atol.unwrap_or_else(|| default_atol(theirs, &b))),
            Self::Step => (0.0, 1.0),
            Self::Overall(most) => match relative_error(&a, &b) {
                error if error <= most => return None,
                error if error.is_finite() => {
                    let (error, most) = (100.0 * error, 100.0 * most);
                    return Some(format!(
                        "it is off by {error:.1}% overall, and {most:.0}% may pass"
                    ));
                }
                // This shows the element that is not a number.
                _ => (0.0, f64::MAX),
            },
        };
        let is_close = |a: f64, b: f64| {
            is_same(a, b) || b.is_finite() && (a - b).abs() <= atol + rtol * b.abs()
        };
        apart(ours, theirs, |at| !is_close(a[at], b[at]))
    }
}

fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

fn numbers(tensor: &Tensor) -> Option<Vec<f64>> {
    match tensor.dtype() {
        DType::Bool | DType::Bytes => None,
        _ => tensor.cast(DType::F64).ok()?.into_vec().ok(),
    }
}

fn is_same(a: f64, b: f64) -> bool {
    a == b || a.is_nan() && b.is_nan()
}

/// An element that is the small difference of large ones carries their rounding.
fn default_atol(tensor: &Tensor, numbers: &[f64]) -> f64 {
    let finite = numbers.iter().filter(|number| number.is_finite());
    let largest = finite.fold(1.0_f64, |largest, number| largest.max(number.abs()));
    largest * if tensor.dtype() == DType::F16 { 1e-2 } else { 1e-4 }
}

/// Not finite if only one side of some pair is.
fn relative_error(ours: &[f64], theirs: &[f64]) -> f64 {
    /// A reference of zeros is taken to have elements of this size.
    const LEAST: f64 = 1e-4;
    let differing = ours.iter().zip(theirs).filter(|&(&a, &b)| !is_same(a, b));
    let difference = differing.fold(0.0, |length: f64, (a, b)| length.hypot(a - b));
    let finite = theirs.iter().filter(|number| number.is_finite());
    let reference = finite.fold(0.0, |length: f64, &number| length.hypot(number));
    difference / reference.max(LEAST * (theirs.len().max(1) as f64).sqrt())
}

fn unequal_elements(ours: &Tensor, theirs: &Tensor) -> Option<String> {
    fanin::with_element!(ours.dtype(), T => {
        let (a, b) = (ours.as_slice::<T>().ok()?, theirs.as_slice::<T>().ok()?);
        apart(ours, theirs, |at| a[at] != b[at])
    })
}

/// Counts the elements that differ, and shows the first.
fn apart(ours: &Tensor, theirs: &Tensor, differs: impl Fn(usize) -> bool) -> Option<String> {
    let mut apart = (0..ours.len()).filter(|&at| differs(at));
    let (first, count, len) = (apart.next()?, 1 + apart.count(), ours.len());
    fanin::with_element!(ours.dtype(), T => {
        let (a, b) = (&ours.as_slice::<T>().ok()?[first], &theirs.as_slice::<T>().ok()?[first]);
        Some(format!("{count} of {len} elements differ; element {first} is {a:?} against {b:?}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_flipped_rounding_passes_only_in_a_coarse_model() {
        let theirs = vec![1.0_f32; 400];
        let ours = [&[1.1], &theirs[1..]].concat();
        let (ours, theirs) = (Tensor::from(ours), Tensor::from(theirs));
        assert_eq!(Tolerance::of_outputs(Precision::Quantized).judge(&ours, &theirs), None);
        assert_eq!(
            Tolerance::of_outputs(Precision::Full).judge(&ours, &theirs).unwrap(),
            "1 of 400 elements differ; element 0 is 1.1 against 1.0"
        );
    }

    #[test]
    fn an_operator_may_round_the_other_way_but_not_saturate() {
        let judge = |ours: Tensor, theirs: Tensor| {
            Tolerance::of_operator(Precision::Quantized, ours.dtype()).judge(&ours, &theirs)
        };
        assert_eq!(judge([7_u8, 9].into(), [8_u8, 9].into()), None);
        assert!(judge([6_u8, 9].into(), [8_u8, 9].into()).is_some());
        assert!(judge([124_999_i32].into(), [125_000_i32].into()).is_some());
        assert!(judge([i64::MAX].into(), [i64::MAX - 1].into()).is_some());
        let difference = judge([0.9_f32].into(), [1.0_f32].into()).unwrap();
        assert_eq!(difference, "it is off by 10.0% overall, and 2% may pass");
    }

    #[test]
    fn what_is_not_finite_must_be_so_on_both_sides() {
        for odd in [f32::NAN, f32::INFINITY] {
            let (odd, plain) = (Tensor::from([odd, 1.0]), Tensor::from([1.0_f32, 1.0]));
            for tolerance in [Tolerance::FULL, Tolerance::DRIFT] {
                assert_eq!(tolerance.judge(&odd, &odd), None);
                assert!(tolerance.judge(&odd, &plain).is_some());
                assert!(tolerance.judge(&plain, &odd).is_some());
            }
        }
    }
}
