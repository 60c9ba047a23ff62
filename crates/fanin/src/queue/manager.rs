use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, join, join_all};
use parking_lot::Mutex;

use super::channel::Channel;
use super::factory::HostFactory;
use super::options::HOST;
use super::{Queue, QueueFactory, QueueOptions, Unanswered};
use crate::base::{error, listing};
use crate::{Error, Result};

/// Keeps queues by name, and a factory for each device that stages batches. Clones are the same
/// manager.
#[derive(Clone)]
pub struct QueueManager(Arc<Mutex<Registry>>);

// Queues and factories are dropped outside its lock, since that runs their owners' code.
struct Registry {
    queues: BTreeMap<Arc<str>, Queue>,
    factories: BTreeMap<Arc<str>, Arc<Registered>>,
    /// Every queue that it has kept and that may still be uploading, removed ones included.
    staged: Vec<Weak<Channel>>,
    is_shut_down: bool,
}

struct Registered {
    factory: Arc<dyn QueueFactory>,
    /// Shared, so that a shutdown that is called again goes on where the last one gave up.
    stopping: Shared<BoxFuture<'static, ()>>,
}

impl Registered {
    fn new(factory: impl QueueFactory) -> Arc<Self> {
        let factory = Arc::new(factory);
        let stopped = factory.clone();
        Arc::new(Self { factory, stopping: async move { stopped.stop().await }.boxed().shared() })
    }
}

impl Registry {
    fn check_open(&self) -> Result<()> {
        if self.is_shut_down {
            return Err(error!(ShuttingDown, "the queue manager has been shut down"));
        }
        Ok(())
    }

    fn check_free(&self, name: &str) -> Result<()> {
        self.check_open()?;
        if self.queues.contains_key(name) {
            return Err(error!(InvalidOptions, "there is a queue named {name:?} already"));
        }
        Ok(())
    }

    fn unknown_queue(&self, name: &str) -> Error {
        let known = listing(self.queues.keys().map(|name| &**name));
        error!(UnknownQueue, "there is no queue {name:?} (queues: {known})")
    }

    fn unknown_device(&self, device: &str) -> Error {
        let known = listing(self.factories.keys().map(|name| &**name));
        error!(UnknownDevice, "device {device:?} has no queue factory (devices: {known})")
    }
}

impl QueueManager {
    /// A manager with no queues, and the factory of the device `"host"`.
    pub fn new() -> Self {
        let factories = [(HOST.into(), Registered::new(HostFactory))].into();
        let registry = Registry {
            queues: BTreeMap::new(),
            factories,
            staged: Vec::new(),
            is_shut_down: false,
        };
        Self(Arc::new(Mutex::new(registry)))
    }

    /// Sets the factory for queues that are created [`on`](QueueOptions::on) `device`.
    ///
    /// # Errors
    /// If the device has one already, or the manager has been shut down.
    pub fn register(&self, device: impl Into<Arc<str>>, factory: impl QueueFactory) -> Result<()> {
        let device = device.into();
        let mut registry = self.0.lock();
        registry.check_open()?;
        if registry.factories.contains_key(&device) {
            return Err(error!(InvalidOptions, "device {device:?} has a queue factory already"));
        }
        registry.factories.insert(device, Registered::new(factory));
        Ok(())
    }

    /// Forgets the factory of `device`, without stopping it. Its queues go on.
    ///
    /// # Errors
    /// [`UnknownDevice`](crate::ErrorKind::UnknownDevice) if it has none.
    pub fn unregister(&self, device: &str) -> Result<()> {
        let mut registry = self.0.lock();
        let removed = registry.factories.remove(device);
        let removed = removed.ok_or_else(|| registry.unknown_device(device));
        drop(registry);
        removed.map(drop)
    }

    /// Creates a queue, and keeps it under `name`.
    ///
    /// # Errors
    /// If the name is taken, the device has no factory, the manager has been shut down, or as
    /// [`Queue::with_factory`].
    pub fn create(&self, name: impl Into<Arc<str>>, options: QueueOptions) -> Result<Queue> {
        let name = name.into();
        let registered = {
            let registry = self.0.lock();
            registry.check_free(&name)?;
            let found = registry.factories.get(&options.device).cloned();
            found.ok_or_else(|| registry.unknown_device(&options.device))?
        };
        let queue = Queue::with_factory(name, options, &*registered.factory)?;
        self.adopt(&queue)?;
        Ok(queue)
    }

    /// Keeps a queue that was made elsewhere, under its own name.
    ///
    /// # Errors
    /// If the name is taken, or the manager has been shut down.
    pub fn adopt(&self, queue: &Queue) -> Result<()> {
        let mut registry = self.0.lock();
        registry.check_free(queue.name())?;
        registry.queues.insert(queue.name().into(), queue.clone());
        if queue.channel().uploader.is_some() {
            registry.staged.retain(|channel| channel.strong_count() > 0);
            registry.staged.push(Arc::downgrade(&queue.channel().shared));
        }
        Ok(())
    }

    /// The queue called `name`, which has its length, its capacity and `clear`.
    ///
    /// # Errors
    /// [`UnknownQueue`](crate::ErrorKind::UnknownQueue) if there is none.
    pub fn get(&self, name: &str) -> Result<Queue> {
        let registry = self.0.lock();
        registry.queues.get(name).cloned().ok_or_else(|| registry.unknown_queue(name))
    }

    /// Whether there is a queue called `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.0.lock().queues.contains_key(name)
    }

    /// Every queue, in order of name.
    pub fn queues(&self) -> Vec<Queue> {
        self.0.lock().queues.values().cloned().collect()
    }

    /// Frees the name and closes its queue, without waiting for producers. What was accepted can
    /// still be received, through the queue that is returned or an open consumer.
    ///
    /// # Errors
    /// [`UnknownQueue`](crate::ErrorKind::UnknownQueue) if there is no such queue.
    pub fn remove(&self, name: &str) -> Result<Queue> {
        let mut registry = self.0.lock();
        let queue = registry.queues.remove(name).ok_or_else(|| registry.unknown_queue(name))?;
        drop(registry);
        queue.close();
        Ok(queue)
    }

    /// As [`QueueManager::remove`], for every queue.
    pub fn remove_all(&self) -> Vec<Queue> {
        let queues = std::mem::take(&mut self.0.lock().queues);
        queues.into_values().inspect(Queue::close).collect()
    }

    /// Refuses new queues and [closes](Queue::close) every queue. Under the one `limit` it waits for
    /// their producers, and stops each factory after its last upload. Then it removes the queues.
    ///
    /// # Errors
    /// Who had not answered at the limit. The queues then stay, and a later call goes on waiting.
    ///
    /// # Panics
    /// Outside a Tokio runtime with timers.
    ///
    /// # Cancel safety
    /// From its first poll everything stays closed. Call it again to go on waiting.
    pub async fn shutdown_timeout(&self, limit: Duration) -> Result<(), Unanswered> {
        let (factories, staged) = {
            let mut registry = self.0.lock();
            registry.is_shut_down = true;
            (registry.factories.clone(), registry.staged.clone())
        };
        let queues = &self.queues();
        queues.iter().for_each(Queue::close);

        let producers =
            queues.iter().map(|queue| queue.channel().until(|state| state.producers.is_empty()));
        let devices = factories.iter().map(async |(device, registered)| {
            for channel in staged.iter().filter_map(Weak::upgrade) {
                // An adopted queue that names no device may be any factory's.
                let own = &channel.options.device;
                if **device != *HOST && (own == device || **own == *HOST) {
                    channel.until(|state| state.uploads == 0).await;
                }
            }
            registered.stopping.clone().await;
        });
        _ = tokio::time::timeout(limit, join(join_all(producers), join_all(devices))).await;

        let running = factories.iter().filter(|(_, entry)| entry.stopping.peek().is_none());
        Unanswered::check(limit, queues, running.map(|(device, _)| device.to_string()).collect())?;
        self.remove_all();
        Ok(())
    }

    /// Whether [`QueueManager::shutdown_timeout`] has begun.
    pub fn is_shut_down(&self) -> bool {
        self.0.lock().is_shut_down
    }
}

impl Default for QueueManager {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for QueueManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueueManager").field(&self.queues()).finish()
    }
}
