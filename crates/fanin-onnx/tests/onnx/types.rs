//! Each element type is computed with its own range and precision.

use fanin::{ErrorKind, Spec, Tensor, bf16, f16};
use fanin_onnx::test::ModelBuilder;

use crate::support::*;

fn with(operator: &str, constant: impl Into<Tensor>) -> ModelBuilder {
    ModelBuilder::new().constant("k", constant).operator(operator, ["x", "k"], "y")
}

#[tokio::test]
async fn i64_has_all_its_bits() {
    const WIDE: i64 = (1 << 53) + 1;
    assert_gives(with("Mul", [1000_i64]), [3_000_000_i64], [3_000_000_000_i64]).await;
    assert_gives(with("Add", [WIDE]), [2_i64], [WIDE + 2]).await;
    assert_gives(with("Mod", [1_000_000_007_i64]), [-WIDE], [(-WIDE).rem_euclid(1_000_000_007)])
        .await;
    assert_gives(with("Pow", [39_i64]), [3_i64], [3_i64.pow(39)]).await;
    assert_gives(with("Equal", [WIDE - 1]), [WIDE, WIDE - 1], [false, true]).await;
    assert_gives(with("MatMul", tensor([2, 1], [WIDE, 1])), [1_i64, 1], [WIDE + 1]).await;
    assert_gives(with("CumSum", Tensor::scalar(0_i64)), [WIDE, 1], [WIDE, WIDE + 1]).await;
    assert_gives(on_x("ReduceSum"), [i64::from(i32::MAX); 2], [2 * i64::from(i32::MAX)]).await;
    assert_gives(on_x("Cast").int("to", 7), [1e12_f32], [999_999_995_904_i64]).await;
}

#[tokio::test]
async fn a_table_of_wide_integers_is_read_whole_from_disk() {
    let table: Vec<_> = (0..1000).map(|index| index << 40).collect();
    let model =
        ModelBuilder::new().int_weight("w", [1000], &table).operator("Gather", ["w", "x"], "y");
    assert_gives(model, [-1_i64], [999_i64 << 40]).await;
}

#[tokio::test]
async fn f64_has_all_its_digits() {
    assert_gives(with("Sub", [1_700_000_000.0_f64]), [1_700_000_060.0_f64], [60.0_f64]).await;
    assert_gives(
        with("MatMul", tensor([2, 1], [1e300_f64, -1e300])),
        [3.0_f64, 1.0],
        [3.0 * 1e300 - 1e300_f64],
    )
    .await;
    assert_gives(on_x("Sqrt"), [2.0_f64], [std::f64::consts::SQRT_2]).await;
}

#[tokio::test]
async fn a_cast_to_16_bits_rounds() {
    let through = |to| {
        ModelBuilder::new()
            .operator("Cast", ["x"], "half")
            .int("to", to)
            .operator("Cast", ["half"], "y")
            .int("to", 6)
    };
    assert_gives(through(10), [2049.0_f32, 2051.0], [2048_i32, 2052]).await;
    assert_gives(through(16), [257.0_f32, 259.0], [256_i32, 260]).await;
    assert_gives(with("Add", [f16::ONE]), [f16::MAX, f16::ONE], [f16::MAX, f16::from_f32(2.0)])
        .await;
    assert_gives(with("Mul", [bf16::NEG_ONE]), [bf16::MAX], [bf16::MIN]).await;
}

#[tokio::test]
async fn narrow_and_unsigned_integers_keep_their_own_rules() {
    assert_gives(with("Add", [200_u8]), [100_u8], [44_u8]).await;
    assert_gives(with("Greater", [1_u64]), [u64::MAX], [true]).await;
    assert_gives(with("Div", [2_u32]), [u32::MAX], [u32::MAX / 2]).await;
    assert_gives(with("BitwiseAnd", [0x0ff0_u16]).opset(18), [0xffff_u16], [0x0ff0_u16]).await;
    assert_gives(on_x("BitwiseNot").opset(18), [0_i16, 5], [-1_i16, -6]).await;
    assert_gives(with("BitShift", [63_u64]).text("direction", "RIGHT"), [u64::MAX], [1_u64]).await;
}

#[tokio::test]
async fn an_integer_division_by_zero_is_invalid_input() {
    let model = ModelBuilder::new().input("x", Spec::i64()).operator("Div", ["x", "x"], "y");
    let plan = load(model.output("y", Spec::i64())).await;
    assert_eq!(apply(&plan, [0_i64]).await.unwrap_err().kind(), ErrorKind::InvalidInput);
}
