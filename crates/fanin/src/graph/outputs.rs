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
    failures: Box<[Error]>,
}

impl Outputs {
    pub(crate) fn new(
        id: RunId,
        layout: Arc<OutputLayout>,
        values: OutputList,
        failures: Box<[Error]>,
    ) -> Self {
        Self { id, layout, values, failures }
    }

    /// The run's id.
    pub fn run_id(&self) -> RunId {
        self.id
    }

    /// The [version](crate::Plan::version) of the plan that computed all of these.
    pub fn version(&self) -> u64 {
        self.layout.version
    }

    /// What has failed without failing the run, in that order: [optional nodes](super::NodeBuilder::optional), branches
    /// of a [race](super::GraphBuilder::first_ok), and items of a map that keeps errors. Those in graphs that are nodes
    /// or the bodies of maps are here too. If there are any, the answer may be incomplete.
    pub fn failures(&self) -> &[Error] {
        &self.failures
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
    /// If the run did not return it, it has been taken, or it is not a `T`. If it is absent because an optional node has
    /// failed, this is that node's error. If it is absent for another reason, the kind is
    /// [`Skipped`](crate::ErrorKind::Skipped).
    pub fn get<T: 'static>(&self, key: impl Key<T>) -> Result<&T> {
        self.read(&key)
    }

    pub(crate) fn read<T: 'static>(&self, key: &impl Key<T>) -> Result<&T> {
        self.find(key).map(|(_, value)| value).map_err(|error| error.in_run(self.id))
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

    /// The value that `selector` stands for, whatever its type.
    pub(crate) fn present(&self, selector: &Selector<'_>) -> Result<&Data> {
        self.locate(selector).map(|(_, data)| data)
    }

    fn find<T: 'static>(&self, key: &impl AnyKey) -> Result<(usize, &T)> {
        let selector = key.selector();
        let (index, data) = self.locate(&selector)?;
        let wrong_type = || {
            let name = self.name(&selector, self.layout.values[index]);
            error!(InvalidInput, "output {name:?} is {}, not {}", data.ty(), Type::of::<T>())
        };
        Ok((index, data.get().ok_or_else(wrong_type)?))
    }

    fn locate(&self, selector: &Selector<'_>) -> Result<(usize, &Data)> {
        let value = self.layout.names.resolve(selector, || "the output that was read".into())?;
        let problem = |problem: &str| {
            error!(InvalidInput, "output {:?} {problem}", self.name(selector, value))
        };
        let index = self.layout.index_of(value).ok_or_else(|| problem("was not asked for"))?;
        let data = self.values[index].as_ref().ok_or_else(|| problem("has been taken already"))?;
        if data.is_absent() {
            let skipped = || {
                error!(
                    Skipped,
                    "output {:?} is absent: this run skipped it",
                    self.name(selector, value)
                )
            };
            return Err(data.failure().cloned().unwrap_or_else(skipped));
        }
        Ok((index, data))
    }

    fn name<'a>(&'a self, selector: &'a Selector<'_>, value: ValueId) -> &'a str {
        match selector {
            Selector::Name(name) => name,
            Selector::Handle { .. } => self.layout.names.of(value),
        }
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
