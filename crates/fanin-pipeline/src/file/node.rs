//! A node's table.

use std::time::Duration;

use fanin::graph::NodeBuilder;
use fanin::{Batching, DType, Program, Retry, Signature};
use fanin_onnx::Model;
use indexmap::IndexMap;
use toml::Spanned;

use super::registry::{Shaping, Step, WithLength};
use super::source::unknown;
use super::{Registry, Settings, types};

/// The name of a value, and where it is written.
pub(super) type Reference = Spanned<String>;

pub(super) struct Node<'a> {
    pub(super) name: &'a str,
    pub(super) table: Settings<'a>,
    /// `None` for a merge.
    pub(super) program: Option<Program>,
    pub(super) devices: Vec<String>,
    /// With the program's name for each, unless they are a list.
    pub(super) inputs: Vec<(Option<String>, Reference)>,
    /// The names of the outputs of a program without a signature.
    pub(super) outputs: Vec<String>,
    pub(super) conditions: Vec<(Reference, bool)>,
    pub(super) after: Vec<Reference>,
    pub(super) shaping: Option<Shaping>,
    pub(super) with_length: Option<WithLength>,
    copies: Option<usize>,
    fallbacks: Vec<String>,
    batching: Option<Batching>,
    retry: Option<Retry>,
    attempt_timeout: Option<Duration>,
}

impl<'a> Node<'a> {
    pub(super) fn read(
        name: &'a str,
        mut table: Settings<'a>,
        registry: &Registry,
        known_devices: &[&str],
    ) -> anyhow::Result<Self> {
        let (program, with_length) = match step(&mut table, registry)? {
            Some(Step { program, with_length }) => (Some(program), with_length),
            None => (None, None),
        };
        let inputs = match table.has_table("inputs") {
            true => table
                .require::<IndexMap<String, _>>("inputs")?
                .into_iter()
                .map(|(port, it)| (Some(port), it))
                .collect(),
            false => table.names("inputs")?.into_iter().map(|it| (None, it)).collect(),
        };
        let shaping = if program.is_none() || table.has("signature") {
            None
        } else {
            registry.shaping(&mut table)?
        };
        let (outputs, conditions, after, devices, fallbacks) = Default::default();
        let (copies, batching, retry, attempt_timeout) = Default::default();
        let mut node = Self {
            name,
            table,
            program,
            devices,
            inputs,
            outputs,
            conditions,
            after,
            shaping,
            with_length,
            copies,
            fallbacks,
            batching,
            retry,
            attempt_timeout,
        };
        if node.program.is_some() {
            node.read_options(known_devices)?;
        }
        node.table.finish().map(|()| node)
    }

    fn read_options(&mut self, known_devices: &[&str]) -> anyhow::Result<()> {
        let table = &mut self.table;
        let signature = self.program.as_ref().and_then(Program::signature);
        if signature.is_none() {
            self.outputs = table.get("outputs")?.unwrap_or_default();
        }
        self.devices = devices(table, "device", known_devices)?;
        self.fallbacks = devices(table, "fallback", known_devices)?;
        for (key, is) in [("when", true), ("unless", false)] {
            self.conditions.extend(table.names(key)?.into_iter().map(|value| (value, is)));
        }
        self.after = table.names("after")?;
        self.copies = table.count("copies")?;
        self.batching = table.table("batch")?.map(|it| batching(it, signature)).transpose()?;
        self.retry = table.table("retry")?.map(retry).transpose()?;
        self.attempt_timeout = table.duration("attempt_timeout")?;
        Ok(())
    }

    pub(super) fn references(&self) -> impl Iterator<Item = &Reference> {
        let inputs = self.inputs.iter().map(|(_, value)| value);
        inputs.chain(self.conditions.iter().map(|(value, _)| value)).chain(&self.after)
    }

    /// Everything but the wiring.
    pub(super) fn configure<'g>(&self, node: NodeBuilder<'g>) -> NodeBuilder<'g> {
        let node = if self.devices.is_empty() { node } else { node.on_any(self.devices.clone()) };
        let node = self.fallbacks.iter().cloned().fold(node, NodeBuilder::fallback);
        let node = self.copies.into_iter().fold(node, NodeBuilder::copies);
        let node = self.batching.iter().cloned().fold(node, NodeBuilder::batch);
        let node = self.retry.iter().cloned().fold(node, NodeBuilder::retry);
        self.attempt_timeout.into_iter().fold(node, NodeBuilder::attempt_timeout)
    }
}

/// `None` for a merge.
fn step(table: &mut Settings<'_>, registry: &Registry) -> anyhow::Result<Option<Step>> {
    let step = if table.has("step") {
        registry.make_step(table)?
    } else if table.has("model") {
        let model = Model::read(table.file("model")?);
        Some(model.map_err(|cause| table.error_at("model", cause))?.program().into())
    } else {
        return Err(table.missing(&["model", "step"]));
    };
    let Some(step) = step else { return Ok(None) };
    Ok(Some(match table.table("signature")? {
        Some(declared) => step.program.with_signature(types::signature(declared)?).into(),
        None => step,
    }))
}

fn devices(table: &mut Settings<'_>, key: &str, known: &[&str]) -> anyhow::Result<Vec<String>> {
    let names: Vec<_> = table.names(key)?.into_iter().map(Spanned::into_inner).collect();
    match names.iter().find(|name| !known.contains(&name.as_str())) {
        Some(wrong) => Err(table.error_at(key, unknown("device", wrong, known.iter().copied()))),
        None if names.is_empty() && table.has(key) => {
            Err(table.error_at(key, format_args!("`{key}` is empty")))
        }
        None => Ok(names),
    }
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
