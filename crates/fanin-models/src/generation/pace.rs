//! How much of a prompt a step may read beside sequences that decode, so that their tokens keep coming.
//!
//! That depends on the machine: decoding waits for memory, and a prompt for arithmetic. So both are measured.

use std::time::Duration;

/// How many times as long as a step without it a step with a piece of one prompt should take.
const SLOWDOWN: f64 = 2.2;
const SMALLEST_PIECE: usize = 8;

#[derive(Default)]
pub(super) struct Pace {
    /// The seconds that a step without prompts has lately taken.
    decoding: Option<f64>,
    /// The tokens a second of the latest step with prompts.
    reading: Option<f64>,
}

impl Pace {
    pub(super) fn record(&mut self, sequences: usize, tokens: usize, time: Duration) {
        let seconds = time.as_secs_f64();
        if tokens > sequences {
            self.reading = Some(tokens as f64 / seconds);
        } else {
            // It follows a fall at once and a rise slowly, so that one hiccup does not cause a long step.
            let usual = self.decoding.map_or(seconds, |usual| usual + (seconds - usual) / 4.0);
            self.decoding = Some(usual.min(seconds));
        }
    }

    /// How many tokens of a prompt go beside this many sequences that decode.
    pub(super) fn piece(&self, decoding: usize) -> usize {
        let tokens =
            self.decoding.zip(self.reading).map_or(0.0, |(time, rate)| SLOWDOWN * time * rate);
        // A token of a prompt costs no more than one that is decoded, so as many again at most double a step.
        (tokens as usize).saturating_sub(decoding).max(decoding).max(SMALLEST_PIECE)
    }
}
