//! The tokenizer, on small files of each family.

mod configs;
mod families;
mod long_texts;
mod step;
mod support;
mod version2;
