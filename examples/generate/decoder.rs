//! A decoder in the form that Hugging Face's Optimum exports, as a sequence of runs.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use fanin::{Dim, Executor, Graph, Plan, Port, Request, Sequence, Spec, Tensor, TensorMut};
use fanin_onnx::Model;
use futures::Stream;
use serde::Deserialize;

const FILES: [&str; 4] = [
    "model.onnx",
    "decoder_model_merged.onnx",
    "onnx/model.onnx",
    "onnx/decoder_model_merged.onnx",
];
const PAST: &str = "past_key_values";

pub struct Decoder {
    plan: Plan,
    inputs: Vec<(String, Input)>,
    config: Config,
}

enum Input {
    Tokens,
    Mask,
    Positions,
    HasPast,
    /// `empty` in the first step, and then the step before's output `present`.
    Past {
        empty: Tensor,
        present: String,
    },
}

#[derive(Deserialize)]
struct Config {
    /// One token, a list, or nothing.
    #[serde(default)]
    eos_token_id: serde_json::Value,
    n_positions: Option<usize>,
    max_position_embeddings: Option<usize>,
}

/// One text, between two steps.
struct Progress {
    sequence: Sequence,
    /// The tokens that are not yet in the cache.
    fresh: Vec<u32>,
    cached: usize,
    last: Option<fanin::Outputs>,
}

impl Decoder {
    /// Loads the export in `folder` on the device called `onnx`.
    pub async fn load(executor: &Executor, folder: &Path) -> anyhow::Result<Self> {
        let path = folder.join("config.json");
        let config = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
        let config = config().with_context(|| format!("cannot read {}", path.display()))?;
        let path = FILES.iter().map(|file| folder.join(file)).find(|path| path.exists());
        let path = path.with_context(|| format!("{} has none of {FILES:?}", folder.display()))?;

        let model = Model::read(&path)?;
        let loading = async {
            let ports = model.signature().inputs().iter();
            let inputs = ports.map(|port| Ok((port.name().to_owned(), Input::of(port)?)));
            let inputs = inputs.collect::<anyhow::Result<Vec<_>>>()?;
            let has_cache = inputs.iter().any(|(name, _)| name.starts_with(PAST));
            ensure!(has_cache, "it has no cache: export it for `text-generation-with-past`");
            Ok(Self { plan: executor.load(&graph(&model)?).await?, inputs, config })
        };
        loading.await.with_context(|| format!("cannot decode with {}", path.display()))
    }

    /// Waits for admission, and then computes a token each time that the stream is polled, until the
    /// model ends the text or has no more positions. Dropping the stream stops it.
    pub async fn generate(
        &self,
        prompt: Vec<u32>,
        terms: Request,
    ) -> anyhow::Result<impl Stream<Item = anyhow::Result<u32>>> {
        let Config { n_positions, max_position_embeddings, .. } = self.config;
        let (length, room) = (prompt.len(), n_positions.or(max_position_embeddings));
        let room = room.unwrap_or(usize::MAX);
        ensure!(length > 0, "the prompt is empty");
        ensure!(length <= room, "the prompt has {length} tokens, and the model takes {room}");

        let sequence = self.plan.sequence(terms).await?;
        let start = Progress { sequence, fresh: prompt, cached: 0, last: None };
        Ok(futures::stream::try_unfold(start, move |mut progress| async move {
            if progress.cached >= room {
                return Ok(None);
            }
            let token = self.step(&mut progress).await?;
            Ok((!self.ends_text(token)).then_some((token, progress)))
        }))
    }

    async fn step(&self, progress: &mut Progress) -> anyhow::Result<u32> {
        let Progress { sequence, fresh, cached, last } = progress;
        let row = |values: Vec<i64>| Tensor::new([1, values.len()], values);
        let length = *cached + fresh.len();
        let mut request = Request::new().leave_on_device();
        for (name, input) in &self.inputs {
            let tensor = match (input, &mut *last) {
                (Input::Tokens, _) => row(fresh.iter().map(|&token| token.into()).collect())?,
                (Input::Mask, _) => row(vec![1; length])?,
                (Input::Positions, _) => row((*cached as i64..length as i64).collect())?,
                (Input::HasPast, _) => [*cached > 0].into(),
                (Input::Past { empty, .. }, None) => empty.clone(),
                (Input::Past { present, .. }, Some(last)) => last.take(present.as_str())?,
            };
            request = request.input(name.as_str(), tensor);
        }
        let token = last.insert(sequence.run(request).await?).take("token")?;
        (*fresh, *cached) = (vec![token], length);
        Ok(token)
    }

    fn ends_text(&self, token: u32) -> bool {
        let ends = &self.config.eos_token_id;
        *ends == token || ends.as_array().is_some_and(|ends| ends.contains(&token.into()))
    }
}

impl Input {
    fn of(port: &Port) -> anyhow::Result<Self> {
        let name = port.name();
        let Some(layer) = name.strip_prefix(PAST) else {
            return Ok(match name {
                "input_ids" => Self::Tokens,
                "attention_mask" => Self::Mask,
                "position_ids" => Self::Positions,
                "use_cache_branch" => Self::HasPast,
                _ => bail!("input {name:?} is not one of a plain decoder"),
            });
        };
        let spec = port.ty().spec();
        let (Some(dtype), Some(&[_, Dim::Fixed(heads), _, Dim::Fixed(width)])) =
            (spec.and_then(Spec::dtype), spec.and_then(Spec::dims))
        else {
            bail!("input {name:?} is {}, without a number of heads and their width", port.ty());
        };
        let empty = TensorMut::zeros(dtype, [1, heads, 0, width])?.freeze();
        Ok(Self::Past { empty, present: format!("present{layer}") })
    }
}

/// The model's inputs and its cache, and the likeliest `token` in place of its logits.
fn graph(model: &Model) -> anyhow::Result<Graph> {
    let (mut graph, signature) = (Graph::builder("decode"), model.signature());
    let inputs = signature.inputs().iter().map(|port| graph.input(port.name(), Spec::any()));
    let inputs: Vec<_> = inputs.collect();
    let names = signature.outputs().iter().map(Port::name).filter(|it| it.starts_with("present"));
    let node = graph.node("model", model.program()).on("onnx").inputs(inputs);
    let outputs = node.output_list(["logits"].into_iter().chain(names.clone()));
    names.zip(&outputs[1..]).for_each(|(name, &cache)| graph.output(name, cache));

    let token = graph.blocking("pick", outputs[0], |logits: Tensor, _| {
        let [_, _, vocabulary] = logits.dims()?;
        let last = logits.as_slice::<f32>()?.rchunks(vocabulary.max(1)).next().unwrap_or_default();
        let best = last.iter().zip(0_u32..).max_by(|a, b| a.0.total_cmp(b.0));
        best.map(|(_, token)| token).context("there are no logits")
    });
    graph.output("token", token);
    Ok(graph.build()?)
}
