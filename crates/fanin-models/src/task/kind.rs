use std::fmt;
use std::str::FromStr;

use anyhow::bail;
use serde_json::Value;

/// What a model does. It is written, and parsed, as the task's step in a pipeline file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TaskKind {
    /// `embed`: a vector for each text.
    Embed,
    /// `rerank`: how well each text answers a query.
    Rerank,
    /// `classify`: labels for each text.
    Classify,
    /// `entities`: the labelled spans in each text.
    Entities,
    /// `classify-image`: labels for each image.
    ClassifyImage,
    /// `generate`: a reply to a conversation, or the rest of a text.
    Generate,
}

impl TaskKind {
    /// One of each.
    pub const ALL: &[Self] = &[
        Self::Embed,
        Self::Rerank,
        Self::Classify,
        Self::Entities,
        Self::ClassifyImage,
        Self::Generate,
    ];

    /// What the class in `config.json` was trained for.
    pub(super) fn of(config: &Value, labels: usize) -> anyhow::Result<Self> {
        let class = config["architectures"][0].as_str().unwrap_or_default();
        Ok(match class.rsplit_once("For").map(|(_, purpose)| purpose) {
            Some("SequenceClassification") if labels == 1 => Self::Rerank,
            Some("SequenceClassification") => Self::Classify,
            Some("TokenClassification") => Self::Entities,
            Some("ImageClassification") => Self::ClassifyImage,
            Some("MaskedLM" | "PreTraining") => Self::Embed,
            _ if class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel") => Self::Generate,
            // As in `RoFormerModel`.
            _ if class.ends_with("Model") || class.is_empty() => Self::Embed,
            _ => bail!(
                "fanin has no task for a {class}; to embed with it all the same, set its task to `embed`"
            ),
        })
    }
}

impl fmt::Display for TaskKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Embed => "embed",
            Self::Rerank => "rerank",
            Self::Classify => "classify",
            Self::Entities => "entities",
            Self::ClassifyImage => "classify-image",
            Self::Generate => "generate",
        })
    }
}

impl FromStr for TaskKind {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        crate::choice::parse("task", Self::ALL, text)
    }
}
