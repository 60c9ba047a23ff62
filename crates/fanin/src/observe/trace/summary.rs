//! A trace's events, added up by graph and node.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::time::Duration;

use super::{Event, Phase};
use crate::ErrorKind;

/// What [`Trace::summary`](super::Trace::summary) gives. `{}` prints it as tables.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// By name, nested ones included.
    pub graphs: Vec<GraphSummary>,
    /// How many events are left out because the trace was full.
    pub dropped: u64,
}

/// The runs of one graph. Times are sums over them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GraphSummary {
    /// The graph's name.
    pub name: String,
    /// How many runs have been answered.
    pub runs: u32,
    /// From their start to their answer.
    pub time: Duration,
    /// The part of that which they waited for admission.
    pub admission: Duration,
    /// Those that have run, parents first.
    pub nodes: Vec<NodeSummary>,
    /// The node that ended last, the parent that it waited for longest, and so on, from the first to the
    /// last. Of several runs, the path that most took.
    pub critical_path: Vec<String>,
}

/// One node in all runs of its graph. Times are sums over them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct NodeSummary {
    /// The node's name.
    pub name: String,
    /// In how many runs it took part.
    pub runs: u32,
    /// From its last input to its outputs.
    pub time: Duration,
    /// Waiting for its device.
    pub waiting: Duration,
    /// Copying to or from its device.
    pub copying: Duration,
    /// In its kernel, less copies. A batch counts once.
    pub computing: Duration,
    /// Its part of the graph's copying and computing, from 0 to 1.
    pub share: f64,
}

impl Summary {
    pub(super) fn new(events: &[Event], dropped: u64) -> Self {
        let mut graphs = BTreeMap::<_, Vec<_>>::new();
        events.iter().for_each(|event| graphs.entry(&*event.graph).or_default().push(event));
        let graphs = graphs.into_iter().map(|(name, events)| GraphSummary::new(name, &events));
        Self { graphs: graphs.collect(), dropped }
    }
}

impl GraphSummary {
    fn new(name: &str, events: &[&Event]) -> Self {
        let mut graph =
            Self { name: name.into(), critical_path: critical_path(events), ..Self::default() };
        let mut positions = HashMap::new();
        // A copy inside a call ends before it.
        let mut copies = HashMap::<_, Vec<&Event>>::new();
        for &event in events {
            match event.phase {
                Phase::Run => {
                    (graph.runs, graph.time) = (graph.runs + 1, graph.time + event.duration)
                }
                Phase::Admission => graph.admission += event.duration,
                _ => {}
            }
            let Some(name) = event.node.as_deref().filter(|_| !event.is_skipped) else { continue };
            let position = *positions.entry(name).or_insert_with(|| {
                graph.nodes.push(NodeSummary { name: name.into(), ..NodeSummary::default() });
                graph.nodes.len() - 1
            });
            let node = &mut graph.nodes[position];
            match event.phase {
                Phase::Node => (node.runs, node.time) = (node.runs + 1, node.time + event.duration),
                Phase::Wait => node.waiting += event.duration,
                Phase::Copy => {
                    node.copying += event.duration;
                    copies.entry((event.serial, name)).or_default().push(event);
                }
                Phase::Compute => {
                    let earlier = copies.remove(&(event.serial, name)).unwrap_or_default();
                    let inside = earlier.iter().filter(|copy| copy.start >= event.start);
                    node.computing +=
                        event.duration.saturating_sub(inside.map(|it| it.duration).sum());
                }
                _ => {}
            }
        }
        let busy = |node: &NodeSummary| node.copying + node.computing;
        let total = graph.nodes.iter().map(busy).sum::<Duration>().max(Duration::from_nanos(1));
        graph.nodes.iter_mut().for_each(|node| node.share = busy(node).div_duration_f64(total));
        graph
    }
}

fn critical_path(events: &[&Event]) -> Vec<String> {
    // Events stand in the order of their ends, so a later position means a later end.
    let nodes: Vec<_> = events.iter().filter(|event| event.phase == Phase::Node).collect();
    let positions: HashMap<_, _> = nodes.iter().map(|it| (it.serial, &it.name)).zip(0..).collect();
    // The losers of a race end after it.
    let waited_for = nodes.iter().zip(0..).filter(|(it, _)| it.error != Some(ErrorKind::Cancelled));
    let last_of_run: HashMap<_, usize> = waited_for.map(|(it, at)| (it.serial, at)).collect();
    let last_parent = |&child: &usize| {
        let Event { serial, parents, .. } = nodes[child];
        let parents = parents.iter().filter_map(|name| positions.get(&(*serial, name))).copied();
        parents
            .filter(|&parent| parent < child && nodes[parent].error != Some(ErrorKind::Cancelled))
            .max()
    };
    let mut counts = BTreeMap::<Vec<_>, u32>::new();
    for last in last_of_run.into_values() {
        let path = std::iter::successors(Some(last), last_parent).map(|at| nodes[at]);
        let path = path.filter(|node| !node.is_skipped).map(|node| &*node.name);
        *counts.entry(path.collect()).or_default() += 1;
    }
    let most_taken = counts.into_iter().max_by_key(|(path, count)| (*count, path.len()));
    most_taken.into_iter().flat_map(|(path, _)| path).rev().map(String::from).collect()
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.graphs.iter().try_for_each(|graph| graph.fmt(f))?;
        match self.dropped {
            0 => Ok(()),
            dropped => writeln!(f, "The trace was full: {dropped} later events are left out."),
        }
    }
}

/// With the mean of each time.
impl fmt::Display for GraphSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mean = |sum: Duration, count: u32| format!("{:.1?}", sum / count.max(1));
        let Self { name, runs, time, admission, .. } = self;
        let (time, admission) = (mean(*time, *runs), mean(*admission, *runs));
        let count = if *runs == 1 { "1 run of".into() } else { format!("{runs} runs, each") };
        writeln!(
            f,
            "{}: {count} {time}, with {admission} waiting for admission",
            name.escape_debug()
        )?;
        if self.nodes.is_empty() {
            return Ok(());
        }
        let names: Vec<_> =
            self.nodes.iter().map(|it| it.name.escape_debug().to_string()).collect();
        let width = names.iter().map(|name| name.chars().count()).fold(4, usize::max);
        writeln!(f, "  {:width$}     runs   waiting   copying  computing   share", "node")?;
        for (node, name) in self.nodes.iter().zip(names) {
            let [waiting, copying, computing] =
                [node.waiting, node.copying, node.computing].map(|sum| mean(sum, node.runs));
            let (runs, share) = (node.runs, 100.0 * node.share);
            writeln!(
                f,
                "  {name:width$} {runs:8} {waiting:>9} {copying:>9} {computing:>10} {share:6.1}%"
            )?;
        }
        writeln!(f, "  critical path: {}", self.critical_path.join(" > ").escape_debug())
    }
}
