//! What the files of sentence-transformers say: the modules after the encoder, and the prompts.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::files::{Files, blocking};
use crate::Pooling;
use crate::names::{MODEL_CONFIG, SENTENCE_CONFIG};
use crate::network::{Dense, Weights};

/// The kind and the folder of each entry of `modules.json`. A folder is empty or ends with a slash.
pub(super) struct Modules(Vec<(String, String)>);

/// How a repository makes one vector of a text.
pub(super) struct Recipe {
    pub(super) pooling: Pooling,
    pub(super) dense: Vec<Dense>,
    pub(super) normalizes: bool,
    pub(super) dimensions: Option<usize>,
    pub(super) prompts: Prompts,
    pub(super) default_prompt: Option<String>,
}

pub(super) struct Prompts {
    pub(super) by_name: BTreeMap<String, String>,
    /// Whether a prompt's tokens count in the mean.
    pub(super) are_pooled: bool,
    /// Whether a text and its prompt are put in lower case.
    pub(super) lowercases: bool,
}

impl Modules {
    pub(super) async fn read(files: &mut Files) -> anyhow::Result<Self> {
        let module = |entry: &Value| {
            let kind = entry["type"].as_str().context("a module in modules.json has no `type`")?;
            let folder = entry["path"].as_str().unwrap_or_default().trim_end_matches('/');
            let folder = if folder.is_empty() { String::new() } else { format!("{folder}/") };
            Ok((kind.rsplit('.').next().unwrap_or(kind).to_owned(), folder))
        };
        let list = files.json("modules.json").await?;
        list.as_array().into_iter().flatten().map(module).collect::<anyhow::Result<_>>().map(Self)
    }

    /// Where the encoder's own files are.
    pub(super) fn encoder_folder(&self) -> &str {
        self.0.first().map_or("", |(_, folder)| folder)
    }

    /// Whether they go on after the encoder, as only those of an embedder do.
    pub(super) fn embed(&self) -> bool {
        self.0.len() > 1
    }

    /// `pooling` overrides theirs. Without either it is the mean.
    pub(super) async fn recipe(
        &self,
        files: &mut Files,
        pooling: Option<Pooling>,
    ) -> anyhow::Result<Recipe> {
        let (mut of_pooling, mut dense, mut normalizes) = (Value::Null, Vec::new(), false);
        for (index, (kind, folder)) in self.0.iter().enumerate() {
            let config = format!("{folder}{MODEL_CONFIG}");
            match (index, kind.as_str()) {
                (0, "Transformer") | (2.., "Dropout") => {}
                (1, "Pooling") => of_pooling = files.require_json(&config).await?,
                (2.., "Dense") if !normalizes => {
                    let (config, paths) =
                        (files.require_json(&config).await?, files.weights(folder).await?);
                    ensure!(
                        !paths.is_empty(),
                        "it has no {folder}model.safetensors, and fanin reads no pickle"
                    );
                    dense.push(Dense {
                        config,
                        weights: blocking(move || Weights::read(&paths)).await?,
                    });
                }
                (2.., "Normalize") => normalizes = true,
                _ => bail!(
                    "fanin does not run the module {kind:?}, which is number {index} in modules.json"
                ),
            }
        }
        let settings = match self.0.is_empty() {
            true => Value::Null,
            false => files.json("config_sentence_transformers.json").await?,
        };
        let of_encoder = files.json(&format!("{}{SENTENCE_CONFIG}", self.encoder_folder())).await?;
        let prompts = settings["prompts"].as_object().into_iter().flatten();
        let prompts =
            prompts.map(|(name, text)| (name.clone(), text.as_str().unwrap_or_default().into()));
        let pooling = pooling.map_or_else(|| pooling_of(&of_pooling), Ok)?;
        Ok(Recipe {
            pooling,
            dense,
            normalizes,
            dimensions: settings["truncate_dim"].as_u64().map(|it| it as usize),
            prompts: Prompts {
                by_name: prompts.collect(),
                are_pooled: of_pooling["include_prompt"] != false || pooling == Pooling::LastToken,
                lowercases: of_encoder["do_lower_case"] == true,
            },
            default_prompt: settings["default_prompt_name"].as_str().map(String::from),
        })
    }
}

/// Older files have a flag for each mode.
fn pooling_of(config: &Value) -> anyhow::Result<Pooling> {
    let flags = config.as_object().into_iter().flatten().filter(|(_, is_set)| **is_set == true);
    let modes: Vec<_> = match &config["pooling_mode"] {
        Value::String(mode) => vec![mode.as_str()],
        Value::Array(modes) => modes.iter().filter_map(Value::as_str).collect(),
        _ => flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")).collect(),
    };
    Ok(match modes[..] {
        [] | ["mean" | "mean_tokens"] => Pooling::Mean,
        ["cls" | "cls_token"] => Pooling::Cls,
        ["lasttoken"] => Pooling::LastToken,
        _ => {
            bail!("it pools by {}, and fanin only by mean, cls or last-token", modes.join(" and "))
        }
    })
}
