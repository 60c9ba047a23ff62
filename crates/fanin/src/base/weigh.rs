//! How many bytes a value holds, for admission and for caches.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use crate::{DType, Data, Tensor, Type, with_element};

type Weigh = Arc<dyn Fn(&dyn Any) -> usize + Send + Sync>;

/// Counts the bytes of the values of one type.
#[derive(Clone)]
pub(crate) enum Weigher {
    Tensor,
    /// A type that owns nothing beyond its own size.
    Fixed(usize),
    Counted(Weigh),
    Unknown,
}

impl Weigher {
    fn counting<T: 'static>(weigh: impl Fn(&T) -> usize + Send + Sync + 'static) -> Self {
        Self::Counted(Arc::new(move |value| value.downcast_ref().map_or(0, &weigh)))
    }

    /// The bytes of host memory that `data` holds, as far as they are known.
    #[inline]
    pub(crate) fn weigh(&self, data: &Data) -> u64 {
        match data.as_tensor() {
            Some(tensor) if tensor.dtype() != DType::Bytes => number_bytes(tensor) as u64,
            _ => self.weigh_other(data),
        }
    }

    #[inline(never)]
    fn weigh_other(&self, data: &Data) -> u64 {
        // So that no sum of what closures have said overflows.
        const MOST: u64 = 1 << 44;
        let weigher = if data.as_tensor().is_some() { &Self::Tensor } else { self };
        (weigher.weigh_any(data.as_any()) as u64).min(MOST)
    }

    fn weigh_any(&self, value: &dyn Any) -> usize {
        match self {
            Self::Tensor => value.downcast_ref().map_or(0, tensor_bytes),
            Self::Fixed(bytes) => *bytes,
            Self::Counted(weigh) => weigh(value),
            Self::Unknown => 0,
        }
    }
}

impl fmt::Debug for Weigher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Weigher")
    }
}

fn tensor_bytes(tensor: &Tensor) -> usize {
    match tensor.dtype() {
        DType::Bytes => tensor.as_slice().map_or(0, |strings| list_bytes(strings, vec_bytes::<u8>)),
        _ => number_bytes(tensor),
    }
}

#[inline]
fn number_bytes(tensor: &Tensor) -> usize {
    match tensor.space() {
        None => tensor.len() * with_element!(tensor.dtype(), T => size_of::<T>()),
        Some(_) => 0,
    }
}

/// Its spare capacity counts too.
fn vec_bytes<T>(vec: &Vec<T>) -> usize {
    size_of::<Vec<T>>() + vec.capacity() * size_of::<T>()
}

fn string_bytes(string: &String) -> usize {
    size_of::<String>() + string.capacity()
}

fn list_bytes<T>(list: &[T], weigh: impl Fn(&T) -> usize) -> usize {
    list.iter().map(weigh).sum()
}

type DeriveWeigher = dyn Fn(&mut Weighers) -> Weigher + Send + Sync;

/// What one graph knows about the sizes of Rust types.
#[derive(Default)]
pub(crate) struct Weighers {
    known: HashMap<TypeId, Weigher>,
    /// Lists, whose weighers are made from those of their items once all types are known.
    lists: HashMap<TypeId, Box<DeriveWeigher>>,
}

impl Weighers {
    pub(crate) fn add<T: 'static>(&mut self, weigh: impl Fn(&T) -> usize + Send + Sync + 'static) {
        self.known.insert(TypeId::of::<T>(), Weigher::counting(weigh));
    }

    /// Weighs a `Vec<Item>` by the `T` that each item may hold.
    pub(crate) fn add_list<Item: 'static, T: 'static>(&mut self, inside: fn(&Item) -> Option<&T>) {
        let make = move |weighers: &mut Self| match weighers.of(&Type::of::<T>()) {
            Weigher::Unknown => Weigher::Unknown,
            each => Weigher::counting(move |list: &Vec<Item>| {
                let weigh = |item: &Item| inside(item).map_or(0, |value| each.weigh_any(value));
                list_bytes(list, |item| weigh(item).max(size_of::<Item>()))
            }),
        };
        self.lists.insert(TypeId::of::<Vec<Item>>(), Box::new(make));
    }

    pub(crate) fn of(&mut self, ty: &Type) -> Weigher {
        let ty = match ty {
            Type::Tensor(_) => return Weigher::Tensor,
            Type::Channel(_) => return Weigher::Fixed(0),
            Type::Rust(ty) => ty,
        };
        if let Some(known) = self.known.get(&ty.id) {
            return known.clone();
        }
        let weigher = match self.lists.remove(&ty.id) {
            Some(make) => make(self),
            None => {
                built_in(ty.id).unwrap_or(ty.plain_size.map_or(Weigher::Unknown, Weigher::Fixed))
            }
        };
        self.known.entry(ty.id).or_insert(weigher).clone()
    }
}

impl fmt::Debug for Weighers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Weighers")
    }
}

fn built_in(id: TypeId) -> Option<Weigher> {
    fn of<T: 'static>(id: TypeId, weigh: fn(&T) -> usize) -> Option<Weigher> {
        (id == TypeId::of::<T>()).then(|| Weigher::counting(weigh))
    }
    macro_rules! vecs {
        ($($number:ty),*) => {
            None$(
                .or_else(|| of(id, vec_bytes::<$number>))
                .or_else(|| of::<Vec<Vec<$number>>>(id, |list| list_bytes(list, vec_bytes)))
            )*
        };
    }
    vecs!(bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, f32, f64)
        .or_else(|| of(id, string_bytes))
        .or_else(|| of::<Arc<str>>(id, |text| text.len()))
        .or_else(|| of::<Arc<[u8]>>(id, |bytes| bytes.len()))
        .or_else(|| of::<Vec<String>>(id, |list| list_bytes(list, string_bytes)))
        .or_else(|| of::<Vec<Tensor>>(id, |list| list_bytes(list, tensor_bytes)))
}
