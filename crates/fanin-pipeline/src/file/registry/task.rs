//! The keys of the steps that run a model by its name.

use std::str::FromStr;

use fanin_models::{GenerationOptions, Pretrained, TaskKind};

use super::{InnerModel, Settings, Step};

pub(super) fn step(kind: TaskKind, node: &mut Settings<'_>) -> anyhow::Result<Step> {
    let advice = [
        ("batch", "it batches by itself, up to `batch_tokens`"),
        ("signature", "its inputs and outputs are its task's"),
        ("fallback", "give `device` a list of replicas"),
        ("copies", "give `device` a list of replicas"),
    ];
    if let Some((key, advice)) = advice.into_iter().find(|(key, _)| node.has(key)) {
        return Err(
            node.error_at(key, format_args!("the step `{kind}` takes no `{key}`: {advice}"))
        );
    }
    let model = options(Pretrained::new(node.place("model")?).task(kind), node)?;
    let task = node.download("model", async move { model.read().await })?;
    node.note_files(task.files().iter().cloned());
    Ok(Step {
        // It is made again once the devices are known.
        program: task.program(["onnx"])?,
        with_length: None,
        inner_model: Some(InnerModel {
            model: task.model().clone(),
            on: Box::new(move |devices| task.program(devices)),
        }),
    })
}

fn set<O, T>(options: O, value: Option<T>, option: fn(O, T) -> O) -> O {
    value.into_iter().fold(options, option)
}

fn options(model: Pretrained, node: &mut Settings<'_>) -> anyhow::Result<Pretrained> {
    if node.has("prompt_name") && node.has("prefix") {
        return Err(node.error_at("prefix", "give either a `prompt_name` or a `prefix`"));
    }
    let model = set(model, node.get::<String>("onnx_file")?, Pretrained::onnx_file);
    let model = set(model, word(node, "precision")?, Pretrained::precision);
    let model = set(model, node.count("max_length")?, Pretrained::max_length);
    let model = set(model, node.get("truncate")?, Pretrained::truncate);
    let model = set(model, node.count("batch_tokens")?, Pretrained::batch_tokens);
    let model = set(model, word(node, "pooling")?, Pretrained::pooling);
    let model = set(model, node.get("normalize")?, Pretrained::normalize);
    let model = set(model, node.count("dimensions")?, Pretrained::dimensions);
    let model = set(model, node.get::<String>("prompt_name")?, Pretrained::prompt_name);
    let model = set(model, node.get::<String>("prefix")?, Pretrained::prefix);
    let model = set(model, node.get::<Vec<String>>("labels")?, Pretrained::labels);
    let model = set(model, node.count("top_k")?, Pretrained::top_k);
    let model = set(model, word(node, "aggregation")?, Pretrained::aggregation);
    let model = set(model, node.get("max_pixels")?, Pretrained::max_pixels);
    let model = set(model, node.get("chat")?, Pretrained::chat);
    let model = set(model, node.size("cache_bytes")?, Pretrained::cache_bytes);
    Ok(model.generation(generation(node)?))
}

fn generation(node: &mut Settings<'_>) -> anyhow::Result<GenerationOptions> {
    let all =
        set(GenerationOptions::new(), node.count("max_tokens")?, GenerationOptions::max_tokens);
    let all = set(all, node.get("temperature")?, GenerationOptions::temperature);
    let all = set(all, node.get("top_p")?, GenerationOptions::top_p);
    let all = set(all, node.get("repetition_penalty")?, GenerationOptions::repetition_penalty);
    let all = set(all, node.get("presence_penalty")?, GenerationOptions::presence_penalty);
    let all = set(all, node.get("frequency_penalty")?, GenerationOptions::frequency_penalty);
    let all = set(all, node.get("seed")?, GenerationOptions::seed);
    let all = set(all, node.get("thinking")?, GenerationOptions::thinking);
    let all = set(all, node.get::<Vec<String>>("stop")?, GenerationOptions::stop);
    let path = node.has("json_schema").then(|| node.file("json_schema")).transpose()?;
    let schema = path.map(std::fs::read_to_string).transpose();
    Ok(set(
        all,
        schema.map_err(|cause| node.error_at("json_schema", cause))?,
        GenerationOptions::json_schema,
    ))
}

fn word<T: FromStr<Err = anyhow::Error>>(
    node: &mut Settings<'_>,
    key: &str,
) -> anyhow::Result<Option<T>> {
    let word = node.get::<String>(key)?;
    word.map(|word| word.parse().map_err(|cause| node.error_at(key, cause))).transpose()
}
