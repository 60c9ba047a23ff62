//! Fourier transforms, computed in `f64`.

use anyhow::{Context as _, ensure};
use rustfft::num_complex::Complex64;
use rustfft::{FftDirection, FftPlannerScalar};

use super::binary::{mul, scaled};
use super::join::{concat, pad};
use super::node::Node;
use crate::embedded::array::{Array, Type, update};
use crate::embedded::context::Context;
use crate::embedded::error::invalid_input;
use crate::embedded::value::Kernel;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "DFT" => {
            let (is_inverse, is_one_sided) =
                (node.flag("inverse", false), node.flag("onesided", false));
            let listed = node.int("axis").unwrap_or(if node.opset() < 20 { 1 } else { -2 });
            Kernel::new(move |cx, mut inputs| {
                let (x, length) =
                    (inputs.array(0)?, inputs.optional(1)?.map(positive).transpose()?);
                let axis = x.axis(inputs.optional(2)?.map_or(Ok(listed), |axis| axis.to_int())?)?;
                ensure!(axis + 1 < x.rank(), "the last axis of {x} holds the parts of a number");
                let (ty, along) = (x.ty(), x.rank() - 2);
                let signal = complex(cx, x.moved(axis, along))?;
                let y = if is_inverse {
                    inverse(cx, signal, length, is_one_sided)?
                } else {
                    forward(cx, signal, length, is_one_sided)?
                };
                y.moved(along, axis).converted_to(cx, ty)
            })
        }
        "STFT" => {
            let is_one_sided = node.flag("onesided", true);
            Kernel::new(move |cx, mut inputs| {
                // Exporters leave out the last axis of a real signal.
                let (signal, step, window) = (
                    inputs.array(0)?.with_trailing_axes(3),
                    positive(inputs.array(1)?)?,
                    inputs.optional(2)?,
                );
                let length = inputs
                    .optional(3)?
                    .map(positive)
                    .transpose()?
                    .or(window.as_ref().map(Array::len));
                let ([_, samples, _], ty) = (signal.dims()?, signal.ty());
                let length = length
                    .filter(|length| (1..=samples).contains(length))
                    .with_context(|| format!("its frames do not fit {signal}"))?;
                let is_real = signal.shape()[2] == 1;
                let mut frames = complex(cx, signal)?
                    .windows(1, [(samples - length) / step + 1, step], [length, 1])?
                    .transposed();
                if let Some(window) = window {
                    frames = mul(
                        cx,
                        frames,
                        window.converted_to(cx, Type::F64)?.reshaped(cx, &[length, 1])?,
                    )?;
                }
                let bins = forward(cx, frames, None, is_one_sided)?;
                if is_real { with_defined_phases(cx, bins, length)? } else { bins }
                    .converted_to(cx, ty)
            })
        }
        _ => return Ok(None),
    }))
}

/// Gives each bin of real frames of `length` samples an imaginary part that is not exactly zero.
///
/// PyTorch exports a bin's phase as `atan(imaginary / real)`, plus π if the imaginary part is above zero and
/// less π otherwise. That is NaN for an empty bin, and -π for a negative mean, where PyTorch has π. Such
/// models, Kokoro among them, work on ONNX Runtime because its rounding leaves a trace in every bin. This
/// leaves the least that `f32` holds, with the sign that those traces mostly have.
fn with_defined_phases(cx: Context<'_>, bins: Array, length: usize) -> anyhow::Result<Array> {
    let (parts, least) = (2 * bins.shape()[2], f64::from(f32::MIN_POSITIVE));
    update::<f64>(cx, bins, parts, &|_, frames| {
        for (bin, imaginary) in frames
            .chunks_mut(parts)
            .flat_map(|frame| frame.iter_mut().skip(1).step_by(2).enumerate())
        {
            // The first bin and the middle one of a real signal have no imaginary part but rounding.
            if imaginary.abs() < least || imaginary.is_finite() && (bin == 0 || 2 * bin == length) {
                *imaginary = if bin == 0 { least } else { -least };
            }
        }
    })
}

fn positive(count: Array) -> anyhow::Result<usize> {
    let count = count.to_int()?;
    usize::try_from(count)
        .ok()
        .filter(|&count| count > 0)
        .ok_or_else(|| invalid_input(format!("{count} is no length")))
}

/// `f64`s whose last axis has a real and an imaginary part.
fn complex(cx: Context<'_>, x: Array) -> anyhow::Result<Array> {
    let (last, zero) = (x.rank() - 1, Array::scalar(cx, Type::F64, 0.0)?);
    let parts @ (1 | 2) = x.shape()[last] as i64 else {
        anyhow::bail!("{x} is neither real nor complex")
    };
    pad(cx, x.converted_to(cx, Type::F64)?, last, [0, 2 - parts], &zero)
}

/// Cuts or pads each signal to `length`.
fn with_length(cx: Context<'_>, x: Array, length: usize) -> anyhow::Result<Array> {
    let along = x.rank() - 2;
    let more = length as i64 - x.shape()[along] as i64;
    pad(cx, x, along, [0, more], &Array::scalar(cx, Type::F64, 0.0)?)
}

fn forward(
    cx: Context<'_>,
    x: Array,
    length: Option<usize>,
    is_one_sided: bool,
) -> anyhow::Result<Array> {
    let along = x.rank() - 2;
    let length = length.unwrap_or(x.shape()[along]);
    let bins = transform(cx, with_length(cx, x, length)?, FftDirection::Forward)?;
    Ok(bins.narrowed(along, 0, if is_one_sided { length.min(length / 2 + 1) } else { length }))
}

/// One side of a spectrum stands for a real signal.
fn inverse(
    cx: Context<'_>,
    mut x: Array,
    length: Option<usize>,
    is_one_sided: bool,
) -> anyhow::Result<Array> {
    let along = x.rank() - 2;
    let length = length.unwrap_or(if is_one_sided {
        2 * x.shape()[along].saturating_sub(1)
    } else {
        x.shape()[along]
    });
    if is_one_sided {
        let half = with_length(cx, x, length / 2 + 1)?;
        let mirrored =
            half.clone().narrowed(along, 1, length.saturating_sub(1) / 2).reversed(along);
        x = concat(
            cx,
            &[half, mul(cx, mirrored, Array::from_slice(cx, &[2], &[1.0, -1.0_f64])?)?],
            -2,
        )?;
    }
    let signal = scaled(
        cx,
        transform(cx, with_length(cx, x, length)?, FftDirection::Inverse)?,
        1.0 / length as f64,
    )?;
    Ok(signal.narrowed(along + 1, 0, if is_one_sided { 1 } else { 2 }))
}

/// Along the last axis but one.
fn transform(cx: Context<'_>, x: Array, direction: FftDirection) -> anyhow::Result<Array> {
    /// Complex numbers of tables and of scratch space for each point, for the least convenient length.
    const OVERHEAD: usize = 16;
    if x.is_empty() {
        return Ok(x);
    }
    let length = x.shape()[x.rank() - 2];
    let _tables = cx.arena.charge(
        ((length * size_of::<Complex64>()) as u64)
            .saturating_mul((OVERHEAD * rayon::current_num_threads()) as u64),
    )?;
    let fft = FftPlannerScalar::new().plan_fft(length, direction);
    update::<f64>(cx, x, 2 * length, &|_, parts| {
        let (pairs, _) = parts.as_chunks_mut();
        let mut numbers: Vec<_> = pairs.iter().map(|&[re, im]| Complex64::new(re, im)).collect();
        fft.process(&mut numbers);
        pairs.iter_mut().zip(numbers).for_each(|(pair, number)| *pair = [number.re, number.im]);
    })
}
