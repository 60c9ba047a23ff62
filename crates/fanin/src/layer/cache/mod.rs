//! Keeps a node's results, and lets identical calls share one that is in flight.

mod flights;
mod kernel;
mod key;
mod store;

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use self::key::{Key, KeyFn};
use super::{Layer, Site};
use crate::{Call, Kernel};

/// How a node caches its results, for [`NodeBuilder::cache`](crate::graph::NodeBuilder::cache).
///
/// A call whose inputs equal an earlier call's gets that call's result. If the earlier call is
/// still in flight, the two share it. A shared call has no deadline, and is cancelled only when all
/// of its callers have left. Nodes inside it that [give up before the
/// deadline](crate::graph::NodeBuilder::give_up_before) use the first caller's deadline.
///
/// - A caller does not join a call of a lower priority, or one that has already taken longer than
///   the caller can wait.
/// - Errors are not cached, and neither is a result in which an optional node or an item of a map
///   has failed.
/// - Each [tenant](crate::Request::tenant) has its own results. A cache inside a batch that mixes
///   tenants is therefore bypassed, unless it is [shared across tenants](Cache::across_tenants).
/// - [`Plan::replace`](crate::Plan::replace) starts with an empty cache. Results that came from a
///   nested run are dropped when that run's plan is replaced.
/// - The kernel sees no [context](Call::context), unless the cache has a [key](Cache::key).
///
/// ```
/// # use std::time::Duration;
/// # use fanin::Cache;
/// let cache = Cache::new(64 << 20).ttl(Duration::from_secs(60));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Cache {
    bytes: u64,
    ttl: Option<Duration>,
    key: Option<Arc<KeyFn>>,
    is_across_tenants: bool,
}

impl Cache {
    /// Keeps at most `bytes` of results and their keys, and evicts those that are used least. The bytes are taken from the
    /// executor's [memory budget](crate::MemoryBudget) when the graph is loaded.
    ///
    /// A result is not stored if it is larger than the cache. A cache of 128 MiB or more is divided
    /// into up to 16 shards of at least 64 MiB each, and a result must fit in one shard.
    ///
    /// The load fails if the size of a result is not known: see [`GraphBuilder::weigh`](crate::GraphBuilder::weigh).
    pub fn new(bytes: u64) -> Self {
        Self { bytes, ttl: None, key: None, is_across_tenants: false }
    }

    /// Uses a result for at most this long after it was computed. By default it is used until it is evicted. With zero,
    /// only calls in flight are shared.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Tells calls apart by what `key` returns, in place of their inputs. It must cover all that the result depends on,
    /// contexts included.
    ///
    /// Without a key the inputs must be tensors, strings, integers, `bool`s or `char`s, or `Vec`s of strings or
    /// integers. Otherwise the load fails.
    ///
    /// ```
    /// struct User { id: u64 }
    ///
    /// let by_user = fanin::Cache::new(1 << 20).key(|call| Ok(call.value::<User>(0)?.id));
    /// ```
    pub fn key<K: Hash + Eq + Send + Sync + 'static>(
        self,
        key: impl Fn(&Call) -> anyhow::Result<K> + Send + Sync + 'static,
    ) -> Self {
        let add = move |call: &Call, whole: &mut Key| key(call).map(|own| whole.set_custom(own));
        Self { key: Some(Arc::new(add)), ..self }
    }

    /// Whether one tenant may get what was computed for another. Off by default, since the speed of an answer would tell
    /// it what others have asked.
    pub fn across_tenants(self, is_across_tenants: bool) -> Self {
        Self { is_across_tenants, ..self }
    }
}

impl Layer for Cache {
    fn wrap(&self, inner: Arc<dyn Kernel>, site: &Site) -> anyhow::Result<Arc<dyn Kernel>> {
        Ok(Arc::new(kernel::Cached::new(self, inner, site)?))
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("bytes", &self.bytes)
            .field("ttl", &self.ttl)
            .finish_non_exhaustive()
    }
}
