//! One line that says what a tensor holds.

use fanin::{Element, Tensor, bf16, f16};

const SHOWN: usize = 6;

/// The type and shape, the first elements and, where those are not all, figures on the rest.
pub fn summarize(tensor: &Tensor) -> String {
    let contents = None
        .or_else(|| numbers(tensor, |x: f32| x.into()))
        .or_else(|| numbers(tensor, |x: f64| x))
        .or_else(|| numbers(tensor, f16::to_f64))
        .or_else(|| numbers(tensor, |x: i64| x as f64))
        .or_else(|| numbers(tensor, |x: i32| x.into()))
        .or_else(|| numbers(tensor, |x: i8| x.into()))
        .or_else(|| numbers(tensor, |x: u8| x.into()))
        .or_else(|| flags(tensor))
        .or_else(|| Some(first(&tensor.strings().ok()?)));
    contents.map_or_else(|| format!("{tensor:?}"), |contents| format!("{tensor} {contents}"))
}

pub fn nan_count(tensor: &Tensor) -> usize {
    fn count<T: Element + Copy>(tensor: &Tensor, is_nan: fn(T) -> bool) -> usize {
        tensor.as_slice::<T>().map_or(0, |all| all.iter().filter(|&&x| is_nan(x)).count())
    }
    count(tensor, f32::is_nan)
        + count(tensor, f64::is_nan)
        + count(tensor, f16::is_nan)
        + count(tensor, bf16::is_nan)
}

fn numbers<T: Element + Copy + PartialOrd>(
    tensor: &Tensor,
    to_f64: fn(T) -> f64,
) -> Option<String> {
    let elements = tensor.as_slice::<T>().ok()?;
    let mut line = first(elements);
    if elements.len() <= SHOWN {
        return Some(line);
    }
    let ordered = || elements.iter().copied().filter(|&x| !to_f64(x).is_nan());
    let min = ordered().reduce(|min, x| if x < min { x } else { min });
    let max = ordered().reduce(|max, x| if x > max { x } else { max });
    let count = ordered().count();
    if let Some((min, max)) = min.zip(max) {
        let mean = ordered().map(to_f64).sum::<f64>() / count as f64;
        line += &format!("  min {min:?}  max {max:?}  mean {:?}", mean as f32);
    }
    if count < elements.len() {
        line += &format!("  {} NaN", elements.len() - count);
    }
    Some(line)
}

fn flags(tensor: &Tensor) -> Option<String> {
    let flags = tensor.as_slice::<bool>().ok()?;
    Some(match flags.len() {
        ..=SHOWN => first(flags),
        _ => format!("{}  {} true", first(flags), flags.iter().filter(|&&flag| flag).count()),
    })
}

fn first(elements: &[impl std::fmt::Debug]) -> String {
    let shown: Vec<_> = elements.iter().take(SHOWN).map(|element| format!("{element:?}")).collect();
    format!("[{}{}]", shown.join(", "), if elements.len() > SHOWN { ", ..." } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_tensors_are_shown_whole_and_long_ones_get_figures() {
        let cases: [(Tensor, &str); 7] = [
            (["é\n", "b"].into(), r#"bytes[2] ["é\n", "b"]"#),
            (Tensor::scalar(f16::ONE), "f16[] [1.0]"),
            (Vec::<f32>::new().into(), "f32[0] []"),
            (
                [3, 1, 2, 7, 4, 6, 5_i64].into(),
                "i64[7] [3, 1, 2, 7, 4, 6, ...]  min 1  max 7  mean 4.0",
            ),
            ([f32::NAN; 7].into(), "f32[7] [NaN, NaN, NaN, NaN, NaN, NaN, ...]  7 NaN"),
            (
                [f32::NAN, 1.0, 1.0, 1.0, 2.0, 2.0, 2.0].into(),
                "f32[7] [NaN, 1.0, 1.0, 1.0, 2.0, 2.0, ...]  min 1.0  max 2.0  mean 1.5  1 NaN",
            ),
            ([true; 7].into(), "bool[7] [true, true, true, true, true, true, ...]  7 true"),
        ];
        for (tensor, line) in cases {
            assert_eq!(summarize(&tensor), line);
        }
    }
}
