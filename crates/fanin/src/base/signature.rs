//! What a kernel takes and returns, and the check of data against it.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{Data, Dim, Spec, Tensor, Type};

/// A name and a type: one input or output of a kernel or a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub(crate) name: Arc<str>,
    pub(crate) ty: Type,
    pub(crate) is_optional: bool,
    hint: Hint,
}

/// How much of a port's shape only describes its tensors, and is not checked against them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hint {
    None,
    Names,
    Shape,
}

impl Port {
    /// A port that carries `ty`, usually a [`Spec`].
    pub fn new(name: impl Into<Arc<str>>, ty: impl Into<Type>) -> Self {
        let ty = ty.into();
        // A channel is absent if the caller does not read it.
        Self {
            name: name.into(),
            is_optional: matches!(ty, Type::Channel(_)),
            ty,
            hint: Hint::None,
        }
    }

    pub(crate) fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    /// Whether its value may be absent.
    pub fn is_optional(&self) -> bool {
        self.is_optional
    }

    /// The port's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the port is declared to carry.
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    /// Whether some of its shape is a [hint](Signature::hinted), which its tensors may contradict.
    pub fn is_hinted(&self) -> bool {
        self.hint != Hint::None
    }

    /// What the port is sure to carry: its [type](Port::ty) without the [hints](Signature::hinted).
    pub fn checked_ty(&self) -> Type {
        match (self.hint, self.ty.spec()) {
            (Hint::Names, _) => self.ty.without_names(),
            (Hint::Shape, Some(spec)) => spec.dtype().map_or_else(Spec::any, Spec::of).into(),
            _ => self.ty.clone(),
        }
    }

    /// Whether some value could pass through both.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.checked_ty().overlaps(&other.checked_ty())
    }

    /// This port's type, under another name.
    pub(crate) fn named(&self, name: Arc<str>) -> Self {
        Self { name, ..self.clone() }
    }

    pub(crate) fn without_names(&self) -> Self {
        Self { ty: self.ty.without_names(), ..self.clone() }
    }

    /// `None` unless it is a tensor of a known rank.
    pub(crate) fn dims(&self) -> Option<&[Dim]> {
        self.ty.spec()?.dims()
    }

    /// The port for any number of rows of this one's tensors. A scalar counts as one row.
    pub(crate) fn of_rows(&self) -> Self {
        let mut port = self.without_names();
        if let Some((spec, dims)) = port.ty.spec().and_then(|spec| Some((spec, spec.dims()?))) {
            port.ty = spec
                .clone()
                .shape([Dim::Free].into_iter().chain(dims.iter().skip(1).cloned()))
                .into();
        }
        Self { is_optional: false, ..port }
    }

    /// On a mismatch, gives the port's name, what was expected and what came.
    #[inline]
    pub(crate) fn check(&self, data: &Data) -> Result<(), String> {
        let fits = self.ty.admits(data) || self.is_optional && data.is_absent();
        if fits { Ok(()) } else { self.check_without_hints(data) }
    }

    #[cold]
    fn check_without_hints(&self, data: &Data) -> Result<(), String> {
        if self.checked_ty().admits(data) { Ok(()) } else { Err(self.mismatch(data)) }
    }

    #[cold]
    fn mismatch(&self, data: &Data) -> String {
        if data.is_absent() {
            return format!("{:?} is absent, but not declared optional", self.name);
        }
        format!("{:?}: expected {}, got {}", self.name, self.ty, data.ty())
    }
}

/// A kernel's inputs and outputs, in order.
///
/// The executor checks the wiring against it at load, and the data on every call, so a kernel
/// that declares one need not. Dimension names must agree within one call and mean nothing
/// outside it.
///
/// ```
/// # use fanin::{Signature, Spec};
/// let row_sums = Signature::new()
///     .input("matrix", Spec::f32().dim("rows").dim("columns"))
///     .output("sums", Spec::f32().dim("rows"));
/// assert_eq!(row_sums.outputs()[0].name(), "sums");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Signature {
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

impl Signature {
    /// No inputs and no outputs.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn from_ports(inputs: Vec<Port>, outputs: Vec<Port>) -> Self {
        Self { inputs, outputs }
    }

    /// Appends an input.
    pub fn input(mut self, name: impl Into<Arc<str>>, ty: impl Into<Type>) -> Self {
        self.inputs.push(Port::new(name, ty));
        self
    }

    /// Appends an output.
    pub fn output(mut self, name: impl Into<Arc<str>>, ty: impl Into<Type>) -> Self {
        self.outputs.push(Port::new(name, ty));
        self
    }

    /// Appends an input that the kernel can do without; see [`Call::has_input`](crate::Call::has_input).
    /// A node that is wired by name may leave it unwired.
    pub fn optional_input(mut self, name: impl Into<Arc<str>>, ty: impl Into<Type>) -> Self {
        self.inputs.push(Port::new(name, ty).optional());
        self
    }

    /// Appends an output for which the kernel may return [`Data::absent`].
    pub fn optional_output(mut self, name: impl Into<Arc<str>>, ty: impl Into<Type>) -> Self {
        self.outputs.push(Port::new(name, ty).optional());
        self
    }

    /// Makes hints of the shapes of the outputs declared so far, and of the names of the inputs'
    /// dimensions, as suits a file whose exporter may have got them wrong. Hints show in outlines and
    /// guide [padding](crate::Batching::pad), but no wiring and no call is refused for them.
    pub fn hinted(mut self) -> Self {
        self.inputs.iter_mut().for_each(|port| port.hint = Hint::Names);
        self.outputs.iter_mut().for_each(|port| port.hint = Hint::Shape);
        self
    }

    /// The inputs, in the order of [`Call::input`](crate::Call::input).
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs, in the order of the [`Reply`](crate::Reply).
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }
}

/// Checks data against ports that share their dimension names.
#[derive(Default)]
pub(crate) struct Checker<'a> {
    named: SmallVec<[NamedExtent<'a>; 4]>,
}

struct NamedExtent<'a> {
    name: &'a Arc<str>,
    extent: usize,
    set_by: &'a Port,
}

impl<'a> Checker<'a> {
    /// As [`Port::check`], and the named dimensions must agree with those seen so far.
    #[inline]
    pub(crate) fn check(&mut self, port: &'a Port, data: &Data) -> Result<(), String> {
        port.check(data)?;
        match port.ty.spec().and_then(|spec| spec.dims()).zip(data.get::<Tensor>()) {
            Some((dims, tensor)) => self.check_names(port, dims, tensor),
            None => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn check_tensor(&mut self, port: &'a Port, tensor: &Tensor) -> Result<(), String> {
        match port.ty.spec().filter(|spec| spec.admits(tensor)) {
            Some(spec) => self.check_names(port, spec.dims().unwrap_or_default(), tensor),
            None => Err(port.mismatch(&tensor.clone().into())),
        }
    }

    #[inline]
    fn check_names(
        &mut self,
        port: &'a Port,
        dims: &'a [Dim],
        tensor: &Tensor,
    ) -> Result<(), String> {
        for (dim, &extent) in dims.iter().zip(tensor.shape()) {
            let Dim::Named(name) = dim else { continue };
            match self.named.iter().find(|known| known.name == name) {
                _ if port.is_hinted() => {}
                None => self.named.push(NamedExtent { name, extent, set_by: port }),
                Some(known) if known.extent == extent => {}
                Some(known) => {
                    return Err(format!(
                        "{:?}: expected {} with {dim} = {} as in {:?}, got {tensor}",
                        port.name, port.ty, known.extent, known.set_by.name
                    ));
                }
            }
        }
        Ok(())
    }
}
