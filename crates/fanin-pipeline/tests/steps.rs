//! The ready-made steps, each as a graph of one node.

use fanin::{ErrorKind, Executor, Graph, Port, Program, Request, Spec, Tensor};
use fanin_pipeline::steps;
use serde_json::json;

async fn apply(
    step: &Program,
    inputs: impl IntoIterator<Item = Tensor>,
) -> fanin::Result<Vec<Tensor>> {
    let signature = step.signature().unwrap();
    let mut graph = Graph::builder("test");
    let wired: Vec<_> =
        signature.inputs().iter().map(|port| graph.input(port.name(), Spec::any())).collect();
    let node = graph.node("step", step.clone()).inputs(wired.clone());
    let wanted = node.output_list(signature.outputs().iter().map(Port::name));

    let request = wired
        .into_iter()
        .zip(inputs)
        .fold(Request::new(), |all, (key, input)| all.input(key, input));
    let plan = Executor::builder().build()?.load(&graph.build()?).await?;
    let mut outputs = plan.run(wanted.iter().copied().fold(request, Request::output)).await?;
    wanted.into_iter().map(|output| outputs.take(output)).collect()
}

fn tensor<T: fanin::Element, const N: usize>(shape: [usize; N], elements: &[T]) -> Tensor {
    Tensor::new(shape, elements.to_vec()).unwrap()
}

#[tokio::test]
async fn mean_pool_ignores_masked_tokens_whatever_they_hold() {
    let hidden =
        tensor([3, 2, 2], &[1.0, 2.0, 3.0, 6.0, 5.0, 7.0, f32::NAN, 9.0, 1.0, 1.0, 1.0, 1.0]);
    let mask = tensor([3, 2], &[1_i64, 1, 1, 0, 0, 0]);
    let means = apply(&steps::mean_pool(), [hidden.clone(), mask]).await.unwrap();
    assert_eq!(means, [tensor([3, 2], &[2.0_f32, 4.0, 5.0, 7.0, 0.0, 0.0])]);

    let no_tokens = [tensor::<f32, 3>([1, 0, 2], &[]), tensor::<i64, 2>([1, 0], &[])];
    assert_eq!(
        apply(&steps::mean_pool(), no_tokens).await.unwrap(),
        [tensor([1, 2], &[0.0_f32; 2])]
    );
    let error =
        apply(&steps::mean_pool(), [hidden, tensor([3, 1], &[1_i64; 3])]).await.unwrap_err();
    assert!(error.to_string().contains(r#"tokens = 2 as in "hidden", got i64[3, 1]"#), "{error}");
}

#[tokio::test]
async fn normalize_handles_zero_huge_and_tiny_vectors() {
    let vectors = tensor([4, 2], &[3.0_f32, 4.0, 0.0, 0.0, f32::MAX, 0.0, 0.0, -1e-40]);
    let unit = apply(&steps::normalize(), [vectors]).await.unwrap();
    assert_eq!(unit, [tensor([4, 2], &[0.6_f32, 0.8, 0.0, 0.0, 1.0, 0.0, 0.0, -1.0])]);
    let error = apply(&steps::normalize(), [Tensor::scalar(1.0_f32)]).await.unwrap_err();
    assert!(error.to_string().ends_with("expected vectors, got a scalar"), "{error}");
}

/// A tokenizer of three words that asks for padding to eight tokens and cuts off at three.
fn tokenizer(pad_on: &str) -> Program {
    let description = json!({
        "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 8}, "direction": pad_on, "pad_id": 9, "pad_type_id": 0, "pad_token": "_",
        },
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "red": 1, "fox": 2}, "unk_token": "?"},
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, description.to_string()).unwrap();
    steps::tokenize(&file).unwrap()
}

#[tokio::test]
async fn tokenize_pads_to_the_longest_row_on_the_files_side() {
    let texts = || [Tensor::from(["red fox ran far", "fox"])];
    let rows = |elements: [i64; 6]| tensor([2, 3], &elements);
    let right = [rows([1, 2, 0, 2, 9, 9]), rows([1, 1, 1, 1, 0, 0]), rows([0; 6])];
    assert_eq!(apply(&tokenizer("Right"), texts()).await.unwrap(), right);
    let left = [rows([1, 2, 0, 9, 9, 2]), rows([1, 1, 1, 0, 0, 1]), rows([0; 6])];
    assert_eq!(apply(&tokenizer("Left"), texts()).await.unwrap(), left);
}

#[tokio::test]
async fn tokenize_takes_empty_input_and_names_bad_input() {
    let step = tokenizer("Right");
    assert_eq!(apply(&step, [Vec::<String>::new().into()]).await.unwrap()[0].shape(), [0, 0]);
    assert_eq!(apply(&step, [[""].into()]).await.unwrap()[0].shape(), [1, 0]);

    let error = apply(&step, [[vec![0xff_u8]].into()]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains(r#"input "text": string 0 is not UTF-8"#), "{error}");
    let missing = steps::tokenize("absent.json").unwrap_err().to_string();
    assert!(missing.starts_with("absent.json: cannot read a tokenizer"), "{missing}");
}

#[tokio::test]
async fn softmax_survives_large_scores_and_masked_ones() {
    let scores = tensor([2, 2], &[1e4, 1e4, f32::NEG_INFINITY, -1e4]);
    let probabilities = apply(&steps::softmax(), [scores]).await.unwrap();
    assert_eq!(probabilities, [tensor([2, 2], &[0.5_f32, 0.5, 0.0, 1.0])]);
    let error = apply(&steps::softmax(), [Tensor::scalar(1.0_f32)]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn top_k_puts_ties_in_order_and_nan_last() {
    let scores = tensor([2, 4], &[1.0, f32::NAN, 3.0, 3.0, -0.0, 0.0, -1.0, 2.0]);
    let best = apply(&steps::top_k(3), [scores.clone()]).await.unwrap();
    let values = tensor([2, 3], &[3.0_f32, 3.0, 1.0, 2.0, 0.0, 0.0]);
    assert_eq!(best, [values, tensor([2, 3], &[2_i64, 3, 0, 3, 0, 1])]);
    let error = apply(&steps::top_k(5), [scores]).await.unwrap_err();
    assert!(error.to_string().ends_with("cannot take the best 5 of f32[2, 4]"), "{error}");
}
