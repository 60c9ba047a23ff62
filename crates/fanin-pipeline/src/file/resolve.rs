//! From a file's names to a graph.

use std::collections::HashMap;

use fanin::graph::NodeBuilder;
use fanin::{Dim, GraphBuilder, Port, Program, Signature, Spec, Value};
use indexmap::IndexMap;

use super::map::{Wired, of_rows, port_for};
use super::node::{Node, Reference};
use super::registry::Shaping;
use super::source::{Source, unknown};
use super::{Settings, types};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Origin {
    Input(usize),
    Output { node: usize, port: usize },
}

pub(super) struct Resolver<'a> {
    source: &'a Source,
    nodes: &'a [Node<'a>],
    pub(super) graph: GraphBuilder,
    origins: IndexMap<String, (Origin, Spec)>,
    values: HashMap<Origin, Value>,
}

/// Without its hints, which must refuse no wiring and no run.
fn spec(port: &Port) -> Spec {
    port.checked_ty().spec().cloned().unwrap_or_default()
}

impl<'a> Node<'a> {
    fn signature(&self) -> Option<&Signature> {
        self.program.as_ref().and_then(Program::signature)
    }

    /// None for an only output without a name.
    fn ports(&self) -> Vec<(&str, Spec)> {
        let spec = |port| if self.mapping.is_some() { of_rows(spec(port)) } else { spec(port) };
        match self.signature() {
            Some(signature) => {
                signature.outputs().iter().map(|port| (port.name(), spec(port))).collect()
            }
            None => self.outputs.iter().map(|name| (name.as_str(), Spec::any())).collect(),
        }
    }
}

/// What holds for a node as a whole, even if it is a map.
struct Whole<'a> {
    node: &'a Node<'a>,
    after: Vec<Value>,
    conditions: Vec<(Value, bool)>,
}

impl Whole<'_> {
    fn configure(self, node: NodeBuilder<'_>) -> NodeBuilder<'_> {
        let node =
            self.after.into_iter().fold(self.node.configure_failure(node), NodeBuilder::after);
        self.conditions
            .into_iter()
            .fold(node, |it, (value, is)| if is { it.when(value) } else { it.unless(value) })
    }
}

impl<'a> Resolver<'a> {
    pub(super) fn new(source: &'a Source, nodes: &'a [Node<'a>], graph: GraphBuilder) -> Self {
        Self { source, nodes, graph, origins: IndexMap::new(), values: HashMap::new() }
    }

    pub(super) fn add_input(&mut self, name: &str, mut table: Settings<'_>) -> anyhow::Result<()> {
        let is_optional = types::is_optional(&mut table)?;
        let (origin, spec) = (Origin::Input(self.origins.len()), types::spec(&mut table)?);
        let declare = if is_optional { GraphBuilder::optional_input } else { GraphBuilder::input };
        self.values.insert(origin, declare(&mut self.graph, name, spec.clone()));
        self.origins.insert(name.into(), (origin, spec));
        Ok(())
    }

    pub(super) fn add_nodes(&mut self) -> anyhow::Result<()> {
        (0..self.nodes.len()).try_for_each(|index| self.name_outputs(index))?;
        self.order()?.into_iter().try_for_each(|index| self.add_node(index))
    }

    pub(super) fn add_output(&mut self, name: &str, reference: &Reference) -> anyhow::Result<()> {
        let origin = self.find(reference)?.0;
        // In the graph, a node's own name is a value's only if that has no other.
        let is_alias = |node: &Node<'_>| node.name == name && !node.ports().is_empty();
        let is_taken = self.origins.get(name).is_some_and(|&(other, _)| match other {
            Origin::Output { node, .. } if is_alias(&self.nodes[node]) => false,
            _ => other != origin,
        });
        if is_taken || name.is_empty() {
            let message = format_args!("output {name:?} needs a name that no other value has");
            return Err(self.source.error(reference, message));
        }
        self.graph.output(name, self.values[&origin]);
        Ok(())
    }

    fn name_outputs(&mut self, index: usize) -> anyhow::Result<()> {
        let node = &self.nodes[index];
        let ports = node.ports();
        let named =
            ports.iter().map(|(port, spec)| (format!("{}.{port}", node.name), spec.clone()));
        // A node's only output also goes by the node's name, unless an input has that.
        let alone = match ports.as_slice() {
            [] if node.signature().is_none() => Some(Spec::any()),
            [(_, spec)] if !self.origins.contains_key(node.name) => Some(spec.clone()),
            _ => None,
        };
        let alone = alone.map(|spec| (0, (node.name.to_owned(), spec)));
        for (port, (value, spec)) in named.enumerate().chain(alone) {
            if self
                .origins
                .insert(value.clone(), (Origin::Output { node: index, port }, spec))
                .is_some()
            {
                return Err(node.table.error(format_args!("two values are named {value:?}")));
            }
        }
        Ok(())
    }

    fn find(&self, reference: &Reference) -> anyhow::Result<&(Origin, Spec)> {
        let (name, known) = (reference.get_ref(), || self.origins.keys().map(String::as_str));
        self.origins.get(name).ok_or_else(|| {
            let prefix = format!("{name}.");
            let message = match known().filter(|own| own.starts_with(&prefix)).collect::<Vec<_>>() {
                several if several.len() > 1 => {
                    format!("node {name:?} has several outputs: {several:?}")
                }
                _ => unknown("value", name, known()),
            };
            self.source.error(reference, message)
        })
    }

    /// The nodes, each after those that it reads.
    fn order(&self) -> anyhow::Result<Vec<usize>> {
        let nodes = self.nodes;
        let (mut order, mut is_placed) = (Vec::new(), vec![false; nodes.len()]);
        // The nodes being visited, each with the references that are left to follow.
        let mut path = IndexMap::new();
        for root in 0..nodes.len() {
            path.extend((!is_placed[root]).then(|| (root, nodes[root].references())));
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
                        cycle.map(|&node| format!("{:?}", nodes[node].name)).collect();
                    let message = format_args!("the nodes form a cycle: {}", names.join(" reads "));
                    return Err(self.source.error(reference, message));
                }
                path.extend((!is_placed[parent]).then(|| (parent, nodes[parent].references())));
            }
        }
        Ok(order)
    }

    fn add_node(&mut self, index: usize) -> anyhow::Result<()> {
        let node = &self.nodes[index];
        let inputs = self.inputs(node)?;
        let outputs = match &node.program {
            None if node.is_race => {
                vec![self.graph.first_ok(node.name, inputs.into_iter().map(|it| it.1))]
            }
            None => vec![self.graph.first_present(node.name, inputs.into_iter().map(|it| it.1))],
            Some(program) => {
                let condition = |(value, is): &(_, bool)| {
                    Ok((self.value(node, "condition", value, &Spec::bool())?, *is))
                };
                let conditions =
                    node.conditions.iter().map(condition).collect::<anyhow::Result<Vec<_>>>()?;
                let after = node.after.iter().map(|value| Ok(self.values[&self.find(value)?.0]));
                let after = after.collect::<anyhow::Result<Vec<_>>>()?;

                let program = self.fitted(index, program.clone())?;
                let program = self.shaped(index, program)?;
                let ports: Vec<_> = node.ports().into_iter().map(|(port, _)| port).collect();
                let outputs = (!ports.is_empty() || node.signature().is_some()).then_some(ports);
                let wired = Wired { name: node.name, program, inputs, outputs };
                let whole = Whole { node, after, conditions };
                match &node.mapping {
                    None => {
                        wired.add(&mut self.graph, |it| whole.configure(node.configure_calls(it)))
                    }
                    Some(mapping) => mapping
                        .add(
                            &mut self.graph,
                            wired,
                            |it| node.configure_calls(it),
                            |it| whole.configure(it),
                        )
                        .map_err(|cause| node.table.error(cause))?,
                }
            }
        };
        self.values.extend((0..).map(|port| Origin::Output { node: index, port }).zip(outputs));
        Ok(())
    }

    /// Makes a step give rows of a fixed length, if it can and a node that reads them takes no other.
    fn fitted(&self, index: usize, program: Program) -> anyhow::Result<Program> {
        let node = &self.nodes[index];
        let Some(with_length) = &node.with_length else { return Ok(program) };
        let Some((reader, length)) = self.fixed_length(index) else { return Ok(program) };
        with_length(length).map_err(|cause| {
            node.table.error(format_args!("for node {:?}: {cause:#}", reader.name))
        })
    }

    /// A node that reads an output of the node `index` as rows of one length, and that length.
    fn fixed_length(&self, index: usize) -> Option<(&'a Node<'a>, usize)> {
        let is_ours = |reference: &Reference| {
            let origin = self.origins.get(reference.get_ref());
            matches!(origin, Some(&(Origin::Output { node, .. }, _)) if node == index)
        };
        self.nodes.iter().enumerate().find_map(|(reader_index, reader)| {
            let mut inputs = reader.inputs.iter().enumerate().filter(|(_, (_, it))| is_ours(it));
            inputs.find_map(|(position, (name, _))| {
                // A merge passes the rows on.
                if reader.program.is_none() {
                    return self.fixed_length(reader_index);
                }
                match spec(port_for(reader.signature()?.inputs(), position, name.as_deref())?)
                    .dims()?
                {
                    &[_, Dim::Fixed(length), ..] => Some((reader, length)),
                    _ => None,
                }
            })
        })
    }

    /// Gives a step's outputs the shape that follows from its input's, if that is known.
    fn shaped(&mut self, index: usize, program: Program) -> anyhow::Result<Program> {
        let node = &self.nodes[index];
        let (Some(shaping), Some(declared), [(_, input)], None) =
            (node.shaping, node.signature(), &node.inputs[..], &node.mapping)
        else {
            return Ok(program);
        };
        let given = self.find(input)?.1.dims().unwrap_or_default().to_vec();
        let dims = match (shaping, given.split_last()) {
            (_, None) => return Ok(program),
            (Shaping::Same, _) => given.clone(),
            (Shaping::LastAxis(extent), Some((_, outer))) => [outer, &[extent.into()]].concat(),
        };
        let input = &declared.inputs()[0];
        let mut signature = Signature::new().input(input.name(), spec(input).shape(given));
        for port in declared.outputs() {
            let shaped = spec(port).shape(dims.clone());
            let is_ours = |origin| matches!(origin, Origin::Output { node, .. } if node == index);
            for name in [node.name.to_owned(), format!("{}.{}", node.name, port.name())] {
                let known = self.origins.get_mut(&name).filter(|known| is_ours(known.0));
                known.into_iter().for_each(|known| known.1 = shaped.clone());
            }
            signature = signature.output(port.name(), shaped);
        }
        Ok(program.with_signature(signature))
    }

    /// Checked against the node's signature, if it has one.
    fn inputs(&self, node: &'a Node<'a>) -> anyhow::Result<Vec<(Option<&'a str>, Value)>> {
        let ports = node.signature().map(Signature::inputs);
        let wire = |(index, (name, reference)): (usize, &'a (Option<String>, Reference))| {
            let Some(ports) = ports else {
                return Ok((name.as_deref(), self.values[&self.find(reference)?.0]));
            };
            let port = port_for(ports, index, name.as_deref()).ok_or_else(|| {
                let problem = match name {
                    Some(name) => unknown("input", name, ports.iter().map(Port::name)),
                    None => {
                        let names: Vec<_> = ports.iter().map(Port::name).collect();
                        format!("it is given {} inputs, and has only {names:?}", node.inputs.len())
                    }
                };
                self.source.error(reference, format_args!("node {:?}: {problem}", node.name))
            })?;
            let role = format!("input {:?}", port.name());
            let is_mapped = node.mapping.as_ref().is_some_and(|it| it.takes_rows_of(index));
            let expected = if is_mapped { of_rows(spec(port)) } else { spec(port) };
            Ok((Some(port.name()), self.value(node, &role, reference, &expected)?))
        };
        let wired = node.inputs.iter().enumerate().map(wire).collect::<anyhow::Result<Vec<_>>>()?;
        let is_left = |port: &&Port| {
            !port.is_optional() && wired.iter().all(|(name, _)| *name != Some(port.name()))
        };
        match ports.into_iter().flatten().find(is_left) {
            Some(port) => {
                Err(node.table.error(format_args!("input {:?} is not wired", port.name())))
            }
            // A list stays one, so that the load can tell if it looks swapped.
            None if node.inputs.iter().all(|(name, _)| name.is_none()) => {
                Ok(wired.into_iter().map(|(_, value)| (None, value)).collect())
            }
            None => Ok(wired),
        }
    }

    fn value(
        &self,
        node: &Node<'_>,
        role: &str,
        reference: &Reference,
        expected: &Spec,
    ) -> anyhow::Result<Value> {
        let (origin, given) = self.find(reference)?;
        if !expected.overlaps(given) {
            let (node, value) = (node.name, reference.get_ref());
            let message = format_args!(
                "node {node:?}: {role}: expected {expected}, but {value:?} is {given}"
            );
            return Err(self.source.error(reference, message));
        }
        Ok(self.values[origin])
    }
}
