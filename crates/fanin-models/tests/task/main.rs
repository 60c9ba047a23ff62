//! Tasks on tiny models. `data/references.json` has what transformers makes of the same ones.

mod batches;
mod embed;
mod entities;
mod exports;
mod families;
mod images;
mod loading;
mod support;
