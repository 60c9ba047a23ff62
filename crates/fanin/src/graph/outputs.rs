use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{AnyKey, Key, Names, Selector};
use crate::base::{ValueId, error};
use crate::{Data, Element, Error, Result, RunId, Tensor, Type};

/// The values that a run returns, in the order of their [`OutputLayout`].
pub(crate) type OutputList = SmallVec<[Option<Data>; 2]>;

/// Which values a run returns, and what they are called.
// Aligned, to keep the reference count, which every run writes, off the lines that nodes read.
#[repr(align(128))]
pub(crate) struct OutputLayout {
    pub(crate) names: Arc<Names>,
    pub(crate) version: u64,
    /// Sorted.
    pub(crate) values: Vec<ValueId>,
}

impl OutputLayout {
    pub(crate) fn index_of(&self, value: ValueId) -> Option<usize> {
        self.values.binary_search(&value).ok()
    }
}

/// What a successful run returns: exactly the values that it was asked for.
pub struct Outputs {
    id: RunId,
    layout: Arc<OutputLayout>,
    values: OutputList,
}

impl Outputs {
    pub(crate) fn new(id: RunId, layout: Arc<OutputLayout>, values: OutputList) -> Self {
        Self { id, layout, values }
    }

    /// The run's id.
    pub fn run_id(&self) -> RunId {
        self.id
    }

    /// The [version](crate::Plan::version) of the plan that computed all of these.
    pub fn version(&self) -> u64 {
        self.layout.version
    }

    /// Whether `key` is here to be read: it was asked for, was not skipped, and has not been taken.
    pub fn contains(&self, key: impl AnyKey) -> bool {
        self.data(key).is_some_and(|data| !data.is_absent())
    }

    /// The value called `key`, whatever its type, and even if it is absent.
    pub(crate) fn data(&self, key: impl AnyKey) -> Option<&Data> {
        let value = self.layout.names.resolve(&key.selector(), String::new).ok()?;
        self.values[self.layout.index_of(value)?].as_ref()
    }

    /// The tensor called `key`.
    ///
    /// # Errors
    /// As [`Outputs::get`].
    pub fn tensor(&self, key: impl Key<Tensor>) -> Result<&Tensor> {
        self.get(key)
    }

    /// The elements of the tensor called `key`.
    ///
    /// # Errors
    /// As [`Outputs::get`], or if they are not of type `T` or not on the host.
    pub fn slice<T: Element>(&self, key: impl Key<Tensor>) -> Result<&[T]> {
        Ok(self.tensor(key)?.as_slice()?)
    }

    /// The tensor or Rust value called `key`.
    ///
    /// # Errors
    /// If the run did not return it, it has been taken, or it is not a `T`. If it is absent, the
    /// kind is [`Skipped`](crate::ErrorKind::Skipped).
    pub fn get<T: 'static>(&self, key: impl Key<T>) -> Result<&T> {
        self.find(&key).map(|(_, value)| value).map_err(|error| error.in_run(self.id))
    }

    /// Takes the tensor or Rust value called `key`. It is cloned only if still shared, as a
    /// constant is.
    ///
    /// # Errors
    /// As [`Outputs::get`].
    pub fn take<T: Clone + Send + Sync + 'static>(&mut self, key: impl Key<T>) -> Result<T> {
        self.take_as(&key, Data::into_value)
    }

    /// As [`Outputs::take`], for a type that is not `Clone`.
    ///
    /// # Errors
    /// As [`Outputs::get`].
    pub fn take_shared<T: Send + Sync + 'static>(&mut self, key: impl Key<T>) -> Result<Arc<T>> {
        self.take_as(&key, Data::into_shared)
    }

    fn take_as<T: 'static, R>(
        &mut self,
        key: &impl Key<T>,
        convert: impl FnOnce(Data) -> Result<R, Data>,
    ) -> Result<R> {
        let (index, _) = self.find::<T>(key).map_err(|error| error.in_run(self.id))?;
        let taken = self.values[index].take().and_then(|data| convert(data).ok());
        Ok(taken.expect("`find` saw a value of this type"))
    }

    fn find<T: 'static>(&self, key: &impl AnyKey) -> Result<(usize, &T)> {
        let names = &self.layout.names;
        let selector = key.selector();
        let value = names.resolve(&selector, || "the output that was read".into())?;
        let name = || match &selector {
            Selector::Name(name) => name,
            Selector::Handle { .. } => names.of(value),
        };
        let problem = |problem: fmt::Arguments<'_>| -> Error {
            error!(InvalidInput, "output {:?}{problem}", name())
        };
        let index = self.layout.index_of(value);
        let index = index.ok_or_else(|| problem(format_args!(" was not asked for")))?;
        let data = self.values[index].as_ref();
        let data = data.ok_or_else(|| problem(format_args!(" has been taken already")))?;
        let unfit = || match data.is_absent() {
            true => error!(Skipped, "output {:?} is absent: this run skipped it", name()),
            false => problem(format_args!(" is {}, not {}", data.ty(), Type::of::<T>())),
        };
        Ok((index, data.get().ok_or_else(unfit)?))
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Outputs of run {} ", self.id)?;
        let names = self.layout.values.iter().map(|&id| self.layout.names.of(id));
        let present =
            names.zip(&self.values).filter_map(|(name, data)| Some((name, data.as_ref()?)));
        f.debug_map().entries(present).finish()
    }
}
