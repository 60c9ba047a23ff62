//! Resampling images, one axis after another.

use anyhow::{Context as _, ensure};

use super::binary::select;
use super::gather::take;
use super::join::concat;
use super::layout::{extents, resolve_axes};
use super::matmul::matmul;
use super::node::Node;
use crate::embedded::array::{Array, Number, Shape, Type, in_parallel, with_float};
use crate::embedded::context::Context;
use crate::embedded::error::{invalid_input, unsupported};
use crate::embedded::value::Kernel;

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    Ok(Some(match kind {
        "Resize" | "Upsample" => {
            let is_old = kind == "Upsample" || node.opset() < 11;
            let (resize, listed) = (Resize::read(node, is_old)?, node.floats("scales"));
            Kernel::new(move |cx, mut inputs| {
                let x = inputs.array(0)?;
                let mut given =
                    |index| anyhow::Ok(inputs.optional(index)?.filter(|own| !own.is_empty()));
                let floats = |own: Array| {
                    anyhow::Ok(own.to_floats()?.iter().map(|&own| own as f32).collect())
                };
                let region = if is_old { None } else { given(1)?.map(floats).transpose()? };
                let scales = given(if is_old { 1 } else { 2 })?
                    .map(floats)
                    .transpose()?
                    .or_else(|| listed.clone());
                let sizes = given(3)?.map(|sizes| extents(&sizes.to_ints()?)).transpose()?;
                let axes = resize.axes(&x, scales, sizes, region)?;
                axes.iter().rev().try_fold(x, |x, axis| resize.along(cx, x, axis))
            })
        }
        "AffineGrid" => {
            let aligns_corners = node.flag("align_corners", false);
            Kernel::binary(move |cx, transforms, size| {
                affine_grid(cx, transforms, &extents(&size.to_ints()?)?, aligns_corners)
            })
        }
        _ => return Ok(None),
    }))
}

#[derive(Clone, Copy, PartialEq)]
enum Filter {
    Nearest,
    Linear,
    Cubic,
}

/// How a position in the result maps to one in the input.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    TfHalfPixel,
    CropAndResize,
}

/// Picks the nearest element from a position and the axis's scale.
type Round = fn(f32, f32) -> f32;
/// Picks one of two axes' scales for both.
type Unify = fn(f32, f32) -> f32;

struct Resize {
    filter: Filter,
    mapping: Mapping,
    round: Round,
    /// `None` unless the ratio of the axes is to be kept.
    unify: Option<Unify>,
    axes: Option<Vec<i64>>,
    antialiases: bool,
    excludes_outside: bool,
    cubic_coefficient: f32,
    outside: f32,
}

/// What happens to one axis.
struct Axis {
    index: usize,
    from: usize,
    to: usize,
    scale: f32,
    region: [f32; 2],
}

impl Resize {
    fn read(node: &Node<'_>, is_old: bool) -> anyhow::Result<Self> {
        use Mapping::*;
        let filters = [
            ("nearest", Filter::Nearest),
            ("linear", Filter::Linear),
            ("bilinear", Filter::Linear),
            ("cubic", Filter::Cubic),
        ];
        let mappings = [
            ("half_pixel", HalfPixel),
            ("half_pixel_symmetric", HalfPixelSymmetric),
            ("pytorch_half_pixel", PytorchHalfPixel),
            ("align_corners", AlignCorners),
            ("asymmetric", Asymmetric),
            ("tf_half_pixel_for_nn", TfHalfPixel),
            ("tf_crop_and_resize", CropAndResize),
        ];
        let roundings: [(_, Round); 4] = [
            ("round_prefer_floor", |at, _| (at - 0.5).ceil()),
            ("round_prefer_ceil", |at, _| (at + 0.5).floor()),
            ("floor", |at, _| at.floor()),
            ("ceil", |at, _| at.ceil()),
        ];
        let policies: [(_, Option<Unify>); 3] =
            [("stretch", None), ("not_larger", Some(f32::min)), ("not_smaller", Some(f32::max))];
        let filter = node.choice("mode", &filters)?;
        if filter != Filter::Nearest && node.input_type(0).is_some_and(|ty| !ty.is_float()) {
            unsupported!("between integers");
        }
        Ok(Self {
            filter,
            mapping: if is_old {
                Asymmetric
            } else {
                node.choice("coordinate_transformation_mode", &mappings)?
            },
            round: if is_old {
                |at, scale| if scale < 1.0 { at.ceil() } else { at.floor() }
            } else {
                node.choice("nearest_mode", &roundings)?
            },
            unify: node.choice("keep_aspect_ratio_policy", &policies)?,
            axes: node.ints("axes"),
            antialiases: node.flag("antialias", false),
            excludes_outside: node.flag("exclude_outside", false),
            cubic_coefficient: node.float("cubic_coeff_a").unwrap_or(-0.75),
            outside: node.float("extrapolation_value").unwrap_or(0.0),
        })
    }

    fn axes(
        &self,
        x: &Array,
        scales: Option<Vec<f32>>,
        sizes: Option<Shape>,
        region: Option<Vec<f32>>,
    ) -> anyhow::Result<Vec<Axis>> {
        let indices = match &self.axes {
            Some(axes) => resolve_axes(axes, x.rank())?,
            None => (0..x.rank()).collect(),
        };
        let from: Shape = indices.iter().map(|&axis| x.shape()[axis]).collect();
        let targets: Vec<(f32, usize)> = match sizes {
            Some(sizes) => {
                let scales = sizes.iter().zip(&from).map(|(&to, &from)| to as f32 / from as f32);
                ensure!(
                    sizes.len() == from.len(),
                    "it has {} sizes for {} axes",
                    sizes.len(),
                    from.len()
                );
                match self.unify.and_then(|unify| scales.clone().reduce(unify)) {
                    Some(scale) => from
                        .iter()
                        .map(|&from| (scale, (scale * from as f32).round() as usize))
                        .collect(),
                    None => scales.zip(sizes.iter().copied()).collect(),
                }
            }
            None => {
                let scales = scales.context("it has neither scales nor sizes")?;
                if scales.len() != from.len() || !scales.iter().all(|&scale| scale > 0.0) {
                    return Err(invalid_input(format!(
                        "expected {} scales above zero, got {scales:?}",
                        from.len()
                    )));
                }
                scales
                    .iter()
                    .zip(&from)
                    .map(|(&scale, &from)| (scale, (scale * from as f32) as usize))
                    .collect()
            }
        };
        let region = region.filter(|_| self.mapping == Mapping::CropAndResize).unwrap_or_default();
        let bounds = |at: usize| {
            [
                region.get(at).copied().unwrap_or(0.0),
                region.get(from.len() + at).copied().unwrap_or(1.0),
            ]
        };
        let axis = |(at, (scale, to))| Axis {
            index: indices[at],
            from: from[at],
            to,
            scale,
            region: bounds(at),
        };
        Ok(targets.into_iter().enumerate().map(axis).collect())
    }

    /// The position in the input of element `at` of the result. It is `f32` so that ties fall as in ONNX Runtime.
    fn source(&self, axis: &Axis, at: usize) -> f32 {
        let (at, from, to, [start, end]) =
            (at as f32, axis.from as f32, axis.to as f32, axis.region);
        let half_pixel = (at + 0.5) / axis.scale - 0.5;
        match self.mapping {
            Mapping::AlignCorners | Mapping::PytorchHalfPixel if axis.to == 1 => 0.0,
            Mapping::HalfPixel | Mapping::PytorchHalfPixel => half_pixel,
            Mapping::HalfPixelSymmetric => {
                from / 2.0 * (1.0 - to / (axis.scale * from)) + half_pixel
            }
            Mapping::AlignCorners => at * (from - 1.0) / (to - 1.0),
            Mapping::Asymmetric => at / axis.scale,
            Mapping::TfHalfPixel => (at + 0.5) / axis.scale,
            Mapping::CropAndResize if axis.to == 1 => 0.5 * (start + end) * (from - 1.0),
            Mapping::CropAndResize => {
                start * (from - 1.0) + at * (end - start) * (from - 1.0) / (to - 1.0)
            }
        }
    }

    fn along(&self, cx: Context<'_>, x: Array, axis: &Axis) -> anyhow::Result<Array> {
        if axis.from == axis.to && (axis.scale == 1.0 || axis.to == 0) && axis.region == [0.0, 1.0]
        {
            return Ok(x);
        }
        ensure!(axis.from > 0, "axis {} of {x} has no elements to resize", axis.index);
        let (ty, rank, last) = (x.ty(), x.rank(), axis.from as i64 - 1);
        let y = if self.filter == Filter::Nearest {
            let nearest = Array::from_fn(cx, &[axis.to], |at| {
                ((self.round)(self.source(axis, at), axis.scale) as i64).clamp(0, last)
            })?;
            take(cx, x, axis.index, nearest)?
        } else {
            let (indices, weights) = self.taps(cx, axis)?;
            let (x, weights) = (x.contiguous(cx)?, weights.converted_to(cx, ty)?);
            with_float!(ty, T => weigh::<T>(cx, &x, axis.index, &indices, &weights))?
        };
        if self.mapping != Mapping::CropAndResize {
            return Ok(y);
        }
        let is_inside = Array::from_fn(cx, &[axis.to], |at| {
            u8::from((0.0..=last as f32).contains(&self.source(axis, at)))
        })?;
        select(
            cx,
            is_inside.with_trailing_axes(rank - axis.index),
            y,
            Array::scalar(cx, ty, self.outside.into())?,
        )
    }

    /// For each element of the result, a row of the indices that it draws on, and one of their weights.
    fn taps(&self, cx: Context<'_>, axis: &Axis) -> anyhow::Result<(Array, Array)> {
        // To shrink without aliasing, the filter is stretched over all the elements that one stands for.
        let squeeze =
            if self.antialiases && axis.to > 0 { f64::from(axis.scale.min(1.0)) } else { 1.0 };
        let reach =
            ((if self.filter == Filter::Cubic { 2.0 } else { 1.0 }) / squeeze).ceil() as usize;
        let count = reach.saturating_mul(2);
        let (mut indices, mut weights) = (
            Array::new(cx, Type::I64, &[axis.to, count])?,
            Array::new(cx, Type::F64, &[axis.to, count])?,
        );
        let rows = indices
            .elements_mut::<i64>()?
            .chunks_mut(count)
            .zip(weights.elements_mut::<f64>()?.chunks_mut(count));
        for (at, (indices, weights)) in rows.enumerate() {
            let source = f64::from(self.source(axis, at)).clamp(-1e15, 1e15);
            for (index, (kept, weight)) in (source.floor() as i64 + 1 - reach as i64..)
                .zip(indices.iter_mut().zip(&mut *weights))
            {
                *kept = index.clamp(0, axis.from as i64 - 1);
                let is_left_out = self.excludes_outside && *kept != index;
                *weight = if is_left_out {
                    0.0
                } else {
                    self.weight((index as f64 - source).abs() * squeeze)
                };
            }
            let total: f64 = weights.iter().sum();
            weights.iter_mut().for_each(|weight| *weight /= total);
        }
        Ok((indices, weights))
    }

    fn weight(&self, distance: f64) -> f64 {
        let a = f64::from(self.cubic_coefficient);
        match (self.filter, distance) {
            (Filter::Cubic, ..=1.0) => {
                ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0
            }
            (Filter::Cubic, ..2.0) => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
            (Filter::Cubic, _) => 0.0,
            _ => (1.0 - distance).max(0.0),
        }
    }
}

/// Replaces `axis` of the contiguous `x` with a weighted sum for each row of `indices` and `weights`.
fn weigh<T: Number>(
    cx: Context<'_>,
    x: &Array,
    axis: usize,
    indices: &Array,
    weights: &Array,
) -> anyhow::Result<Array> {
    let ([to, count], mut shape) = (indices.dims()?, Shape::from(x.shape()));
    let (from, width) =
        (std::mem::replace(&mut shape[axis], to), shape[axis + 1..].iter().product());
    let mut y = Array::new(cx, x.ty(), &shape)?;
    let (x, indices, weights) =
        (x.elements::<T>()?, indices.elements::<i64>()?, weights.elements::<T>()?);
    in_parallel(y.elements_mut::<T>()?, to * width, &|start, block| {
        for (input, output) in
            x[start / to * from..].chunks(from * width).zip(block.chunks_mut(to * width))
        {
            for (sums, (indices, weights)) in
                output.chunks_mut(width).zip(indices.chunks(count).zip(weights.chunks(count)))
            {
                let taps = indices.iter().zip(weights);
                if let [sum] = sums {
                    *sum = taps.fold(T::ZERO, |sum, (&index, weight)| {
                        sum.plus(weight.times(input[index as usize]))
                    });
                    continue;
                }
                sums.fill(T::ZERO);
                for (&index, weight) in taps {
                    sums.iter_mut()
                        .zip(&input[index as usize * width..])
                        .for_each(|(sum, &x)| *sum = sum.plus(weight.times(x)));
                }
            }
        }
    });
    Ok(y)
}

/// The points that `transforms` move the pixels of images of shape `size` to, where an image spans -1 to 1.
fn affine_grid(
    cx: Context<'_>,
    transforms: Array,
    size: &[usize],
    aligns_corners: bool,
) -> anyhow::Result<Array> {
    let (axes, ty) = (size.get(2..).unwrap_or_default(), transforms.ty());
    ensure!(
        !axes.is_empty() && transforms.shape() == [size[0], axes.len(), axes.len() + 1],
        "{transforms} does not fit {size:?}"
    );
    let column = [axes, &[1]].concat();
    let mut coordinates = Vec::new();
    for (axis, &extent) in axes.iter().enumerate().rev() {
        let position = |at: usize| match (at as f64, extent as f64) {
            _ if aligns_corners && extent == 1 => -1.0,
            (at, extent) if aligns_corners => 2.0 * at / (extent - 1.0) - 1.0,
            (at, extent) => (2.0 * at + 1.0) / extent - 1.0,
        };
        let positions = Array::from_fn(cx, &[extent], position)?.converted_to(cx, ty)?;
        coordinates.push(positions.with_trailing_axes(column.len() - axis).broadcast(&column)?);
    }
    coordinates.push(Array::full(cx, ty, &column, 1.0)?);
    let points =
        concat(cx, &coordinates, -1)?.reshaped(cx, &[axes.iter().product(), axes.len() + 1])?;
    matmul(cx, points, transforms.transposed())?
        .reshaped(cx, &[&size[..1], axes, &[axes.len()]].concat())
}
