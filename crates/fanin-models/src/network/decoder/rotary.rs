//! Rotary positions: how fast each pair of a head's numbers turns from one token to the next.

use std::f64::consts::TAU;

use anyhow::{Context, bail, ensure};
use serde_json::Value;

pub(super) struct Rotary {
    /// In radians for each token.
    pub(super) frequencies: Vec<f32>,
    /// What the cosines and sines are multiplied by.
    pub(super) amplitude: f32,
    /// How many tokens a sequence may have.
    pub(super) positions: usize,
}

impl Rotary {
    pub(super) fn new(config: &Value, width: usize, mut positions: usize) -> anyhow::Result<Self> {
        // Version 5 of transformers has the newer name, and moves `rope_theta` there too.
        let key = if config["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
        let scaling = &config[key];
        let either = |name| scaling[name].as_f64().or(config[name].as_f64());
        let given = |name: &str| scaling[name].as_f64().filter(|&number| number > 0.0);
        let needed = |name| given(name).with_context(|| format!("`{key}` has no usable `{name}`"));
        ensure!(
            either("partial_rotary_factor").is_none_or(|share| share == 1.0),
            "fanin does not implement this model's `partial_rotary_factor`"
        );
        let base = either("rope_theta").unwrap_or(10_000.0);
        ensure!(base > 1.0, "config.json has no usable `rope_theta`");
        let unscaled = |pair: usize| base.powf(-2.0 * pair as f64 / width as f64);

        // Each scaling slows some of the pairs down by its factor, wholly or in part.
        let mut amplitude = 1.0;
        let kind = scaling["rope_type"].as_str().or(scaling["type"].as_str());
        let share_slowed: Box<dyn Fn(usize) -> f64> = match kind {
            // A dynamic scaling starts only past the positions that the model names.
            Some("default" | "dynamic") => Box::new(|_| 0.0),
            None if scaling["factor"].is_null() => Box::new(|_| 0.0),
            Some("linear") => needed("factor").map(|_| Box::new(|_| 1.0))?,
            Some("llama3") => {
                let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                let trained = needed("factor").and(needed("original_max_position_embeddings"))?;
                Box::new(move |pair| 1.0 - ramp(trained * unscaled(pair) / TAU, low, high))
            }
            Some("yarn") => {
                let factor = needed("factor")?;
                let trained = given("original_max_position_embeddings").unwrap_or(positions as f64);
                positions = positions.max(((trained * factor) as usize).min(1 << 24));
                let gain = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
                let ratio = given("mscale").zip(given("mscale_all_dim"));
                amplitude = given("attention_factor")
                    .unwrap_or(ratio.map_or(gain(1.0), |(a, b)| gain(a) / gain(b)));
                // The pairs that turn this often within the length that it was trained on.
                let [mut first, mut last] = [("beta_fast", 32.0), ("beta_slow", 1.0)]
                    .map(|(name, usual)| given(name).unwrap_or(usual))
                    .map(|turns| width as f64 * (trained / (turns * TAU)).ln() / (2.0 * base.ln()));
                if scaling["truncate"] != false {
                    (first, last) = (first.floor(), last.ceil());
                }
                Box::new(move |pair| {
                    ramp(pair as f64, first.max(0.0), last.min(width as f64 - 1.0))
                })
            }
            other => bail!(
                "fanin does not implement the `{key}` of type {:?}",
                other.unwrap_or_default()
            ),
        };
        let slowed = given("factor").map_or(1.0, f64::recip);
        let frequency = |pair| unscaled(pair) * (1.0 + share_slowed(pair) * (slowed - 1.0));
        let frequencies = (0..width / 2).map(|pair| frequency(pair) as f32).collect();
        Ok(Self { frequencies, amplitude: amplitude as f32, positions })
    }
}

/// Rises from 0 at `start` to 1 at `end`.
fn ramp(x: f64, start: f64, end: f64) -> f64 {
    ((x - start) / if start == end { 0.001 } else { end - start }).clamp(0.0, 1.0)
}
