//! What several kernels on one device have in common, such as a model's weights.

use std::any::Any;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::attached::DeviceMemory;

/// One shared value. The kernels that use it hold it, and its device only lists it.
pub(super) struct SharedValue {
    key: Box<dyn Any + Send + Sync>,
    /// The memory is second, so that it is not offered again before it is free.
    pub(super) loaded: OnceCell<(Arc<dyn Any + Send + Sync>, DeviceMemory)>,
}

#[derive(Default)]
pub(super) struct SharedValues(Mutex<Vec<Weak<SharedValue>>>);

impl SharedValues {
    /// The one with this key, or else a new one that is not loaded.
    pub(super) fn get<K: PartialEq + Send + Sync + 'static>(&self, key: K) -> Arc<SharedValue> {
        let mut values = self.0.lock();
        values.retain(|value| value.strong_count() > 0);
        // Dropped after the lock, since one of these may be the last handle.
        let known: Vec<_> = values.iter().filter_map(Weak::upgrade).collect();
        let found = known.iter().find(|value| value.key.downcast_ref() == Some(&key)).cloned();
        let value = found.unwrap_or_else(|| {
            let value = Arc::new(SharedValue { key: Box::new(key), loaded: OnceCell::new() });
            values.push(Arc::downgrade(&value));
            value
        });
        drop(values);
        value
    }
}
