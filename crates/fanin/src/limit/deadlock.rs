//! Finds nested runs that would wait for each other in a circle.
//!
//! A run that starts a nested run keeps what it holds: its slot on a device, and its turns at nodes that go in order.
//! Each such resource lists what its holders' nested runs need. That makes a wait-for graph, which may span executors.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

/// Something that only so many runs can hold at once.
pub(crate) struct Resource {
    /// For messages, such as `a slot of device "gpu"`.
    pub(crate) name: String,
    capacity: usize,
    /// What its holders' nested runs need, and how many need it.
    waits: Mutex<HashMap<Edge, (Arc<Resource>, usize)>>,
}

/// A holder, and the address of a resource that it waits for.
type Edge = (usize, usize);

/// One holder's share of a resource. The number tells it from the other holders.
pub(crate) type Hold = (Arc<Resource>, usize);

fn address(resource: &Arc<Resource>) -> usize {
    Arc::as_ptr(resource).addr()
}

impl Resource {
    pub(crate) fn new(name: String, capacity: usize) -> Arc<Self> {
        Arc::new(Self { name, capacity, waits: Mutex::default() })
    }
}

/// While it exists, the holder of one resource waits for a nested run that needs others.
pub(crate) struct NestedWait {
    hold: Hold,
    needed: Vec<Arc<Resource>>,
}

impl NestedWait {
    pub(crate) fn new(hold: Hold, needed: Vec<Arc<Resource>>) -> Self {
        let mut waits = hold.0.waits.lock();
        for resource in &needed {
            waits.entry((hold.1, address(resource))).or_insert((resource.clone(), 0)).1 += 1;
        }
        drop(waits);
        Self { hold, needed }
    }

    /// A resource that the nested run needs, and that none of its holders can ever free.
    ///
    /// Every wait is listed before it is checked. So of two that close a circle at once, at least one finds it.
    pub(crate) fn circle(&self) -> Option<&Resource> {
        // By address: each resource that is in reach, with what each of its holders needs.
        let (mut stuck, mut unseen) = (HashMap::new(), self.needed.clone());
        while let Some(resource) = unseen.pop() {
            stuck.entry(address(&resource)).or_insert_with(|| {
                let waits = resource.waits.lock();
                unseen.extend(waits.values().map(|(needed, _)| needed.clone()));
                (resource.clone(), waits.keys().copied().collect::<Vec<_>>())
            });
        }
        // One is free in the end unless all its holders wait for one that is stuck.
        let can_be_freed =
            |stuck: &HashMap<_, _>, (resource, waits): &(Arc<Resource>, Vec<Edge>)| {
                let blocked = waits.iter().filter(|(_, needed)| stuck.contains_key(needed));
                blocked.map(|(holder, _)| holder).collect::<HashSet<_>>().len() < resource.capacity
            };
        while let Some((&freed, _)) = stuck.iter().find(|(_, entry)| can_be_freed(&stuck, entry)) {
            stuck.remove(&freed);
        }
        self.needed
            .iter()
            .find(|needed| stuck.contains_key(&address(needed)))
            .map(|needed| &**needed)
    }
}

impl Drop for NestedWait {
    fn drop(&mut self) {
        let mut waits = self.hold.0.waits.lock();
        for key in self.needed.iter().map(|resource| (self.hold.1, address(resource))) {
            match waits.get_mut(&key) {
                Some((_, count @ 2..)) => *count -= 1,
                _ => _ = waits.remove(&key),
            }
        }
    }
}
