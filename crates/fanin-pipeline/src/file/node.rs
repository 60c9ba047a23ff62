//! A node's table.

use std::time::Duration;

use fanin::graph::NodeBuilder;
use fanin::{Port, Program};
use fanin_onnx::Model;
use indexmap::IndexMap;
use toml::Spanned;

use super::map::{Mapping, port_for};
use super::options::CallOptions;
use super::registry::{InnerModel, RACE, Shaping, Step, WithLength};
use super::source::unknown;
use super::{Registry, Settings, types};

/// The keys that format 2 has added to every node. In format 1 they may be a registered step's own.
const NEW_IN_FORMAT_2: [&str; 5] = ["optional", "give_up_before", "hedge", "cache", "map"];

/// The name of a value, and where it is written.
pub(super) type Reference = Spanned<String>;

pub(super) struct Node<'a> {
    pub(super) name: &'a str,
    pub(super) table: Settings<'a>,
    /// `None` for a merge.
    pub(super) program: Option<Program>,
    pub(super) is_race: bool,
    pub(super) devices: Vec<String>,
    /// With the program's name for each, unless they are a list.
    pub(super) inputs: Vec<(Option<String>, Reference)>,
    /// The names of the outputs of a program without a signature.
    pub(super) outputs: Vec<String>,
    pub(super) conditions: Vec<(Reference, bool)>,
    pub(super) after: Vec<Reference>,
    pub(super) shaping: Option<Shaping>,
    pub(super) with_length: Option<WithLength>,
    pub(super) inner_model: Option<InnerModel>,
    pub(super) mapping: Option<Mapping>,
    fallbacks: Vec<String>,
    calls: CallOptions,
    is_optional: bool,
    give_up_before: Option<Duration>,
}

impl<'a> Node<'a> {
    pub(super) fn read(
        name: &'a str,
        mut table: Settings<'a>,
        registry: &Registry,
        known_devices: &[&str],
    ) -> anyhow::Result<Self> {
        let (program, with_length, inner_model) = match step(&mut table, registry)? {
            Some(Step { program, with_length, inner_model }) => {
                (Some(program), with_length, inner_model)
            }
            None => (None, None, None),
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
        let (mapping, calls, is_optional, give_up_before) = Default::default();
        let mut node = Self {
            name,
            is_race: program.is_none() && table.require::<String>("step")? == RACE,
            table,
            program,
            devices,
            inputs,
            outputs,
            conditions,
            after,
            shaping,
            with_length,
            inner_model,
            mapping,
            fallbacks,
            calls,
            is_optional,
            give_up_before,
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
        self.calls = CallOptions::read(table, signature)?;
        if table.format < 2 {
            let newer = table.unasked().find(|key| NEW_IN_FORMAT_2.contains(key));
            return newer.map_or(Ok(()), |key| {
                Err(table.error_at(key, format_args!("`{key}` needs `format = 2`")))
            });
        }
        self.is_optional = table.get("optional")?.unwrap_or(false);
        self.give_up_before = table.duration("give_up_before")?;
        let ports = signature.map_or(&[][..], |it| it.inputs());
        let names = self.inputs.iter().enumerate().map(|(index, (name, value))| {
            port_for(ports, index, name.as_deref())
                .map_or(&**name.as_ref().unwrap_or(value.get_ref()), Port::name)
        });
        let names: Vec<_> = names.collect();
        self.mapping = table.table("map")?.map(|it| Mapping::read(it, &names)).transpose()?;
        Ok(())
    }

    /// Whether it runs on a device of the file, and has none yet. A step that is a closure has a place of its own.
    pub(super) fn needs_device(&self) -> bool {
        let is_placeless = |program: &Program| program.default_device().is_none();
        self.devices.is_empty()
            && (self.inner_model.is_some() || self.program.as_ref().is_some_and(is_placeless))
    }

    /// The ONNX model that its devices run, if they run one.
    pub(super) fn model(&self) -> Option<&Model> {
        self.inner_model
            .as_ref()
            .map(|inner| &inner.model)
            .or_else(|| Model::of(self.program.as_ref()?))
    }

    /// Hands its devices to the model inside its step, if there is one.
    pub(super) fn place_inner_model(&mut self) -> anyhow::Result<()> {
        if let Some(inner) = &self.inner_model {
            self.program = Some((inner.on)(std::mem::take(&mut self.devices))?);
        }
        Ok(())
    }

    pub(super) fn references(&self) -> impl Iterator<Item = &Reference> {
        let inputs = self.inputs.iter().map(|(_, value)| value);
        inputs.chain(self.conditions.iter().map(|(value, _)| value)).chain(&self.after)
    }

    /// Where and how its calls are made. In a map, these are for each row.
    pub(super) fn configure_calls<'g>(&self, node: NodeBuilder<'g>) -> NodeBuilder<'g> {
        let node = if self.devices.is_empty() { node } else { node.on_any(self.devices.clone()) };
        self.calls.apply(self.fallbacks.iter().cloned().fold(node, NodeBuilder::fallback))
    }

    /// What its failure means to the run.
    pub(super) fn configure_failure<'g>(&self, node: NodeBuilder<'g>) -> NodeBuilder<'g> {
        let node = if self.is_optional { node.optional() } else { node };
        self.give_up_before.into_iter().fold(node, NodeBuilder::give_up_before)
    }
}

/// `None` for a merge.
fn step(table: &mut Settings<'_>, registry: &Registry) -> anyhow::Result<Option<Step>> {
    let step = if table.has("step") {
        registry.make_step(table)?
    } else if table.has("model") {
        if fanin_models::is_repository(&table.place("model")?) {
            let advice = "`model` names a whole repository: add its task, such as `step = \"embed\"`, or name an ONNX file";
            return Err(table.error_at("model", advice));
        }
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
