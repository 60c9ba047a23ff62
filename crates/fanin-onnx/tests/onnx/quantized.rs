//! Operators on 8-bit integers. Their sums are exact on whichever kernel this processor has.

use fanin::{Element, Spec, Tensor};
use fanin_onnx::test::ModelBuilder;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::*;

/// Bytes of which one in `rarity` is at an end of its range, and the rest near the middle.
fn bytes(rng: &mut StdRng, len: usize, rarity: u32) -> Vec<u8> {
    let mut byte = || {
        if rng.random_ratio(1, rarity) {
            255 * rng.random_range(0..2)
        } else {
            rng.random_range(120..136)
        }
    };
    (0..len).map(|_| byte()).collect()
}

/// The same numbers as `u8`, or 128 lower as `i8`.
fn typed(shape: &[usize], bytes: &[u8], is_signed: bool) -> Tensor {
    fn of<T: Element>(shape: &[usize], bytes: &[u8], convert: fn(u8) -> T) -> Tensor {
        tensor(shape, bytes.iter().copied().map(convert).collect::<Vec<_>>())
    }
    if is_signed {
        of(shape, bytes, |byte| (byte ^ 0x80).cast_signed())
    } else {
        of(shape, bytes, |byte| byte)
    }
}

#[tokio::test]
async fn a_product_of_bytes_is_exact() {
    let mut rng = StdRng::seed_from_u64(15);
    for case in 0..48 {
        let (rows, depth, columns) =
            (rng.random_range(1..20), [2, 7, 64, 1100][case % 4], rng.random_range(1..70));
        let (a, b) = (
            bytes(&mut rng, rows * depth, 1),
            bytes(&mut rng, depth * columns, [1, 300, u32::MAX][case % 3]),
        );
        let (a_zero, b_zeros, is_signed): (u8, _, [bool; 2]) =
            (rng.random(), bytes(&mut rng, columns, 2), rng.random());
        let term = |row, column, step| {
            let (a, b): (u8, u8) = (a[row * depth + step], b[step * columns + column]);
            (i32::from(a) - i32::from(a_zero)) * (i32::from(b) - i32::from(b_zeros[column]))
        };
        let sums = (0..rows * columns)
            .map(|at| (0..depth).map(|step| term(at / columns, at % columns, step)).sum::<i32>());
        let expected = tensor([rows, columns], sums.collect::<Vec<_>>());

        let (a, b) =
            (typed(&[rows, depth], &a, is_signed[0]), typed(&[depth, columns], &b, is_signed[1]));
        let zeros = ModelBuilder::new().constant("a_zero", typed(&[], &[a_zero], is_signed[0]));
        let zeros = zeros.constant("b_zeros", typed(&[columns], &b_zeros, is_signed[1]));
        let packed = zeros.clone().constant("b", b.clone()).operator(
            "MatMulInteger",
            ["x", "b", "a_zero", "b_zeros"],
            "y",
        );
        assert_gives(packed, a.clone(), expected.clone()).await;
        let given =
            zeros.constant("a", a).operator("MatMulInteger", ["a", "x", "a_zero", "b_zeros"], "y");
        assert_gives(given, b, expected).await;
    }
}

#[tokio::test]
async fn a_convolution_of_bytes_is_exact_and_pads_with_the_zero_point() {
    for (groups, each) in [(1, 4), (4, 1), (2, 300)] {
        let channels = groups * each;
        let model = ModelBuilder::new()
            .constant("w", tensor([groups, each, 2], vec![250_u8; channels * 2]))
            .constant("zero", Tensor::scalar(5_u8))
            .operator("ConvInteger", ["x", "w", "zero"], "y")
            .int("group", groups as i64)
            .ints("pads", &[1, 0]);
        let one_column = 250 * 250 * each as i32;
        let expected = tensor([1, groups, 2], [one_column, 2 * one_column].repeat(groups));
        assert_gives(model, tensor([1, channels, 2], vec![255_u8; channels * 2]), expected).await;
    }
}

#[tokio::test]
async fn quantising_saturates_at_both_ends_and_rounds_ties_to_even() {
    let x = [3e9, f32::INFINITY, -3e9, 0.5, 1.5].repeat(16);
    let model =
        ModelBuilder::new().weight("scale", [], &[1.0]).constant("zero", Tensor::scalar(3_u8));
    let model = model.operator("QuantizeLinear", ["x", "scale", "zero"], "y");
    assert_gives(model, x, [255_u8, 255, 0, 3, 5].repeat(16)).await;
}

#[tokio::test]
async fn a_scale_for_each_channel_is_along_the_second_axis_by_default() {
    let model = ModelBuilder::new().weight("scales", [2], &[1.0, 2.0]).operator(
        "QuantizeLinear",
        ["x", "scales"],
        "y",
    );
    assert_gives(model, floats([1, 2, 2], &[4.0; 4]), tensor([1, 2, 2], [4_u8, 4, 2, 2])).await;
}

#[tokio::test]
async fn zeros_are_quantised_with_a_scale_of_one() {
    let model = ModelBuilder::new()
        .operator("DynamicQuantizeLinear", ["x"], "q")
        .and_output("y")
        .and_output("zero");
    assert_gives(model, [0.0_f32; 3], Tensor::scalar(1.0_f32)).await;
}

#[tokio::test]
async fn a_quantised_convolution_adds_its_bias_before_it_rounds() {
    let inputs = ["x", "half", "zero", "w", "half", "zero", "half", "zero", "bias"];
    let model = ModelBuilder::new()
        .weight("half", [], &[0.5])
        .constant("zero", Tensor::scalar(10_u8))
        .constant("w", tensor([1, 1, 1], [13_u8]))
        .constant("bias", [1_i32])
        .operator("QLinearConv", inputs, "y");
    assert_gives(model, tensor([1, 1, 3], [0_u8, 13, 255]), tensor([1, 1, 3], [0_u8, 15, 255]))
        .await;
}

#[tokio::test]
async fn rows_of_a_table_of_four_bit_numbers_are_gathered() {
    let model = ModelBuilder::new()
        .constant("table", tensor([2, 8], [[0x88_u8; 8], [0xa7; 8]].concat()))
        .weight("scales", [2, 1], &[1.0, 0.5])
        .operator("com.microsoft.GatherBlockQuantized", ["table", "x", "scales"], "y")
        .int("block_size", 16);
    let plan = load(model.input("x", Spec::i64()).output("y", Spec::f32())).await;
    assert_eq!(apply(&plan, [1_i64]).await.unwrap(), floats([1, 16], &[-0.5, 1.0].repeat(8)));
}
