//! The keys of a node that say how its calls are made.

use std::time::Duration;

use fanin::graph::NodeBuilder;
use fanin::{Batching, Cache, DType, Hedge, Retry, Signature};
use indexmap::IndexMap;
use serde::Deserialize;
use toml::Spanned;

use super::Settings;

#[derive(Default)]
pub(super) struct CallOptions {
    copies: Option<usize>,
    batching: Option<Batching>,
    retry: Option<Retry>,
    attempt_timeout: Option<Duration>,
    hedge: Option<Hedge>,
    cache: Option<Cache>,
}

impl CallOptions {
    pub(super) fn read(
        table: &mut Settings<'_>,
        signature: Option<&Signature>,
    ) -> anyhow::Result<Self> {
        let mut options = Self {
            copies: table.count("copies")?,
            batching: table.table("batch")?.map(|it| batching(it, signature)).transpose()?,
            retry: table.table("retry")?.map(retry).transpose()?,
            attempt_timeout: table.duration("attempt_timeout")?,
            ..Self::default()
        };
        if table.format >= 2 {
            options.hedge = table.table("hedge")?.map(hedge).transpose()?;
            options.cache = table.table("cache")?.map(cache).transpose()?;
        }
        Ok(options)
    }

    pub(super) fn apply<'g>(&self, node: NodeBuilder<'g>) -> NodeBuilder<'g> {
        let node = self.copies.into_iter().fold(node, NodeBuilder::copies);
        let node = self.batching.iter().cloned().fold(node, NodeBuilder::batch);
        let node = self.retry.iter().cloned().fold(node, NodeBuilder::retry);
        let node = self.hedge.into_iter().fold(node, NodeBuilder::hedge);
        let node = self.cache.iter().cloned().fold(node, NodeBuilder::cache);
        self.attempt_timeout.into_iter().fold(node, NodeBuilder::attempt_timeout)
    }
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Side {
    Left,
    Right,
}

fn hedge(mut table: Settings<'_>) -> anyhow::Result<Hedge> {
    let hedge = Hedge::after(table.duration("after")?.ok_or_else(|| table.missing(&["after"]))?);
    let hedge = match table.get::<f64>("budget")? {
        Some(share) if share > 0.0 && share <= 1.0 => hedge.budget(share),
        Some(_) => return Err(table.error_at("budget", "`budget` must be above 0 and at most 1")),
        None => hedge,
    };
    table.finish().map(|()| hedge)
}

fn cache(mut table: Settings<'_>) -> anyhow::Result<Cache> {
    let cache = Cache::new(table.size("size")?.ok_or_else(|| table.missing(&["size"]))?);
    let cache = table.duration("ttl")?.into_iter().fold(cache, Cache::ttl);
    let cache = table.get("across_tenants")?.into_iter().fold(cache, Cache::across_tenants);
    table.finish().map(|()| cache)
}

fn batching(mut table: Settings<'_>, signature: Option<&Signature>) -> anyhow::Result<Batching> {
    let mut batching = Batching::new(table.count("rows")?.ok_or_else(|| table.missing(&["rows"]))?);
    if table.has("pad") | table.has("max_padding") {
        let dims = table.names("pad")?.into_iter().map(Spanned::into_inner);
        batching = batching.pad(dims, table.require("max_padding")?);
    }
    for (input, value) in
        table.get::<IndexMap<String, toml::Value>>("pad_with")?.unwrap_or_default()
    {
        let port = signature.iter().flat_map(|it| it.inputs()).find(|port| port.name() == input);
        let float = value.as_float().or(value.as_integer().map(|whole| whole as f64));
        let float = float.filter(|float| (*float as f32).is_finite() == float.is_finite());
        let whole = value.as_integer();
        let narrow = whole.and_then(|whole| i32::try_from(whole).ok());
        batching = match port.and_then(|port| port.ty().spec()?.dtype()) {
            Some(DType::F32) if let Some(float) = float => batching.pad_with(input, float as f32),
            Some(DType::I32) if let Some(narrow) = narrow => batching.pad_with(input, narrow),
            Some(DType::I64) if let Some(whole) = whole => batching.pad_with(input, whole),
            _ => {
                let message =
                    format_args!("{input:?} is not an f32, i32 or i64 input that can hold {value}");
                return Err(table.error_at("pad_with", message));
            }
        };
    }
    let batching =
        table.names("share")?.into_iter().map(Spanned::into_inner).fold(batching, Batching::share);
    let batching = table.duration("wait")?.into_iter().fold(batching, Batching::wait);
    let batching = table.count("max_size")?.into_iter().fold(batching, Batching::max_size);
    let batching =
        if table.get("pad_side")? == Some(Side::Left) { batching.pad_at_start() } else { batching };
    let batching = table.get("isolate")?.into_iter().fold(batching, Batching::isolate);
    table.finish().map(|()| batching)
}

fn retry(mut table: Settings<'_>) -> anyhow::Result<Retry> {
    let attempts = table.count("attempts")?.ok_or_else(|| table.missing(&["attempts"]))?;
    let mut retry = Retry::new(attempts.try_into().unwrap_or(u32::MAX));
    if let (first @ Some(_), longest) | (first, longest @ Some(_)) =
        (table.duration("first_pause")?, table.duration("longest_pause")?)
    {
        let first = first.unwrap_or(Duration::from_millis(10).min(longest.unwrap_or_default()));
        retry = retry.backoff(first, longest.unwrap_or(first.max(Duration::from_secs(1))));
    }
    table.finish().map(|()| retry)
}
