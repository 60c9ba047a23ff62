//! In place of `schema.rs`, without the feature `json-schema`.

use crate::invalid;
use crate::tokenizer::TokenBytes;

#[derive(Default)]
pub(crate) struct Schemas(());

#[derive(Clone)]
pub(crate) enum Constraint {}

impl Schemas {
    pub(crate) fn compile(&self, _: &str, _: &TokenBytes, _: &[u32]) -> fanin::Result<Constraint> {
        Err(invalid("a schema needs the feature `json-schema`, which this program lacks".into()))
    }
}

impl Constraint {
    pub(super) fn accept(&mut self, _: u32) {
        match *self {}
    }

    pub(super) fn apply(&mut self, _: &mut [f32]) -> fanin::Result<()> {
        match *self {}
    }
}
