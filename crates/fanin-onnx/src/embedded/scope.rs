//! The constants that a graph can see while it is compiled.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::array::{Array, Shape, Type};
use super::context::Context;
use crate::proto::Weight;

/// A weight, or a value that follows from weights.
pub(super) struct Constant {
    id: usize,
    source: RefCell<Source>,
    /// Its packed forms by their descriptions, so that the operators that share it share those too.
    prepared: RefCell<HashMap<String, Arc<dyn Any + Send + Sync>>>,
}

/// A weight is kept only once an operator needs it as it is. Most are needed only packed.
enum Source {
    Unread(Box<Weight>),
    Read(Array),
}

impl Constant {
    /// Tells it from every other constant of the model, also from one of the same name in another subgraph.
    pub(super) fn id(&self) -> usize {
        self.id
    }

    /// Without reading it.
    pub(super) fn type_and_shape(&self) -> Option<(Type, Shape)> {
        match &*self.source.borrow() {
            Source::Unread(weight) => {
                let shape =
                    weight.dims.iter().map(|&dim| dim.try_into().ok()).collect::<Option<_>>();
                Type::from_onnx(weight.element_type.into()).ok().zip(shape)
            }
            Source::Read(array) => Some((array.ty(), array.shape().into())),
        }
    }

    /// Its elements, which are kept from now on. A transposed or sliced view is copied once, here, and
    /// not by every call. One that repeats elements stays a view.
    pub(super) fn array(&self, cx: Context<'_>) -> anyhow::Result<Array> {
        let array = self.read(cx)?;
        let repeats = array
            .shape()
            .iter()
            .zip(array.strides())
            .any(|(&extent, &stride)| extent > 1 && stride == 0);
        let array = if repeats { array } else { array.contiguous(cx)? };
        self.source.replace(Source::Read(array.clone()));
        Ok(array)
    }

    /// What `prepare` makes of it, which is done once for each `form`.
    pub(super) fn prepared<P: Any + Send + Sync>(
        &self,
        cx: Context<'_>,
        form: String,
        prepare: impl FnOnce(Array) -> anyhow::Result<P>,
    ) -> anyhow::Result<Arc<P>> {
        let known = self.prepared.borrow().get(&form).cloned();
        if let Some(Ok(known)) = known.map(Arc::downcast) {
            return Ok(known);
        }
        let prepared = Arc::new(prepare(self.read(cx)?)?);
        self.prepared.borrow_mut().insert(form, prepared.clone());
        Ok(prepared)
    }

    /// As [`Constant::array`], but a weight is not kept.
    pub(super) fn read(&self, cx: Context<'_>) -> anyhow::Result<Array> {
        match &*self.source.borrow() {
            Source::Unread(weight) => Array::from_weight(cx, weight),
            Source::Read(array) => Ok(array.clone()),
        }
    }
}

/// The names of one graph, inside those of the graphs around it.
#[derive(Default)]
pub(super) struct Scope<'a> {
    outer: Option<&'a Scope<'a>>,
    /// `None` for a value that is computed at run time, which hides any outer constant of its name.
    names: HashMap<String, Option<Rc<Constant>>>,
    /// How many constants all of the model's scopes have defined.
    count: Rc<Cell<usize>>,
}

impl<'a> Scope<'a> {
    pub(super) fn inside(outer: &'a Self) -> Self {
        Self { outer: Some(outer), names: HashMap::new(), count: outer.count.clone() }
    }

    pub(super) fn constant(&self, name: &str) -> Option<&Rc<Constant>> {
        match self.names.get(name) {
            Some(own) => own.as_ref(),
            None => self.outer?.constant(name),
        }
    }

    pub(super) fn define_variable(&mut self, name: &str) {
        self.names.insert(name.into(), None);
    }

    pub(super) fn define_weight(&mut self, name: &str, weight: Weight) {
        self.define(name, Source::Unread(weight.into()));
    }

    pub(super) fn define_array(&mut self, name: &str, array: Array) {
        self.define(name, Source::Read(array));
    }

    pub(super) fn define_alias(&mut self, name: &str, constant: Rc<Constant>) {
        self.names.insert(name.into(), Some(constant));
    }

    fn define(&mut self, name: &str, source: Source) {
        let id = self.count.replace(self.count.get() + 1);
        self.define_alias(
            name,
            Rc::new(Constant { id, source: source.into(), prepared: RefCell::default() }),
        );
    }
}
