//! From a repository's files to a model that generates.

use anyhow::{Context, ensure};
use fanin_onnx::Model;
use serde_json::Value;

use super::prompts::Prompts;
use super::{Form, Generation};
use crate::generation::export::Export;
use crate::generation::{GenerationOptions, PAGE_TOKENS};
use crate::names::{SPECIAL_TOKENS, TOKENIZER_CONFIG};
use crate::network::Weights;
use crate::network::decoder::{self, DecoderConfig};
use crate::task::files::{Files, blocking};
use crate::task::origin::Origin;
use crate::task::{Pretrained, TaskKind};
use crate::tokenizer::Tokenizer;

const STEP_TOKENS: usize = 128;

pub(crate) async fn read(
    options: &Pretrained,
    files: &mut Files,
    config: &Value,
) -> anyhow::Result<Generation> {
    let origin =
        Origin::find(options, TaskKind::Generate, files, "", DecoderConfig::new(config)).await?;
    let count =
        |keys: &[&str]| keys.iter().find_map(|&key| usize::try_from(config[key].as_u64()?).ok());
    let positions = match &origin {
        Origin::Safetensors(config, _) => Some(config.positions),
        Origin::Export(_) => count(&["max_position_embeddings", "n_positions", "max_seq_len"]),
    };
    let max_length = options.max_length.or(positions);
    let max_length = max_length
        .context("config.json does not say how many tokens it takes: set `max_length`")?;
    let most = positions.unwrap_or(max_length);
    ensure!(
        (2..=most).contains(&max_length),
        "`max_length` is {max_length}, but the model takes 2 to {most} tokens"
    );

    let (own_config, precision) = (config.clone(), options.precision);
    let (model, form, page_bytes) = blocking(move || match origin {
        Origin::Safetensors(config, paths) => {
            let model = decoder::build(&paths[0], &config, Weights::read(&paths)?, precision)?;
            Ok((
                model,
                Form::Built { layers: config.layers },
                config.layers * config.attention.page_bytes(),
            ))
        }
        Origin::Export(path) => {
            let model = Model::read(&path)?;
            let export =
                Export::new(&model, &own_config).with_context(|| path.display().to_string())?;
            let page_bytes = export.page_bytes();
            Ok((model, Form::Export(export.into()), page_bytes))
        }
    })
    .await?;
    let (page_bytes, cache_bytes) = (page_bytes.max(1) as u64, options.cache_bytes);
    let room = cache_bytes
        .map_or(u64::MAX, |bytes| (bytes / page_bytes).saturating_mul(PAGE_TOKENS as u64));
    ensure!(room > 0, "`cache_bytes` must be at least {page_bytes}, which is one page");
    let max_length = room.min(max_length as u64) as usize;
    let tokens = count(&["vocab_size"])
        .filter(|&it| it < 1 << 24)
        .context("config.json has no usable `vocab_size`")?;
    let prompts = read_prompts(options, files, config, max_length, tokens).await?;
    let step_tokens = options.batch_tokens.unwrap_or(STEP_TOKENS);
    ensure!(step_tokens >= 2, "`batch_tokens` must be at least 2");
    Ok(Generation { model, prompts, step_tokens, form, page_bytes, cache_bytes })
}

async fn read_prompts(
    options: &Pretrained,
    files: &mut Files,
    config: &Value,
    max_length: usize,
    tokens: usize,
) -> anyhow::Result<Prompts> {
    let path = files.find("tokenizer.json").await?;
    let path = path.context(
        "it has no tokenizer.json; `save_pretrained` of transformers' tokenizer writes one",
    )?;
    let (tokenizer, vocabulary) = blocking(move || {
        let tokenizer = Tokenizer::builder(path)?.max_length(max_length).build()?;
        tokenizer.token_bytes(tokens).map(|vocabulary| (tokenizer, vocabulary))
    })
    .await?;
    let (generation, of_tokenizer, special) = (
        files.json("generation_config.json").await?,
        files.json(TOKENIZER_CONFIG).await?,
        files.json(SPECIAL_TOKENS).await?,
    );
    let token = |name: &str| {
        let spellings =
            [&of_tokenizer[name], &special[name]].map(|it| it.as_str().or(it["content"].as_str()));
        spellings.into_iter().flatten().next().map(String::from)
    };
    let listed = generation.get("eos_token_id").unwrap_or(&config["eos_token_id"]);
    let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice).iter();
    let ends = listed.filter_map(|id| id.as_u64()?.try_into().ok());
    let ends = ends.chain(token("eos_token").and_then(|it| tokenizer.id(&it))).collect();

    let source = match options.chats {
        Some(false) => None,
        _ => template_source(files, &of_tokenizer).await?,
    };
    ensure!(source.is_some() || options.chats != Some(true), "it has no chat template");
    let given = GenerationOptions { top_k: options.calls.top_k, ..GenerationOptions::new() };
    let defaults = options.generation.or(&given).or(&GenerationOptions::of_repository(&generation));
    defaults.check()?;
    let prompts = Prompts {
        chats: source.is_some(),
        #[cfg(feature = "chat")]
        template: {
            let names = ["bos_token", "eos_token", "pad_token", "unk_token"];
            let tokens = names.into_iter().filter_map(|name| Some((name, token(name)?)));
            source.map(|it| super::template::Template::new(&it, tokens, &tokenizer)).transpose()?
        },
        tokenizer,
        max_length,
        defaults,
        vocabulary: vocabulary.into(),
        ends,
        schemas: Default::default(),
    };
    // So that a schema that cannot be followed fails now, and not in every call.
    blocking(move || {
        let schema = prompts.defaults.json_schema.as_ref();
        schema
            .map(|it| prompts.schemas.compile(it, &prompts.vocabulary, &prompts.ends))
            .transpose()?;
        Ok(prompts)
    })
    .await
}

async fn template_source(
    files: &mut Files,
    of_tokenizer: &Value,
) -> anyhow::Result<Option<String>> {
    if let Some(path) = files.find("chat_template.jinja").await? {
        let read = move || crate::json::read_text(&path).context("cannot read chat_template.jinja");
        return blocking(read).await.map(Some);
    }
    // A model with several has a list of them, by name.
    let own = &of_tokenizer["chat_template"];
    let default = own.as_array().into_iter().flatten().find(|it| it["name"] == "default");
    Ok(default.map_or(own, |it| &it["template"]).as_str().map(String::from))
}
