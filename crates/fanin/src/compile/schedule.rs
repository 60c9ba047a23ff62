//! Which nodes a request needs, and where each of their values goes.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::RwLock;
use smallvec::SmallVec;

use super::wire::Wiring;
use crate::Graph;
use crate::base::{NodeId, ValueId};
use crate::graph::outputs::OutputLayout;
use crate::graph::{Names, Origin};

/// How many schedules a plan keeps beside its default one. Callers choose their outputs, so without
/// a cap they could fill memory.
const CACHED: usize = 64;

// Aligned, to keep the reference count, which every run writes, off the lines that nodes read.
#[repr(align(128))]
pub(crate) struct Schedule {
    pub(crate) outputs: Arc<OutputLayout>,
    /// The nodes' outputs that the request supplies, sorted.
    supplied: Vec<ValueId>,
    /// The needed values that no node computes, sorted.
    pub(crate) sources: Vec<ValueId>,
    /// The needed nodes that wait for nothing.
    pub(crate) roots: Vec<NodeId>,
    /// The needed nodes that take their calls in order.
    pub(crate) in_order: Vec<NodeId>,
    /// The source nodes that every run must read at its start, which therefore keep their queues in step.
    pub(crate) in_step: Vec<NodeId>,
    pub(crate) steps: Vec<Step>,
    /// The needed races in order, each with its number of branches.
    pub(crate) races: Vec<(NodeId, usize)>,
    /// For each node, the races that are all that needs it. Empty if there are no races.
    races_of: Vec<RaceList>,
    /// Value `v` goes to `routes[route_starts[v]..route_starts[v + 1]]`.
    route_starts: Vec<usize>,
    routes: Vec<Route>,
}

/// Positions in a schedule's races, sorted.
type RaceList = SmallVec<[usize; 2]>;

#[derive(Clone, Copy, Default)]
pub(crate) struct Step {
    pub(crate) needed: bool,
    /// Whether the node may run in its parent's task.
    pub(crate) fused: bool,
    pub(crate) inputs: usize,
    /// How many edges must arrive, those for order alone included.
    pub(crate) edges: usize,
}

/// A value's routes stand in this order, so that its last reader gets the original reference.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Route {
    Order {
        node: NodeId,
    },
    Output {
        index: usize,
    },
    Input {
        node: NodeId,
        index: usize,
    },
    /// `race` is a position in the schedule's races.
    Branch {
        race: usize,
        index: usize,
    },
}

impl Schedule {
    fn new(
        graph: &Graph,
        wiring: &[Wiring],
        ScheduleOptions { names, version, fuse }: ScheduleOptions,
        outputs: Vec<ValueId>,
        supplied: Vec<ValueId>,
    ) -> Self {
        let producer = |value| producer(graph, &supplied, value);

        let mut steps = vec![Step::default(); wiring.len()];
        let mut edges: Vec<(ValueId, Route)> = outputs
            .iter()
            .zip(0..)
            .map(|(&value, index)| (value, Route::Output { index }))
            .collect();
        outputs
            .iter()
            .filter_map(|&value| producer(value))
            .for_each(|node| steps[node].needed = true);
        // Parents precede their children, so one backward pass finds every ancestor.
        for node in (0..steps.len()).rev() {
            if !steps[node].needed {
                continue;
            }
            let (inputs, after) = (&wiring[node].inputs, &wiring[node].after);
            edges.extend(
                inputs.iter().zip(0..).map(|(&value, index)| (value, Route::Input { node, index })),
            );
            edges.extend(after.iter().map(|&value| (value, Route::Order { node })));
            steps[node].inputs = inputs.len();
            steps[node].edges = inputs.len() + after.len();
            for parent in inputs.iter().chain(after).filter_map(|&value| producer(value)) {
                steps[parent].needed = true;
            }
        }
        let races: Vec<_> = (0..steps.len())
            .filter(|&node| steps[node].needed && graph.node(node).is_race())
            .map(|node| (node, wiring[node].inputs.len()))
            .collect();
        let race_at = |node| races.binary_search_by_key(&node, |&(race, _)| race).ok();
        for (_, route) in &mut edges {
            if let Route::Input { node, index } = *route
                && let Some(race) = race_at(node)
            {
                *route = Route::Branch { race, index };
            }
        }
        edges.sort_unstable();

        if fuse {
            let links = edges.iter().filter_map(|&(value, route)| match route {
                Route::Order { node } | Route::Input { node, .. } => Some((producer(value)?, node)),
                Route::Branch { race, .. } => Some((producer(value)?, races[race].0)),
                Route::Output { .. } => None,
            });
            mark_chains(&mut steps, links);
        }
        // A race's node gets one input, its result, from whichever node decides it.
        for &(node, _) in &races {
            steps[node] = Step { needed: true, fused: false, inputs: 1, edges: 1 };
        }

        let mut sources: Vec<_> = edges
            .iter()
            .map(|&(value, _)| value)
            .filter(|&value| producer(value).is_none())
            .collect();
        sources.dedup();
        let mut route_starts = vec![0; graph.values().len() + 1];
        edges.iter().for_each(|&(value, _)| route_starts[value + 1] += 1);
        (1..route_starts.len()).for_each(|value| route_starts[value] += route_starts[value - 1]);

        let mut schedule = Self {
            sources,
            races,
            races_of: Vec::new(),
            roots: (0..steps.len())
                .filter(|&node| steps[node].needed && steps[node].edges == 0)
                .collect(),
            in_order: (0..steps.len())
                .filter(|&node| steps[node].needed && graph.node(node).program.is_in_order())
                .collect(),
            in_step: Vec::new(),
            steps,
            route_starts,
            routes: edges.into_iter().map(|(_, route)| route).collect(),
            outputs: OutputLayout { names, version, values: outputs }.into(),
            supplied,
        };
        if !schedule.races.is_empty() {
            schedule.find_races(wiring);
        }
        let is_in_step =
            |&node: &NodeId| graph.node(node).is_plain_source() && schedule.is_sure_to_run(node);
        schedule.in_step = schedule.roots.iter().copied().filter(is_in_step).collect();
        schedule
    }

    /// A node is in the races that it leads to, unless it also leads to an output that is behind none of them.
    fn find_races(&mut self, wiring: &[Wiring]) {
        let mut races_of = vec![RaceList::new(); wiring.len()];
        for node in self.needed().rev() {
            let values = wiring[node].results().filter(|&value| !self.is_supplied(value));
            let mut own = RaceList::new();
            for route in values.flat_map(|value| self.routes(value)) {
                match *route {
                    Route::Branch { race, .. } => own.push(race),
                    Route::Input { node, .. } | Route::Order { node }
                        if !races_of[node].is_empty() =>
                    {
                        own.extend_from_slice(&races_of[node]);
                    }
                    _ => {
                        own.clear();
                        break;
                    }
                }
            }
            own.sort_unstable();
            own.dedup();
            races_of[node] = own;
        }
        self.races_of = races_of;
    }

    /// The races that are all that needs `node`.
    pub(crate) fn races_of(&self, node: NodeId) -> &[usize] {
        self.races_of.get(node).map_or(&[], |races| races)
    }

    /// Whether it is needed, and by more than races.
    pub(crate) fn is_sure_to_run(&self, node: NodeId) -> bool {
        self.steps[node].needed && self.races_of(node).is_empty()
    }

    /// The nodes that run or are skipped, parents first.
    pub(crate) fn needed(&self) -> impl DoubleEndedIterator<Item = NodeId> {
        (0..self.steps.len()).filter(|&node| self.steps[node].needed)
    }

    pub(crate) fn producer(&self, graph: &Graph, value: ValueId) -> Option<NodeId> {
        producer(graph, &self.supplied, value)
    }

    /// Whether the request's value takes the place of what the node computes.
    #[inline]
    pub(crate) fn is_supplied(&self, value: ValueId) -> bool {
        !self.supplied.is_empty() && self.supplied.binary_search(&value).is_ok()
    }

    #[inline]
    pub(crate) fn routes(&self, value: ValueId) -> &[Route] {
        &self.routes[self.route_starts[value]..self.route_starts[value + 1]]
    }
}

fn producer(graph: &Graph, supplied: &[ValueId], value: ValueId) -> Option<NodeId> {
    match graph.value(value).origin {
        Origin::Node(node) if supplied.binary_search(&value).is_err() => Some(node),
        _ => None,
    }
}

/// Fuses each node that has one parent, and is that parent's only child.
fn mark_chains(steps: &mut [Step], links: impl Iterator<Item = (NodeId, NodeId)>) {
    #[derive(Clone, Copy, PartialEq)]
    enum Neighbours {
        None,
        One(NodeId),
        Many,
    }
    let add = |known: &mut Neighbours, node| match *known {
        Neighbours::None => *known = Neighbours::One(node),
        Neighbours::One(same) if same == node => {}
        _ => *known = Neighbours::Many,
    };

    let mut parents = vec![Neighbours::None; steps.len()];
    let mut children = parents.clone();
    for (parent, child) in links {
        add(&mut parents[child], parent);
        add(&mut children[parent], child);
    }
    for (node, step) in steps.iter_mut().enumerate() {
        step.fused = matches!(parents[node], Neighbours::One(parent) if children[parent] == Neighbours::One(node));
    }
}

/// A plan's schedules. Finding one compares short lists of ids and hashes nothing.
pub(crate) struct Schedules {
    pub(crate) default: Arc<Schedule>,
    others: RwLock<VecDeque<Arc<Schedule>>>,
    options: ScheduleOptions,
}

/// What all of a plan's schedules have in common.
#[derive(Clone)]
pub(super) struct ScheduleOptions {
    pub(crate) names: Arc<Names>,
    pub(crate) version: u64,
    pub(crate) fuse: bool,
}

impl Schedules {
    pub(super) fn new(graph: &Graph, wiring: &[Wiring], options: ScheduleOptions) -> Self {
        let mut outputs: Vec<_> = graph.output_ids().collect();
        outputs.sort_unstable();
        outputs.dedup();
        let default = Arc::new(Schedule::new(graph, wiring, options.clone(), outputs, Vec::new()));
        Self { default, others: RwLock::default(), options }
    }

    /// Both lists must be sorted and free of repeats.
    pub(crate) fn get(
        &self,
        graph: &Graph,
        wiring: &[Wiring],
        outputs: &[ValueId],
        supplied: &[ValueId],
    ) -> Arc<Schedule> {
        let fits =
            |known: &&Arc<Schedule>| known.outputs.values == outputs && known.supplied == supplied;
        let default = Some(&self.default).filter(fits).cloned();
        if let Some(known) = default.or_else(|| self.others.read().iter().find(fits).cloned()) {
            return known;
        }
        let made = Arc::new(Schedule::new(
            graph,
            wiring,
            self.options.clone(),
            outputs.into(),
            supplied.into(),
        ));
        let mut others = self.others.write();
        others.truncate(CACHED - 1);
        others.push_front(made.clone());
        made
    }
}
