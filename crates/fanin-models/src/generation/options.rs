//! What a caller can set about one text that is generated.

use serde_json::Value;

use crate::invalid;

const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;

/// How tokens are chosen, and when the text ends.
///
/// Set them for a [call](crate::PendingCompletion), for a [model](crate::Pretrained::generation), or as the
/// [context](fanin::Request::context) of a request to a graph that has the model as a node. What none of those sets
/// comes from the repository's `generation_config.json`.
///
/// fanin reads only these keys of that file:
///
/// - `eos_token_id` lists the tokens that end a text, in addition to the tokenizer's `eos_token`.
/// - `repetition_penalty` is the default penalty.
/// - If `do_sample` is true, `temperature`, `top_k` and `top_p` are the defaults for sampling. A
///   missing one is 1, 50 and 1 respectively.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct GenerationOptions {
    pub(crate) max_tokens: Option<usize>,
    pub(crate) temperature: Option<f32>,
    pub(crate) top_k: Option<usize>,
    pub(crate) top_p: Option<f32>,
    pub(crate) repetition_penalty: Option<f32>,
    pub(crate) presence_penalty: Option<f32>,
    pub(crate) frequency_penalty: Option<f32>,
    pub(crate) seed: Option<u64>,
    pub(crate) stop: Option<Vec<String>>,
    pub(crate) json_schema: Option<String>,
    pub(crate) ignore_eos: Option<bool>,
    pub(crate) thinking: Option<bool>,
}

/// The methods that set each option, for a type that has its options at `self.$path`.
macro_rules! setters {
    ($(.$path:ident)?) => {
        $crate::generation::setters! { @ [$(.$path)?]
            /// The most tokens to add. By default the text goes on until the model ends it, or has no more room.
            max_tokens: usize;
            /// Zero always takes the likeliest token, and more makes the choice more random.
            ///
            /// By default it is the repository's if that samples. Otherwise it is zero, or 1 once there is a `seed`, or
            /// `top_k` or `top_p` narrows the choice.
            temperature: f32;
            /// Chooses among this many of the likeliest tokens. Zero means all.
            top_k: usize;
            /// Chooses among the likeliest tokens that have this probability together, from 0 to 1.
            top_p: f32;
            /// Above 1, makes every token of the prompt or the text less likely to come again, as in transformers.
            repetition_penalty: f32;
            /// From -2 to 2. It is taken off the logit of each token that has been generated.
            presence_penalty: f32;
            /// From -2 to 2. It is taken off a token's logit for each time that it has been generated.
            frequency_penalty: f32;
            /// Makes the random choices repeatable.
            seed: u64;
            /// Whether to go on after a token that ends a text, as a benchmark does.
            ignore_eos: bool;
            /// Sets `enable_thinking` for a chat template that has it, such as that of Qwen3.
            thinking: bool;
        }

        /// Ends the text before the first of these strings. There may be 64, of up to 1,024 bytes.
        ///
        /// A string matches wherever the boundaries between tokens fall.
        pub fn stop(mut self, strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
            self$(.$path)?.stop = Some(strings.into_iter().map(Into::into).collect());
            self
        }

        /// Allows only JSON that fits this schema, which is a text or a `serde_json::Value`. The model does not see the
        /// schema, so the prompt should ask for the same. It needs the feature `json-schema`.
        ///
        /// [llguidance](https://github.com/guidance-ai/llguidance) enforces the schema, and rejects
        /// a keyword that it cannot enforce. The JSON comes on one line, with its keys in the
        /// schema's order. It is incomplete if a token limit ends the text.
        pub fn json_schema(mut self, schema: impl ToString) -> Self {
            self$(.$path)?.json_schema = Some(schema.to_string());
            self
        }
    };
    (@ $path:tt $($(#[$doc:meta])* $name:ident: $type:ty;)*) => {
        $($crate::generation::setters! { @one $path $(#[$doc])* $name: $type })*
    };
    (@one [$(.$path:ident)?] $(#[$doc:meta])* $name:ident: $type:ty) => {
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self$(.$path)?.$name = Some($name);
            self
        }
    };
}
pub(crate) use setters;

impl GenerationOptions {
    /// None is set.
    pub fn new() -> Self {
        Self::default()
    }

    setters!();

    /// What a `generation_config.json` asks for, with the defaults of transformers.
    pub(crate) fn of_repository(config: &Value) -> Self {
        let (number, samples) =
            (|key| config[key].as_f64().map(|it| it as f32), config["do_sample"] == true);
        Self {
            temperature: samples.then(|| number("temperature").unwrap_or(1.0)),
            top_k: samples.then(|| config["top_k"].as_u64().map_or(50, |it| it as usize)),
            top_p: number("top_p").filter(|_| samples),
            repetition_penalty: number("repetition_penalty"),
            ..Self::default()
        }
    }

    /// These, with `others` for what they leave unset.
    pub(crate) fn or(&self, others: &Self) -> Self {
        macro_rules! first_set {
            ($($name:ident)*) => { Self { $($name: self.$name.clone().or_else(|| others.$name.clone())),* } };
        }
        first_set!(max_tokens temperature top_k top_p repetition_penalty presence_penalty frequency_penalty seed stop json_schema ignore_eos thinking)
    }

    pub(crate) fn effective_temperature(&self) -> f32 {
        let narrows = self.top_k.is_some_and(|k| k > 0) || self.top_p.is_some_and(|p| p < 1.0);
        let samples = narrows || self.seed.is_some();
        self.temperature.unwrap_or(samples.into())
    }

    pub(crate) fn check(&self) -> fanin::Result<()> {
        for (name, value, least, most) in [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 0.0, 1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.0),
            ("presence_penalty", self.presence_penalty, -2.0, 2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0, 2.0),
        ] {
            if let Some(value) = value.filter(|value| !(least..=most).contains(value)) {
                return Err(invalid(format!(
                    "`{name}` is {value}, and must be from {least} to {most}"
                )));
            }
        }
        if self.max_tokens == Some(0) {
            return Err(invalid("`max_tokens` must be at least 1".into()));
        }
        let stops = self.stop.as_deref().unwrap_or_default();
        if stops.len() > MOST_STOPS
            || stops.iter().any(|it| !(1..=LONGEST_STOP).contains(&it.len()))
        {
            let limits = format!("{MOST_STOPS} strings, each of 1 to {LONGEST_STOP} bytes");
            return Err(invalid(format!("`stop` may have {limits}")));
        }
        Ok(())
    }
}
