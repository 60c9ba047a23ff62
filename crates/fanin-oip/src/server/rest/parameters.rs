//! The `parameters` of a request or of a tensor, in JSON.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::server::parameters::is_refused;

/// Others are skipped, and take no memory.
#[derive(Default)]
pub(super) struct Parameters {
    pub(super) priority: u64,
    pub(super) timeout: u64,
    pub(super) binary_data_output: bool,
    pub(super) binary_data: Option<bool>,
    pub(super) binary_data_size: Option<usize>,
    /// The name of one that the server refuses.
    pub(super) refused: Option<String>,
}

impl<'de> Deserialize<'de> for Parameters {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Parameters {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of parameters")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            match &*name {
                "priority" => self.priority = map.next_value()?,
                "timeout" => self.timeout = map.next_value()?,
                "binary_data_output" => self.binary_data_output = map.next_value()?,
                "binary_data" => self.binary_data = map.next_value()?,
                "binary_data_size" => self.binary_data_size = map.next_value()?,
                _ => {
                    let value = map.next_value::<&RawValue>()?.get();
                    if value != "null"
                        && is_refused(&name, ["0", "false", r#""""#].contains(&value))
                    {
                        self.refused = Some(name);
                    }
                }
            }
        }
        Ok(self)
    }
}
