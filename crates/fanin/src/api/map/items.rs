//! Taking a map's inputs apart into items, and putting the items' results together.

use crate::base::error;
use crate::layer::copy::{Extents, MOST_EMPTY_ROWS, Side, Stack, assemble};
use crate::{Call, DType, Data, Dim, Port, Reply, Result, Spec, Tensor, Type};

pub(super) type Items = Box<dyn ExactSizeIterator<Item = Data> + Send>;

/// How one of a map's inputs goes to its runs.
#[derive(Clone)]
pub(super) enum Spread {
    List { list: Type, item: Type, split: fn(Data) -> Items },
    Rows,
    Shared,
}

impl Spread {
    pub(super) fn list<T: Clone + Send + Sync + 'static>() -> Self {
        let split = |list: Data| -> Items {
            let list: Vec<T> = list.into_value().expect("the map's signature has checked the type");
            Box::new(list.into_iter().map(Data::new))
        };
        Self::List { list: Type::of::<Vec<T>>(), item: Type::of::<T>(), split }
    }

    /// The map's own port for the body's `input`.
    pub(super) fn port(&self, input: &Port) -> Result<Port> {
        let (item, port) = match self {
            Self::List { list, item, .. } => {
                (item.clone(), Port::new(input.name.clone(), list.clone()))
            }
            Self::Rows => (Type::of::<Tensor>(), input.of_rows()),
            Self::Shared => return Ok(input.without_names()),
        };
        if let (Self::Rows, Some([] | [Dim::Fixed(0 | 2..), ..])) =
            (self, input.checked_ty().spec().and_then(Spec::dims))
        {
            let (name, ty) = (input.name(), input.ty());
            return Err(error!(
                InvalidGraph,
                "the body's input {name:?} is {ty}, but a row has a first axis of extent 1"
            ));
        }
        expect_type("input", input, &item).map(|()| port)
    }

    /// Gives `data` back if it is shared.
    pub(super) fn split(&self, name: &str, data: Data) -> Result<Result<Items, Data>> {
        let tensor: Tensor = match self {
            Self::List { split, .. } => return Ok(Ok(split(data))),
            Self::Shared => return Ok(Err(data)),
            Self::Rows => data.into_value().expect("the map's signature has checked the type"),
        };
        match tensor.shape().first() {
            None => Err(error!(InvalidInput, "input {name:?} is a scalar, which has no rows")),
            Some(&rows) if tensor.is_empty() && rows > MOST_EMPTY_ROWS => Err(error!(
                InvalidInput,
                "input {name:?} has {rows} empty rows, and at most {MOST_EMPTY_ROWS} are mapped"
            )),
            Some(&rows) => {
                let row = move |row| tensor.rows(row..row + 1).expect("it has that row").into();
                Ok(Ok(Box::new((0..rows).map(row))))
            }
        }
    }
}

fn expect_type(side: &str, port: &Port, expected: &Type) -> Result<()> {
    match port.checked_ty().overlaps(expected) {
        true => Ok(()),
        false => Err(error!(
            InvalidGraph,
            "the body's {side} {:?} is {}, not {expected}",
            port.name(),
            port.ty()
        )),
    }
}

/// How a map makes its outputs from those of its runs.
#[derive(Clone)]
pub(super) enum Gather {
    List { list: Type, item: Type, keeps_errors: bool, join: fn(Vec<Result<Data>>) -> Result<Data> },
    Stack,
}

fn typed<T: Clone + Send + Sync + 'static>(result: Result<Data>) -> Result<T> {
    result?
        .into_value()
        .map_err(|data| error!(InvalidReply, "an item gave {}, not {}", data.ty(), Type::of::<T>()))
}

impl Gather {
    pub(super) fn values<T: Clone + Send + Sync + 'static>() -> Self {
        let join = |results: Vec<_>| {
            results.into_iter().map(typed).collect::<Result<Vec<T>>>().map(Data::new)
        };
        Self::List { list: Type::of::<Vec<T>>(), item: Type::of::<T>(), keeps_errors: false, join }
    }

    pub(super) fn results<T: Clone + Send + Sync + 'static>() -> Self {
        let join = |results: Vec<_>| {
            Ok(Data::new(results.into_iter().map(typed).collect::<Vec<Result<T>>>()))
        };
        Self::List {
            list: Type::of::<Vec<Result<T>>>(),
            item: Type::of::<T>(),
            keeps_errors: true,
            join,
        }
    }

    pub(super) fn keeps_errors(&self) -> bool {
        matches!(self, Self::List { keeps_errors: true, .. })
    }

    /// The map's own port for the body's `output`.
    pub(super) fn port(&self, output: &Port) -> Result<Port> {
        let (item, port) = match self {
            Self::List { list, item, .. } => {
                (item.clone(), Port::new(output.name.clone(), list.clone()))
            }
            Self::Stack => (Type::of::<Tensor>(), output.of_rows()),
        };
        expect_type("output", output, &item).map(|()| port)
    }

    /// `results` has, for each of the map's `ports`, what each item gave.
    pub(super) async fn join(
        &self,
        call: Call,
        ports: &[Port],
        results: Vec<Vec<Result<Data>>>,
    ) -> anyhow::Result<Reply> {
        if let Self::List { join, .. } = self {
            return Ok(results.into_iter().map(join).collect::<Result<_>>()?);
        }
        let (mut outputs, mut stacks) = (vec![Data::absent(); ports.len()], Vec::new());
        for (index, (port, results)) in ports.iter().zip(results).enumerate() {
            let parts = results
                .into_iter()
                .map(|result| as_rows(typed(result)?))
                .collect::<Result<Vec<_>>>()?;
            match parts.is_empty() {
                true => outputs[index] = without_rows(&call, index, port)?,
                false => stacks.push(Stack { index, shape: stacked_shape(port, &parts)?, parts }),
            }
        }
        assemble(call, outputs, stacks, Side::End).await
    }
}

fn as_rows(tensor: Tensor) -> Result<Tensor> {
    if tensor.shape().is_empty() { Ok(tensor.reshape([1])?) } else { Ok(tensor) }
}

fn stacked_shape(port: &Port, parts: &[Tensor]) -> Result<Extents> {
    let first = &parts[0];
    let is_unlike =
        |part: &Tensor| part.dtype() != first.dtype() || part.shape()[1..] != first.shape()[1..];
    if let Some(item) = parts.iter().position(is_unlike) {
        let (name, other) = (port.name(), &parts[item]);
        return Err(error!(
            InvalidReply,
            "the rows of {name:?} cannot be stacked: item 0 gave {first}, and item {item} {other}"
        ));
    }
    let mut shape = Extents::from(first.shape());
    shape[0] = parts.iter().fold(0, |rows, part| part.shape()[0].saturating_add(rows));
    Ok(shape)
}

fn without_rows(call: &Call, index: usize, port: &Port) -> Result<Data> {
    let spec = port.ty().spec();
    let dims = port.dims().unwrap_or(&[Dim::Free]);
    let shape: Extents =
        dims.iter().map(|dim| if let Dim::Fixed(extent) = dim { *extent } else { 0 }).collect();
    Ok(call.alloc_output(index, spec.and_then(Spec::dtype).unwrap_or(DType::F32), shape)?.into())
}
