//! Do two sentences mean the same? The int8 model decides, and the f32 one runs only for a close call.
//!
//! ```sh
//! cargo run --release --example cascade -- "How do I stop a run?" "Can a run be cancelled?"
//! ```

use std::io::Write;
use std::path::PathBuf;

use clap::Parser;
use fanin::{Executor, Graph, Program, Request, Spec, Tensor, Value};
use fanin_examples::minilm::MiniLm;

/// Tell whether two sentences mean the same.
#[derive(Parser)]
struct Args {
    /// The two sentences.
    #[arg(num_args = 2, required = true)]
    sentence: Vec<String>,
    /// The cosine from which they count as the same.
    #[arg(long, default_value_t = 0.7)]
    threshold: f32,
    /// How near the threshold the int8 model's cosine must be for the f32 model to run.
    #[arg(long, default_value_t = 0.05)]
    margin: f32,
    /// A folder with tokenizer.json, model.onnx and model_quantized.onnx, in place of the download.
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
}

/// From the two texts in `pair` to their `cosine`. Both models go from `text` to `embedding`.
fn cascade(rough: &Graph, exact: &Graph, threshold: f32, margin: f32) -> fanin::Result<Graph> {
    let mut graph = Graph::builder("cascade");
    let pair = graph.input("pair", Spec::bytes().dim(2));

    let int8 = graph.node("int8", Program::graph(rough)).input(pair).output();
    let estimate = cosine(&mut graph, "estimate", int8);
    let is_close = graph.task("is close", estimate, async move |estimate: f32, _| {
        Ok((estimate - threshold).abs() <= margin)
    });
    let f32 = graph.node("f32", Program::graph(exact)).when(is_close).input(pair).output();
    // Skipped too when `f32` is.
    let checked = cosine(&mut graph, "checked", f32);

    let best = graph.first_present("best", [checked, estimate]);
    graph.output("cosine", best);
    graph.output("was checked", is_close);
    graph.build()
}

fn cosine(graph: &mut fanin::GraphBuilder, name: &str, unit_vectors: Value) -> Value<f32> {
    graph.task(name, unit_vectors, async |vectors: Tensor, _| {
        let (first, second) = vectors.as_slice::<f32>()?.split_at(vectors.len() / 2);
        Ok(first.iter().zip(second).map(|(a, b)| a * b).sum())
    })
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Args { sentence, threshold, margin, model } = Args::parse();
    let rough = MiniLm::find_int8(model.as_deref()).await?.graph()?;
    let exact = MiniLm::find(model.as_deref()).await?.graph()?;
    let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
    let plan = executor.load(&cascade(&rough, &exact, threshold, margin)?).await?;

    let mut outputs = plan.run(Request::new().input("pair", sentence)).await?;
    let cosine: f32 = outputs.take("cosine")?;
    let verdict = if cosine >= threshold { "the same" } else { "different" };
    let judge = if outputs.take("was checked")? { "f32" } else { "int8" };
    writeln!(std::io::stdout(), "{verdict}: cosine {cosine:.3}, by the {judge} model")?;
    executor.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn the_exact_model_runs_only_for_a_close_call() -> anyhow::Result<()> {
    let model = |name: &str| {
        let mut graph = Graph::builder(name);
        let text = graph.input("text", Spec::bytes().dim("batch"));
        let embedding =
            graph.node(name, Program::new("a model", ())).on("mock").input(text).output();
        graph.output("embedding", embedding);
        graph.build()
    };
    let mock = fanin::test::MockDevice::new();
    let answer = |name, cosine: f32| {
        mock.node(name).reply(move |_| Ok(Tensor::new([2, 1], vec![1.0, cosine])?));
    };
    let executor = Executor::builder().device("mock", mock.clone()).build()?;
    let plan = executor.load(&cascade(&model("rough")?, &model("exact")?, 0.7, 0.05)?).await?;

    answer("exact", 0.69);
    for (estimate, expected) in [(0.2, 0.2), (0.72, 0.69), (0.9, 0.9)] {
        answer("rough", estimate);
        let outputs = plan.run(Request::new().input("pair", ["a", "b"])).await?;
        assert_eq!(*outputs.get::<f32>("cosine")?, expected);
    }
    assert_eq!(mock.called_nodes(), ["rough", "rough", "exact", "rough"]);
    Ok(())
}
