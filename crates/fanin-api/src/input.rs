//! The field that holds a request's texts, in each of the shapes that clients give it.
//!
//! It is read in one pass that stops at the limit, so a request takes little more memory than its body has.

use std::fmt;

use fanin_models::{Embedder, Pending};
use fanin_oip::{Refusal, RefusalKind};
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use crate::exchange::invalid;

/// The most texts in a request, which is OpenAI's limit.
pub(crate) const MOST_INPUTS: usize = 2048;

pub(crate) enum Input {
    Text(String),
    Id(u32),
    Ids(Vec<u32>),
    List(Vec<Input>),
    /// `{"text": …}`, with any `text_pair`.
    Object(String, Option<String>),
}

impl Input {
    /// A list's items, or else itself alone.
    pub(crate) fn into_items(self) -> Result<Vec<Self>, Refusal> {
        match self {
            Self::List(items) if items.is_empty() => {
                Err(Refusal::new(RefusalKind::EmptyInput, "the list of inputs is empty"))
            }
            Self::List(items) => Ok(items),
            one => Ok(vec![one]),
        }
    }

    /// `field` is its name in the request.
    pub(crate) fn into_texts(self, field: &str) -> Result<Vec<String>, Refusal> {
        let text = |item| match item {
            Self::Text(text) | Self::Object(text, None) => Ok(text),
            _ => Err(invalid(format_args!("`{field}` must be a text or a list of texts"))),
        };
        self.into_items()?.into_iter().map(text).collect()
    }

    pub(crate) fn embed(
        self,
        field: &str,
        embedder: &Embedder,
    ) -> Result<Pending<Vec<f32>>, Refusal> {
        let (mut texts, mut rows) = (Vec::new(), Vec::new());
        let wrong = || {
            invalid(format_args!(
                "`{field}` must be a text, a list of token ids, or a list of either one"
            ))
        };
        for item in self.into_items()? {
            match item {
                Self::Text(text) if rows.is_empty() => texts.push(text),
                Self::Ids(ids) if texts.is_empty() => rows.push(ids),
                _ => return Err(wrong()),
            }
        }
        Ok(if rows.is_empty() { embedder.embed(texts) } else { embedder.embed_ids(rows) })
    }
}

impl<'de> Deserialize<'de> for Input {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Level(&[MOST_INPUTS, 2]).deserialize(deserializer)
    }
}

/// How many texts a list may have at this depth, and at each deeper one.
#[derive(Clone, Copy)]
struct Level(&'static [usize]);

impl<'de> DeserializeSeed<'de> for Level {
    type Value = Input;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Input, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Level {
    type Value = Input;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a text, a token id or a list")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Input, E> {
        Ok(Input::Text(text.into()))
    }

    fn visit_u64<E: de::Error>(self, id: u64) -> Result<Input, E> {
        id.try_into()
            .map(Input::Id)
            .map_err(|_| E::custom(format_args!("no model has the token {id}")))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Input, A::Error> {
        let (&most, deeper) = self
            .0
            .split_first()
            .ok_or_else(|| de::Error::custom("the lists are nested too deep"))?;
        let (mut ids, mut items) = (Vec::new(), Vec::new());
        while let Some(item) = list.next_element_seed(Level(deeper))? {
            match item {
                Input::Id(id) => ids.push(id),
                _ if items.len() == most => {
                    return Err(de::Error::custom(format_args!(
                        "a list has more than {most} inputs"
                    )));
                }
                other => items.push(other),
            }
        }
        match (ids.is_empty(), items.is_empty()) {
            (true, _) => Ok(Input::List(items)),
            (false, true) => Ok(Input::Ids(ids)),
            (false, false) => Err(de::Error::custom("a list has both token ids and other inputs")),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Input, A::Error> {
        let (mut text, mut pair) = (None, None);
        while let Some(key) = fields.next_key::<String>()? {
            match &*key {
                "text" => text = Some(fields.next_value()?),
                "text_pair" => pair = fields.next_value()?,
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        Ok(Input::Object(text.ok_or_else(|| de::Error::missing_field("text"))?, pair))
    }
}

impl PartialSchema for Input {
    fn schema() -> RefOr<Schema> {
        let list_of = |items| serde_json::json!({ "type": "array", "items": items });
        let text = serde_json::json!({ "type": "string" });
        let ids = list_of(serde_json::json!({ "type": "integer", "minimum": 0 }));
        let object = serde_json::json!({
            "type": "object", "required": ["text"], "properties": { "text": text, "text_pair": text },
        });
        let item = serde_json::json!({ "anyOf": [text, ids, list_of(text.clone()), object] });
        let description =
            "One input or a list of them. Token ids are for embedding, and pairs for classifying.";
        let schema = serde_json::json!({ "description": description, "anyOf": [text, ids, object, list_of(item)] });
        serde_json::from_value(schema).expect("this is a schema")
    }
}

impl ToSchema for Input {}
