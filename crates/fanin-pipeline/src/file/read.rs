//! A file's top level.

use fanin::Graph;
use indexmap::IndexMap;
use toml::de::DeTable;

use super::limits::{Tenants, limits};
use super::node::{Node, Reference};
use super::registry::Planned;
use super::resolve::Resolver;
use super::source::{Downloads, Source};
use super::{Pipeline, Places, Registry, Settings, VERSION};
use crate::Engine;

/// Where the models of a file without devices go.
#[derive(Clone, Copy)]
pub(super) enum Unplaced {
    Embedded,
    EmbeddedOrOrt,
}

pub(super) fn pipeline(
    source: Source,
    registry: &Registry,
    downloads: &Downloads,
    unplaced: Unplaced,
) -> anyhow::Result<Pipeline> {
    let table = DeTable::parse(&source.text);
    let table =
        table.map_err(|it| source.error_at(it.span().unwrap_or_default().start, it.message()))?;
    let mut file = Settings::new(&source, downloads, table.get_ref());
    // First, so that a newer file is called newer and not malformed.
    file.format = version(&mut file)?;
    let stem = source.path.file_stem().unwrap_or_default().to_string_lossy();
    let name = file.get::<String>("name")?.unwrap_or_else(|| stem.into());
    if name.is_empty() {
        return Err(file.error_at("name", "`name` is empty"));
    }
    let (static_assignment, refuse_early) =
        (file.get("static_assignment")?, file.get("refuse_early")?);
    let memory_limit = file.size("memory_limit")?;
    let limits = file.table("limits")?.map(limits).transpose()?.unwrap_or_default();
    let tenants = Tenants::read(&mut file)?;
    let [devices, inputs, nodes] = [("devices", "device"), ("inputs", "input"), ("nodes", "node")]
        .map(|(key, what)| file.tables(key, what));
    let (device_tables, inputs, node_tables) = (devices?, inputs?, nodes?);
    let outputs: IndexMap<String, Reference> = file.require("outputs")?;
    file.finish()?;
    if outputs.is_empty() {
        return Err(file.error_at("outputs", "there are no outputs"));
    }

    let known: Vec<_> = device_tables.iter().map(|&(name, _)| name).collect();
    let mut devices = Vec::new();
    for (name, mut table) in device_tables {
        if ["async", "blocking"].contains(&name) {
            return Err(table.error("a built-in device has that name"));
        }
        devices.push((name.to_owned(), table.offset, registry.plan(&mut table)?));
    }
    let (mut nodes, mut fallbacks) = (Vec::new(), Vec::new());
    for (name, table) in node_tables {
        let node = nodes.push_mut(Node::read(name, table, registry, &known)?);
        if !node.needs_device() {
            continue;
        }
        let device = match (node.model(), devices.as_slice()) {
            (Some(model), _) if known.is_empty() => {
                let mut engine = Engine::Embedded;
                if let Unplaced::EmbeddedOrOrt = unplaced
                    && let Some(reason) = Engine::need_for_ort(model)
                {
                    engine = Engine::Ort;
                    fallbacks.push((name.to_owned(), reason));
                }
                let device = engine.to_string();
                if devices.iter().all(|(known, ..)| *known != device) {
                    devices.push((device.clone(), 0, Planned::Engine(engine, Default::default())));
                }
                device
            }
            (_, [(only, ..)]) => only.clone(),
            _ => return Err(node.table.missing(&["device"])),
        };
        node.devices.push(device);
    }
    nodes.iter_mut().try_for_each(Node::place_inner_model)?;

    let places =
        Places(nodes.iter().map(|node| (node.name.to_owned(), node.table.offset)).collect());
    let mut resolver = Resolver::new(&source, &nodes, Graph::builder(name));
    inputs.into_iter().try_for_each(|(name, table)| resolver.add_input(name, table))?;
    resolver.add_nodes()?;
    outputs.iter().try_for_each(|(name, value)| resolver.add_output(name, value))?;
    let graph = resolver.graph.build().map_err(|error| places.locate(&source, error))?;
    drop(nodes);
    drop(table);
    Ok(Pipeline {
        source,
        graph,
        devices,
        places,
        limits,
        tenants,
        static_assignment,
        refuse_early,
        memory_limit,
        fallbacks,
    })
}

fn version(file: &mut Settings<'_>) -> anyhow::Result<i64> {
    match file.get("format")? {
        Some(format @ 1..=VERSION) => Ok(format),
        Some(format) => {
            let message =
                format_args!("format {format} is unknown: this fanin reads up to format {VERSION}");
            Err(file.error_at("format", message))
        }
        None => Err(file.error(format_args!(
            "not a pipeline file: it does not begin with `format = {VERSION}`"
        ))),
    }
}
