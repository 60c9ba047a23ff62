//! What tells one call from another. A key holds all of it, so two calls never share a result for a hash alone.

use std::any::Any;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use anyhow::{Context, bail};
use quick_cache::DefaultHashBuilder;

use super::Cache;
use crate::layer::{Site, SiteInput};
use crate::{Call, Data, Tensor, Type};

pub(super) type KeyFn = dyn Fn(&Call, &mut Key) -> anyhow::Result<()> + Send + Sync;
type WriteInput = fn(&Data, &mut Key) -> anyhow::Result<()>;

pub(super) struct Key {
    hash: u64,
    /// The tenant, and then what the inputs or the custom key have written.
    bytes: Vec<u8>,
    /// Kept to be compared, since its `Hash` need not cover all that its `Eq` does.
    custom: Option<Box<dyn CustomKey>>,
}

trait CustomKey: Any + Send + Sync {
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<K: Eq + Send + Sync + 'static> CustomKey for K {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

impl Key {
    pub(super) fn set_custom(&mut self, key: impl Hash + Eq + Send + Sync + 'static) {
        key.hash(self);
        self.custom = Some(Box::new(key));
    }

    /// A custom key is taken to hold about as much as it has written.
    pub(super) fn bytes(&self) -> usize {
        let custom = self.custom.as_ref().map_or(0, |key| size_of_val(&**key) + self.bytes.len());
        size_of::<Self>() + custom + self.bytes.capacity()
    }
}

/// `Hash` is the usual way for a value to give its bytes, and keeps one value's from running into the next's.
impl Hasher for Key {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        self.hash
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        let custom = self.custom.as_deref().zip(other.custom.as_deref());
        self.bytes == other.bytes && custom.is_none_or(|(ours, theirs)| ours.equals(theirs))
    }
}

impl Eq for Key {}

/// Makes the keys of one node's calls.
pub(super) struct Keys {
    source: Source,
    is_across_tenants: bool,
    hasher: DefaultHashBuilder,
}

enum Source {
    Custom(Arc<KeyFn>),
    /// Those that are not constants, by their positions.
    Inputs(Vec<(usize, WriteInput)>),
}

impl Keys {
    pub(super) fn new(options: &Cache, site: &Site) -> anyhow::Result<Self> {
        let wired = site
            .inputs()
            .iter()
            .enumerate()
            .filter_map(|(index, input)| Some((index, input.as_ref()?)));
        let mut inputs = Vec::new();
        for (index, SiteInput { port, .. }) in wired.filter(|(_, input)| !input.is_constant) {
            let (name, ty) = (port.name(), port.ty());
            if let Type::Channel(_) = ty {
                bail!(
                    "it emits to {name:?}, so it cannot be cached: a result from the cache would emit nothing"
                );
            }
            if options.key.is_none() {
                let unknown = || {
                    format!(
                        "its cache cannot compare {name:?}, which is {ty}: give it a key with `Cache::key`"
                    )
                };
                inputs.push((index, writer(ty).with_context(unknown)?));
            }
        }
        let source = options.key.clone().map_or(Source::Inputs(inputs), Source::Custom);
        Ok(Self {
            source,
            is_across_tenants: options.is_across_tenants,
            hasher: Default::default(),
        })
    }

    pub(super) fn is_custom(&self) -> bool {
        matches!(self.source, Source::Custom(_))
    }

    /// No key keeps tenants apart in a call that works for several.
    pub(super) fn can_tell(&self, call: &Call) -> bool {
        self.is_across_tenants || !call.mixes_tenants()
    }

    pub(super) fn of(&self, call: &Call) -> anyhow::Result<Key> {
        let mut key = Key { hash: 0, bytes: Vec::with_capacity(128), custom: None };
        call.tenant().filter(|_| !self.is_across_tenants).hash(&mut key);
        match &self.source {
            Source::Custom(add) => add(call, &mut key)?,
            Source::Inputs(inputs) => {
                for &(index, write) in inputs {
                    // A kernel can tell an input that has failed from one that was left out.
                    let failure =
                        call.input_failure(index).map(|error| (error.kind(), error.to_string()));
                    key.write_u8(u8::from(call.has_input(index)) + 2 * u8::from(failure.is_some()));
                    match failure {
                        Some(failure) => failure.hash(&mut key),
                        None if call.has_input(index) => write(call.data(index)?, &mut key)?,
                        None => {}
                    }
                }
            }
        }
        key.hash = self.hasher.hash_one(&key.bytes[..]);
        Ok(key)
    }
}

/// `None` unless the type's `Hash` is known to write all of a value.
fn writer(ty: &Type) -> Option<WriteInput> {
    fn of<T: Hash + 'static>(ty: &Type) -> Option<WriteInput> {
        let write: WriteInput = |data, key| {
            data.get::<T>().hash(key);
            Ok(())
        };
        (*ty == Type::of::<T>()).then_some(write)
    }
    macro_rules! any_of {
        ($($ty:ty),*) => { None$(.or_else(|| of::<$ty>(ty)).or_else(|| of::<Vec<$ty>>(ty)))* };
    }
    match ty {
        Type::Tensor(_) => Some(write_tensor),
        _ => any_of!(
            String,
            &str,
            Arc<str>,
            (),
            bool,
            char,
            u8,
            u16,
            u32,
            u64,
            u128,
            usize,
            i8,
            i16,
            i32,
            i64,
            i128,
            isize
        ),
    }
}

fn write_tensor(data: &Data, key: &mut Key) -> anyhow::Result<()> {
    Ok(data.get::<Tensor>().context("expected a tensor")?.hash_bits(key)?)
}
