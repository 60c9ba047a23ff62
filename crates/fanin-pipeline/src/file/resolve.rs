//! From a file's names to a graph.

use std::collections::HashMap;

use fanin::{Graph, GraphBuilder, Port, Spec, Value};
use fanin_onnx::Model;
use indexmap::IndexMap;
use toml::Spanned;

use super::format::{File, Node};
use super::source::{Source, unknown};

pub(super) fn graph(source: &Source, file: &File) -> anyhow::Result<Graph> {
    let stem = source.path.file_stem().unwrap_or_default().to_string_lossy();
    let mut graph = Graph::builder(file.name.as_deref().unwrap_or(&stem));
    let mut resolver = Resolver {
        source,
        file,
        models: Vec::new(),
        origins: IndexMap::new(),
        values: HashMap::new(),
    };

    for (index, (name, input)) in file.inputs.iter().enumerate() {
        let spec = input
            .get_ref()
            .spec()
            .map_err(|cause| source.error(input, format_args!("input {name:?}: {cause}")))?;
        resolver.values.insert(Origin::Input(index), graph.input(name.as_str(), spec.clone()));
        resolver.origins.insert(name.clone(), (Origin::Input(index), spec));
    }
    file.nodes.iter().try_for_each(|(name, node)| resolver.read_node(name, node))?;
    for index in resolver.order()? {
        resolver.add_node(&mut graph, index)?;
    }
    for (name, reference) in &file.outputs {
        graph.output(name.as_str(), resolver.values[&resolver.find(reference)?.0]);
    }
    graph.build().map_err(|cause| source.whole_error(cause))
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Origin {
    Input(usize),
    Output { node: usize, port: usize },
}

struct Resolver<'a> {
    source: &'a Source,
    file: &'a File,
    /// One for each node.
    models: Vec<Model>,
    origins: IndexMap<String, (Origin, Spec)>,
    values: HashMap<Origin, Value>,
}

fn spec(port: &Port) -> Spec {
    port.ty().spec().cloned().unwrap_or_default()
}

impl Resolver<'_> {
    fn read_node(&mut self, name: &str, node: &Spanned<Node>) -> anyhow::Result<()> {
        let Node { model: path, device, copies, .. } = node.get_ref();
        let devices = || self.file.devices.keys().map(String::as_str);
        if let Some(wrong) =
            device.get_ref().as_slice().iter().find(|&own| !self.file.devices.contains_key(own))
        {
            return Err(self.source.error(device, unknown("device", wrong, devices())));
        }
        if device.get_ref().as_slice().is_empty() {
            return Err(self.source.error(device, format_args!("node {name:?} has no device")));
        }
        if copies.is_some_and(|copies| !(1..=1024).contains(&copies)) {
            return Err(self.source.error(node, "`copies` must be from 1 to 1024"));
        }
        let model = Model::read(self.source.folder().join(path.get_ref()));
        let model = model.map_err(|cause| self.source.error(path, cause))?;

        let outputs = model.signature().outputs();
        let named =
            outputs.iter().enumerate().map(|(port, own)| (format!("{name}.{}", own.name()), port));
        // A node's only output also goes by the node's name, unless an input has that.
        let alone =
            (outputs.len() == 1 && !self.origins.contains_key(name)).then(|| (name.to_owned(), 0));
        for (value, port) in named.chain(alone) {
            let origin = Origin::Output { node: self.models.len(), port };
            if self.origins.insert(value.clone(), (origin, spec(&outputs[port]))).is_some() {
                return Err(self
                    .source
                    .error(node, format_args!("two values are named {value:?}")));
            }
        }
        self.models.push(model);
        Ok(())
    }

    fn find(&self, reference: &Spanned<String>) -> anyhow::Result<&(Origin, Spec)> {
        let (name, known) = (reference.get_ref(), self.origins.keys().map(String::as_str));
        self.origins
            .get(name)
            .ok_or_else(|| self.source.error(reference, unknown("value", name, known)))
    }

    /// The nodes, each after those that it reads.
    fn order(&self) -> anyhow::Result<Vec<usize>> {
        let nodes = &self.file.nodes;
        let (mut order, mut is_placed) = (Vec::new(), vec![false; nodes.len()]);
        // The nodes being visited, each with the inputs that are left to follow.
        let mut path = IndexMap::new();
        for root in 0..nodes.len() {
            path.extend((!is_placed[root]).then(|| (root, nodes[root].get_ref().inputs.values())));
            while let Some((&node, references)) = path.last_mut() {
                let Some(reference) = references.next() else {
                    is_placed[node] = true;
                    order.extend(path.pop().map(|_| node));
                    continue;
                };
                let Origin::Output { node: parent, .. } = self.find(reference)?.0 else { continue };
                if let Some(start) = path.get_index_of(&parent) {
                    let cycle = path.keys().skip(start).chain([&parent]);
                    let names: Vec<_> =
                        cycle.map(|&node| format!("{:?}", nodes.keys()[node])).collect();
                    let message = format_args!("the nodes form a cycle: {}", names.join(" reads "));
                    return Err(self.source.error(reference, message));
                }
                path.extend(
                    (!is_placed[parent]).then(|| (parent, nodes[parent].get_ref().inputs.values())),
                );
            }
        }
        Ok(order)
    }

    fn add_node(&mut self, graph: &mut GraphBuilder, index: usize) -> anyhow::Result<()> {
        let (name, table) = (&self.file.nodes.keys()[index], &self.file.nodes[index]);
        let (node, model) = (table.get_ref(), &self.models[index]);
        let ports = model.signature().inputs();
        if let Some((port, reference)) =
            node.inputs.iter().find(|(port, _)| ports.iter().all(|own| own.name() != *port))
        {
            let problem = unknown("input", port, ports.iter().map(Port::name));
            return Err(self.source.error(reference, format_args!("node {name:?}: {problem}")));
        }
        let wire = |port: &Port| {
            let place = format!("node {name:?}: input {:?}", port.name());
            let reference = node.inputs.get(port.name());
            let reference = reference
                .ok_or_else(|| self.source.error(table, format_args!("{place} is not wired")))?;
            let ((origin, given), expected) = (self.find(reference)?, spec(port));
            if !expected.overlaps(given) {
                let message = format_args!(
                    "{place}: expected {expected}, but {:?} is {given}",
                    reference.get_ref()
                );
                return Err(self.source.error(reference, message));
            }
            Ok(self.values[origin])
        };
        let inputs = ports.iter().map(wire).collect::<anyhow::Result<Vec<_>>>()?;
        let outputs = graph
            .node(name.as_str(), model.program())
            .on_any(node.device.get_ref().as_slice().iter().map(String::as_str))
            .copies(node.copies.unwrap_or(1))
            .inputs(inputs)
            .output_list(model.signature().outputs().iter().map(Port::name));
        self.values.extend((0..).map(|port| Origin::Output { node: index, port }).zip(outputs));
        Ok(())
    }
}
