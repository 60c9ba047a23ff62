//! The tokenizer as a node.

use fanin::{ErrorKind, Executor, Graph, Port, Program, Request, Spec, Tensor};
use fanin_models::tokenizer::{Side, TokenizerBuilder};
use serde_json::json;

use crate::support::{builder, like_bert, words};

fn bert() -> TokenizerBuilder {
    builder(&words(like_bert()), &json!({}))
}

async fn apply(step: Program, inputs: &[&[&str]]) -> fanin::Result<Vec<Tensor>> {
    let signature = step.signature().unwrap().clone();
    let mut graph = Graph::builder("test");
    let ports = signature.inputs().iter();
    let wired: Vec<_> = ports.map(|port| graph.input(port.name(), Spec::any())).collect();
    let node = graph.node("step", step).inputs(wired.clone());
    let wanted = node.output_list(signature.outputs().iter().map(Port::name));

    let mut request = wanted.iter().copied().fold(Request::new(), Request::output);
    for (key, texts) in wired.into_iter().zip(inputs) {
        request = request.input(key, texts.to_vec());
    }
    let plan = Executor::builder().build()?.load(&graph.build()?).await?;
    let mut outputs = plan.run(request).await?;
    wanted.into_iter().map(|output| outputs.take(output)).collect()
}

fn rows<const N: usize>(rows: [[i64; N]; 2]) -> Tensor {
    Tensor::new([2, N], rows.concat()).unwrap()
}

#[tokio::test]
async fn rows_are_padded_with_the_pad_token_to_the_longest_or_to_a_given_length() {
    let pad = async |builder: TokenizerBuilder| {
        apply(builder.build().unwrap().program(), &[&["red", "red boat"]]).await.unwrap()
    };
    let (ids, mask) = (rows([[0, 4, 2, 1], [0, 4, 5, 2]]), rows([[1, 1, 1, 0], [1; 4]]));
    assert_eq!(pad(bert()).await, [ids, mask, rows([[0; 4]; 2])]);
    assert_eq!(pad(bert().pad_to(5)).await[0], rows([[0, 4, 2, 1, 1], [0, 4, 5, 2, 1]]));
    assert_eq!(pad(bert().pad_to(3)).await[0], rows([[0, 4, 2]; 2]));
    let left = bert().pad_side(Side::Left).pad_token("<unk>");
    assert_eq!(pad(left).await[0], rows([[3, 0, 4, 2], [0, 4, 5, 2]]));
}

#[tokio::test]
async fn pairs_have_token_types_and_offsets_into_their_own_texts() {
    let step = bert().max_length(6).offsets(true).build().unwrap().pair_program();
    let outputs = apply(step.clone(), &[&["é", ""], &["boat red red", "é"]]).await.unwrap();
    let offsets = [[0_i64, 0, 0, 2, 0, 0, 0, 4, 5, 8, 0, 0], [0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0]];
    let expected = [
        rows([[0, 6, 2, 5, 4, 2], [0, 2, 6, 2, 1, 1]]),
        rows([[1; 6], [1, 1, 1, 1, 0, 0]]),
        rows([[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 0, 0]]),
        rows(offsets).reshape([2, 6, 2]).unwrap(),
    ];
    assert_eq!(outputs, expected);
    let error = apply(step, &[&["red"], &["red", "boat"]]).await.unwrap_err();
    assert!(error.to_string().contains("text_pair"), "{error}");
}

#[tokio::test]
async fn a_long_text_that_may_not_be_cut_is_refused_with_both_lengths() {
    let tokenizer = bert().max_length(4).truncate(false).build().unwrap();
    let error = apply(tokenizer.program(), &[&["red boat", "red red red"]]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(
        error.to_string().contains("row 1: the text has 5 tokens, and the limit is 4"),
        "{error}"
    );

    let error = tokenizer.encode_pair("red", "boat").unwrap_err().to_string();
    assert!(error.starts_with("the pair has 5 tokens, and the limit is 4"), "{error}");
    let error = tokenizer.encode(&"red ".repeat(10_000_000)).unwrap_err().to_string();
    assert!(error.starts_with("the text has at least "), "{error}");
}

#[tokio::test]
async fn a_text_that_is_not_cut_counts_against_the_memory_budget() {
    let mut graph = Graph::builder("test");
    let text = graph.input("text", Spec::any());
    let [ids] =
        graph.node("step", bert().build().unwrap().program()).input(text).outputs(["input_ids"]);
    graph.output("ids", ids);
    let executor = Executor::builder().memory(8 << 20).build().unwrap();
    let plan = executor.load(&graph.build().unwrap()).await.unwrap();
    let run = |words| plan.run(Request::new().input(text, [&*"red ".repeat(words)]));
    assert_eq!(run(200_000).await.unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(run(1000).await.unwrap().tensor(ids).unwrap().shape(), [1, 1002]);
}
