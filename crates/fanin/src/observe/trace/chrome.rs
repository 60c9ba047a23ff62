//! Chrome's trace format.
//!
//! Slices on one thread of that format must nest, and arrows attach only to slices. So slices go on
//! made-up lanes that never overlap, and runs and waits, which overlap freely, are async pairs.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};
use std::fmt::{self, Write as _};
use std::io::{self, Write};

use super::{Event, Phase};

/// In nanoseconds: the shortest slice and the least gap, which survive an importer's rounding.
const GRAIN: u128 = 4;

pub(super) fn write(out: &mut impl Write, events: &[Event], dropped: u64) -> io::Result<()> {
    let mut sorted: Vec<_> = events.iter().collect();
    sorted.sort_by_key(|event| event.start);
    write!(
        out,
        r#"{{"displayTimeUnit":"ms","otherData":{{"droppedEvents":{dropped}}},"traceEvents":["#
    )?;
    let mut file = File { out, separator: "\n", groups: HashMap::new(), ids: 0 };
    let mut nodes = HashMap::new();
    for &event in &sorted {
        let start = (event.start - sorted[0].start).as_nanos();
        let slice = file.event(event, start)?;
        nodes.extend((event.phase == Phase::Node).then_some(((event.serial, &event.name), slice)));
    }
    for child in sorted.iter().filter(|event| event.phase == Phase::Node) {
        for from in child.parents.iter().filter_map(|parent| nodes.get(&(child.serial, parent))) {
            // A race does not wait for its losers.
            let to = &nodes[&(child.serial, &child.name)];
            if from.end <= to.start + GRAIN {
                file.arrow(from, to)?;
            }
        }
    }
    writeln!(out, "\n]}}")?;
    out.flush()
}

struct File<'a, W> {
    out: &'a mut W,
    separator: &'static str,
    groups: HashMap<String, Group>,
    ids: u64,
}

/// A process of the format.
#[derive(Default)]
struct Group {
    pid: usize,
    /// Each lane that is in use, with the time at which it is free again.
    busy: BinaryHeap<Reverse<(u128, usize)>>,
    free: BTreeSet<usize>,
}

struct Slice {
    pid: usize,
    tid: usize,
    start: u128,
    end: u128,
}

impl<W: Write> File<'_, W> {
    fn event(&mut self, event: &Event, start: u128) -> io::Result<Slice> {
        let (graph, place) = (&event.graph, event.place.as_deref().unwrap_or("unnamed"));
        let (category, group, name) = match (event.phase, &event.name) {
            (Phase::Run, _) => ("run", format!("graph {graph}"), format!("run {}", event.run_id)),
            (Phase::Admission, _) => {
                ("admission", format!("graph {graph}"), "wait for admission".into())
            }
            (Phase::Node, name) if event.is_skipped => {
                ("skipped", format!("graph {graph}"), format!("{name} is skipped"))
            }
            (Phase::Node, name) => ("node", format!("graph {graph}"), name.to_string()),
            (Phase::Wait, name) => ("wait", format!("graph {graph}"), format!("{name} waits")),
            (Phase::Copy, name) => ("copy", "copies".into(), name.to_string()),
            (Phase::Compute, name) => {
                ("compute", format!("device {place}"), format!("{name} computes"))
            }
            (Phase::Job, name) => ("job", format!("thread {place}"), format!("{name} works")),
            (Phase::Mark, name) => (
                "mark",
                format!("graph {graph}"),
                format!("{}: {name}", event.node.as_deref().unwrap_or_default()),
            ),
            (Phase::Custom, name) => ("custom", format!("thread {place}"), name.to_string()),
        };
        let end = start + event.duration.as_nanos().max(GRAIN);
        let pid = self.pid(&group)?;
        let head = format!(r#""name":{},"cat":"{category}","pid":{pid}"#, Text(&name));
        let (ts, args) = (Micros(start), Args(event));
        if matches!(event.phase, Phase::Run | Phase::Admission | Phase::Wait) {
            let id = self.next_id();
            let head = format!(r#"{head},"tid":{pid},"id":{id}"#);
            self.object(format_args!(r#""ph":"b",{head},"ts":{ts},"args":{args}"#))?;
            self.object(format_args!(r#""ph":"e",{head},"ts":{}"#, Micros(end)))?;
            return Ok(Slice { pid, tid: pid, start, end });
        }
        let (tid, dur) = (self.lane(&group, start, end)?, Micros(end - start));
        self.object(format_args!(
            r#""ph":"X",{head},"tid":{tid},"ts":{ts},"dur":{dur},"args":{args}"#
        ))?;
        Ok(Slice { pid, tid, start, end })
    }

    /// Both ends lie just inside their slices.
    fn arrow(&mut self, from: &Slice, to: &Slice) -> io::Result<()> {
        let id = self.next_id();
        let ends =
            [(r#""s""#, from, from.end - GRAIN / 2), (r#""f","bp":"e""#, to, to.start + GRAIN / 2)];
        ends.into_iter().try_for_each(|(ph, Slice { pid, tid, .. }, at)| {
            let ts = Micros(at);
            self.object(format_args!(
                r#""ph":{ph},"name":"edge","cat":"edge","id":{id},"pid":{pid},"tid":{tid},"ts":{ts}"#
            ))
        })
    }

    fn pid(&mut self, group: &str) -> io::Result<usize> {
        if let Some(known) = self.groups.get(group) {
            return Ok(known.pid);
        }
        // Thread ids follow it, and must be unique over all processes.
        let pid = (self.groups.len() + 1) * 1_000_000;
        self.groups.insert(group.into(), Group { pid, ..Group::default() });
        self.label("process", pid, pid, group).map(|()| pid)
    }

    /// The first lane of `group` that is free. Slices come in the order of their starts.
    fn lane(&mut self, group: &str, start: u128, end: u128) -> io::Result<usize> {
        let Group { pid, busy, free } = self.groups.get_mut(group).expect("it has a pid");
        while let Some(&Reverse((until, lane))) = busy.peek()
            && until <= start
        {
            busy.pop();
            free.insert(lane);
        }
        let (pid, reused) = (*pid, free.pop_first());
        let lane = reused.unwrap_or(busy.len() + 1);
        busy.push(Reverse((end + GRAIN, lane)));
        if reused.is_none() {
            self.label("thread", pid, pid + lane, &format!("lane {lane}"))?;
        }
        Ok(pid + lane)
    }

    fn label(&mut self, of: &str, pid: usize, tid: usize, name: &str) -> io::Result<()> {
        let name = Text(name);
        self.object(format_args!(
            r#""ph":"M","name":"{of}_name","pid":{pid},"tid":{tid},"args":{{"name":{name}}}"#
        ))
    }

    fn next_id(&mut self) -> u64 {
        self.ids += 1;
        self.ids
    }

    fn object(&mut self, fields: fmt::Arguments<'_>) -> io::Result<()> {
        write!(self.out, "{}{{{fields}}}", std::mem::replace(&mut self.separator, ",\n"))
    }
}

struct Args<'a>(&'a Event);

impl fmt::Display for Args<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Event { graph, run_id, tenant, node, place, members, error, .. } = self.0;
        write!(f, r#"{{"graph":{},"run":"{run_id}""#, Text(graph))?;
        tenant.iter().try_for_each(|tenant| write!(f, r#","tenant":{}"#, Text(tenant)))?;
        node.iter().try_for_each(|node| write!(f, r#","node":{}"#, Text(node)))?;
        place.iter().try_for_each(|place| write!(f, r#","on":{}"#, Text(place)))?;
        error.iter().try_for_each(|error| write!(f, r#","error":"{error:?}""#))?;
        if *members > 1 {
            write!(f, r#","batch":{members}"#)?;
        }
        f.write_char('}')
    }
}

/// Nanoseconds, written as microseconds.
struct Micros(u128);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

/// A JSON string.
struct Text<'a>(&'a str);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|char| match char {
            '"' | '\\' => write!(f, "\\{char}"),
            _ if char.is_control() => write!(f, "\\u{:04x}", u32::from(char)),
            _ => f.write_char(char),
        })?;
        f.write_char('"')
    }
}
