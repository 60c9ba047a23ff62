//! An operator, as the function that builds its kernel sees it.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;

use anyhow::Context as _;

use crate::analysis::Facts;
use crate::embedded::array::{Array, Type};
use crate::embedded::context::Context;
use crate::embedded::error::unsupported;
use crate::embedded::scope::{Constant, Scope};
use crate::embedded::value::Kernel;
use crate::proto::{Attribute, Operator};

/// It notes which attributes are read, so that one that no code knows is refused and not ignored.
pub(crate) struct Node<'a> {
    pub(crate) operator: &'a Operator,
    pub(crate) facts: &'a Facts<'a>,
    /// The model's own memory, for what is prepared at load.
    pub(crate) cx: Context<'a>,
    scope: &'a Scope<'a>,
    read: RefCell<Vec<&'a str>>,
    prepared: RefCell<Vec<usize>>,
}

impl<'a> Node<'a> {
    pub(crate) fn new(
        operator: &'a Operator,
        facts: &'a Facts<'a>,
        scope: &'a Scope<'a>,
        cx: Context<'a>,
    ) -> Self {
        // Opsets before 6 give every operator this hint about working in place.
        let read = vec!["consumed_inputs"].into();
        Self { operator, facts, cx, scope, read, prepared: RefCell::default() }
    }

    /// Checks that `kernel` does all that the operator asks. Returns the inputs that it has prepared, and
    /// so need not be given.
    pub(crate) fn finish(self, kernel: &Kernel) -> anyhow::Result<Vec<usize>> {
        let read = self.read.borrow();
        if let Some(other) = self.operator.attributes.iter().find(|own| !read.contains(&&*own.name))
        {
            unsupported!("with the attribute {:?}", other.name);
        }
        if let Some(index) =
            (kernel.outputs..self.operator.outputs.len()).find(|&index| self.wants(index))
        {
            unsupported!("with its output number {}", index + 1);
        }
        Ok(self.prepared.take())
    }

    pub(crate) fn opset(&self) -> i64 {
        self.facts.opset
    }

    pub(crate) fn has_input(&self, index: usize) -> bool {
        !self.operator.input(index).is_empty()
    }

    /// Whether something reads this output.
    pub(crate) fn wants(&self, output: usize) -> bool {
        self.operator.outputs.get(output).is_some_and(|name| !name.is_empty())
    }

    /// The type of an input, if it follows from the model.
    pub(crate) fn input_type(&self, index: usize) -> Option<Type> {
        Type::from_onnx(self.facts.input(self.operator, index).element?.into()).ok()
    }

    /// The rank of an input, if it follows from the model.
    pub(crate) fn input_rank(&self, index: usize) -> Option<usize> {
        Some(self.facts.input(self.operator, index).shape.as_ref()?.len())
    }

    /// Refuses at load what a kernel for `f32` would refuse at its first call.
    pub(crate) fn require_f32(&self, index: usize) -> anyhow::Result<()> {
        match self.input_type(index) {
            Some(ty) if ty.stored() != Type::F32 => unsupported!("with elements of type {ty}"),
            _ => Ok(()),
        }
    }

    pub(crate) fn refuse_input(&self, index: usize, name: &str) -> anyhow::Result<()> {
        if self.has_input(index) {
            unsupported!("with the input {name:?}");
        }
        Ok(())
    }

    pub(crate) fn constant(&self, index: usize) -> Option<&'a Constant> {
        Some(self.scope.constant(self.operator.input(index))?)
    }

    /// Whether the input is given, and only at run time.
    pub(crate) fn is_variable(&self, index: usize) -> bool {
        self.has_input(index) && self.constant(index).is_none()
    }

    /// What `prepare` makes of a constant input, which the kernel is then no longer given.
    pub(crate) fn prepare<P: Any + Send + Sync>(
        &self,
        index: usize,
        form: String,
        prepare: impl FnOnce(Array) -> anyhow::Result<P>,
    ) -> anyhow::Result<Arc<P>> {
        self.prepared.borrow_mut().push(index);
        self.constant(index)
            .context("the input is not a constant")?
            .prepared(self.cx, form, prepare)
    }

    pub(crate) fn attribute(&self, name: &str) -> Option<&'a Attribute> {
        self.operator.attribute(name).inspect(|found| self.read.borrow_mut().push(&found.name))
    }

    /// Accepts attributes that do not change the result here.
    pub(crate) fn ignore(&self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.attribute(name));
    }

    pub(crate) fn int(&self, name: &str) -> Option<i64> {
        Some(self.attribute(name)?.int.unwrap_or(0))
    }

    pub(crate) fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name).map_or(default, |value| value != 0)
    }

    /// An attribute that must be there, and at least 1.
    pub(crate) fn count(&self, name: &str) -> anyhow::Result<usize> {
        let count =
            self.int(name).and_then(|count| u32::try_from(count).ok()).filter(|&count| count > 0);
        Ok(count.with_context(|| format!("the attribute {name:?} must be a count above zero"))?
            as usize)
    }

    pub(crate) fn count_or(&self, name: &str, default: usize) -> anyhow::Result<usize> {
        if self.attribute(name).is_some() { self.count(name) } else { Ok(default) }
    }

    pub(crate) fn float(&self, name: &str) -> Option<f32> {
        Some(self.attribute(name)?.float.unwrap_or(0.0))
    }

    pub(crate) fn ints(&self, name: &str) -> Option<Vec<i64>> {
        Some(self.attribute(name)?.ints.clone())
    }

    pub(crate) fn floats(&self, name: &str) -> Option<Vec<f32>> {
        Some(self.attribute(name)?.floats.clone())
    }

    pub(crate) fn text(&self, name: &str) -> Option<&'a str> {
        str::from_utf8(self.attribute(name)?.string.as_deref().unwrap_or_default()).ok()
    }

    /// An attribute that names an element type. Zero names none.
    pub(crate) fn ty(&self, name: &str) -> anyhow::Result<Option<Type>> {
        self.int(name).filter(|&number| number != 0).map(Type::from_onnx).transpose()
    }

    /// What the attribute's text stands for. The first choice is the default.
    pub(crate) fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> anyhow::Result<T> {
        let text = self.text(name).unwrap_or(choices[0].0);
        match choices.iter().find(|(known, _)| *known == text) {
            Some(&(_, choice)) => Ok(choice),
            None => unsupported!("with {name} = {text:?}"),
        }
    }

    /// Refuses any other value of an integer attribute than its default.
    pub(crate) fn require_default(&self, name: &str, default: i64) -> anyhow::Result<()> {
        match self.int(name) {
            Some(other) if other != default => unsupported!("with {name} = {other}"),
            _ => Ok(()),
        }
    }
}
