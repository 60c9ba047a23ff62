use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::engine::Schedule;
use crate::error::error;
use crate::graph::{AnyKey, Key, Selector};
use crate::{Data, Error, Result, RunId, Tensor, Type};

/// The values that a schedule returns, in its order.
pub(crate) type OutputList = SmallVec<[Option<Data>; 2]>;

/// What a successful run returns: exactly the values that it was asked for.
pub struct Outputs {
    id: RunId,
    schedule: Arc<Schedule>,
    values: OutputList,
}

impl Outputs {
    pub(crate) fn new(id: RunId, schedule: Arc<Schedule>, values: OutputList) -> Self {
        Self { id, schedule, values }
    }

    /// The run's id.
    pub fn run_id(&self) -> RunId {
        self.id
    }

    /// The tensor called `key`.
    ///
    /// # Errors
    /// As [`Outputs::get`].
    pub fn tensor(&self, key: impl Key<Tensor>) -> Result<&Tensor> {
        self.get(key)
    }

    /// The tensor or Rust value called `key`.
    ///
    /// # Errors
    /// If the run did not return it, it has been taken, or it is not a `T`.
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
        let names = &self.schedule.names;
        let selector = key.selector();
        let value = names.resolve(&selector, || "the output that was read".into())?;
        let problem = |problem: fmt::Arguments<'_>| -> Error {
            let name = match &selector {
                Selector::Name(name) => name,
                Selector::Handle { .. } => names.of(value),
            };
            error!(InvalidInput, "output {name:?}{problem}")
        };
        let index = self.schedule.output_index(value);
        let index = index.ok_or_else(|| problem(format_args!(" was not asked for")))?;
        let data = self.values[index].as_ref();
        let data = data.ok_or_else(|| problem(format_args!(" has been taken already")))?;
        let wrong_type = || problem(format_args!(" is {}, not {}", data.ty(), Type::of::<T>()));
        Ok((index, data.get().ok_or_else(wrong_type)?))
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Outputs of run {} ", self.id)?;
        let names = self.schedule.outputs().iter().map(|&id| self.schedule.names.of(id));
        let present =
            names.zip(&self.values).filter_map(|(name, data)| Some((name, data.as_ref()?)));
        f.debug_map().entries(present).finish()
    }
}
