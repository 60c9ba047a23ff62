//! Tasks on tiny models. `data/references.json` has what transformers makes of the same ones.

mod batches;
mod decoders;
mod embed;
mod entities;
mod exported_decoders;
mod exports;
mod families;
mod generate;
mod images;
mod loading;
mod support;
