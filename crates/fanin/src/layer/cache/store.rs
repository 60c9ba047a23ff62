//! The results that a cache keeps.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use quick_cache::{OptionsBuilder, Weighter};
use tokio::time::Instant;

use super::Cache;
use super::key::Key;
use crate::base::{Tasks, Weigher};
use crate::kernel::UsedVersion;
use crate::layer::Site;
use crate::layer::copy::copying;
use crate::layer::site::SiteOutput;
use crate::{Data, MemoryReservation, Reply, Tensor};

/// About what the table and the headers take for each result, and for each of its outputs.
const OVERHEAD: u64 = 160;
/// The least size of a shard. A result must fit in one.
const SHARD: u64 = 64 << 20;

pub(super) struct Store {
    entries: quick_cache::sync::Cache<Arc<Key>, Arc<Entry>, ByBytes>,
    /// One for each of the kernel's outputs.
    weighers: Vec<Weigher>,
    ttl: Option<Duration>,
    _memory: MemoryReservation,
}

pub(super) struct Entry {
    pub(super) reply: Reply,
    /// The versions of plans that it came from.
    pub(super) versions: Vec<UsedVersion>,
    expires: Option<Instant>,
    bytes: u64,
}

#[derive(Clone, Default)]
struct ByBytes;

impl Weighter<Arc<Key>, Arc<Entry>> for ByBytes {
    fn weight(&self, _: &Arc<Key>, entry: &Arc<Entry>) -> u64 {
        entry.bytes
    }
}

impl Store {
    pub(super) fn new(options: &Cache, site: &Site) -> anyhow::Result<Self> {
        let weigher = |output: &Option<SiteOutput>| match output {
            Some((port, Weigher::Unknown)) => {
                bail!(
                    "its cache cannot tell the size of {:?}, which is {}: say how with `GraphBuilder::weigh`",
                    port.name(),
                    port.ty()
                )
            }
            Some((_, weigher)) => Ok(weigher.clone()),
            None => Ok(Weigher::Tensor),
        };
        let weighers = site.outputs().iter().map(weigher).collect::<anyhow::Result<_>>()?;
        let _memory = site.memory().hold(options.bytes).context("no room for its cache")?;
        let layout = OptionsBuilder::new()
            .weight_capacity(options.bytes)
            .estimated_items_capacity((options.bytes / 2048).clamp(512, 1 << 24) as usize)
            .shards(1 << (options.bytes / SHARD).clamp(1, 16).ilog2())
            .build()?;
        let entries = quick_cache::sync::Cache::with_options(
            layout,
            ByBytes,
            Default::default(),
            Default::default(),
        );
        Ok(Self { entries, weighers, ttl: options.ttl, _memory })
    }

    /// `now` is asked only for an entry that can expire.
    pub(super) fn get(&self, key: &Key, now: impl FnOnce() -> Instant) -> Option<Arc<Entry>> {
        let entry = self.entries.get(key)?;
        let is_stale = entry.expires.is_some_and(|at| now() >= at)
            || entry.versions.iter().any(|it| it.is_replaced.get());
        if is_stale {
            self.entries.remove_if(key, |current| Arc::ptr_eq(current, &entry));
        }
        (!is_stale).then_some(entry)
    }

    /// Keeps copies of the tensors: the originals may be on a device, in a pool, or views of a whole batch.
    pub(super) async fn insert(
        &self,
        key: Arc<Key>,
        reply: &Reply,
        versions: Vec<UsedVersion>,
        (now, tasks): (Instant, &Tasks),
    ) -> anyhow::Result<()> {
        if self.ttl == Some(Duration::ZERO) {
            return Ok(());
        }
        let (mut outputs, mut bytes) = (reply.as_slice().to_vec(), OVERHEAD + key.bytes() as u64);
        for (index, output) in outputs.iter_mut().enumerate() {
            output.download().await?;
            bytes += OVERHEAD + self.weighers.get(index).unwrap_or(&Weigher::Tensor).weigh(output);
        }
        if bytes > self.entries.shard_capacity() {
            return Ok(());
        }
        let elements = outputs.iter().map(Data::size).sum();
        let copy = |output: Data| {
            anyhow::Ok(output.get().map(Tensor::to_mut).transpose()?.map_or(output, Data::from))
        };
        let reply = copying(tasks, elements, move || match <[Data; 1]>::try_from(outputs) {
            Ok([only]) => Ok(copy(only)?.into()),
            Err(outputs) => outputs.into_iter().map(copy).collect(),
        });
        let expires = self.ttl.and_then(|ttl| now.checked_add(ttl));
        self.entries.insert(key, Arc::new(Entry { reply: reply.await?, versions, expires, bytes }));
        Ok(())
    }
}
