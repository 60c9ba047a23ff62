//! From logits to the next token.

use std::collections::HashMap;

use fanin::{Error, ErrorKind};
use rten_simd::SimdOp;
use rten_vecmath::{MaxNum, Softmax};

use super::GenerationOptions;
use super::schema::Constraint;

#[derive(Clone)]
pub(crate) struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    penalties: Option<Penalties>,
    constraint: Option<Constraint>,
    random: fastrand::Rng,
}

#[derive(Clone)]
struct Penalties {
    repetition: f32,
    presence: f32,
    frequency: f32,
    /// How often each token has been generated. Those of the prompt start at zero.
    counts: HashMap<u32, u32>,
}

impl Sampler {
    pub(crate) fn new(
        options: &GenerationOptions,
        prompt: &[u32],
        constraint: Option<Constraint>,
    ) -> Self {
        let all @ (repetition, presence, frequency) = (
            options.repetition_penalty.unwrap_or(1.0),
            options.presence_penalty.unwrap_or(0.0),
            options.frequency_penalty.unwrap_or(0.0),
        );
        let counts = || prompt.iter().map(|&token| (token, 0)).collect();
        Self {
            temperature: options.effective_temperature(),
            top_k: options.top_k.filter(|&k| k > 0).unwrap_or(usize::MAX),
            top_p: options.top_p.unwrap_or(1.0),
            penalties: (all != (1.0, 0.0, 0.0)).then(|| Penalties {
                repetition,
                presence,
                frequency,
                counts: counts(),
            }),
            constraint,
            random: options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
        }
    }

    /// Gives the same token until one is [accepted](Self::accept), so that a step can be repeated.
    pub(super) fn choose(&mut self, logits: &[f32]) -> fanin::Result<u32> {
        if self.temperature == 0.0 && self.penalties.is_none() && self.constraint.is_none() {
            return likeliest(logits);
        }
        let mut logits = logits.to_vec();
        self.penalties.iter().for_each(|penalties| penalties.apply(&mut logits));
        self.constraint.iter_mut().try_for_each(|constraint| constraint.apply(&mut logits))?;
        let best = likeliest(&logits)?;
        if self.temperature == 0.0 {
            return Ok(best);
        }
        let most = logits[best as usize];
        logits.iter_mut().for_each(|logit| *logit = (*logit - most) / self.temperature);
        let candidates = self.candidates(Softmax::new_mut(&mut logits).dispatch());
        let mut left = self.random.clone().f64() * mass(&candidates);
        let drawn = candidates.iter().find(|&&(probability, _)| {
            left -= f64::from(probability);
            left < 0.0
        });
        Ok(drawn.map_or(best, |&(_, token)| token))
    }

    pub(super) fn accept(&mut self, token: u32) {
        self.random.f64();
        if let Some(penalties) = &mut self.penalties {
            *penalties.counts.entry(token).or_default() += 1;
        }
        self.constraint.iter_mut().for_each(|constraint| constraint.accept(token));
    }

    /// The tokens that `top_k` and then `top_p` leave, each after its probability.
    fn candidates(&self, probabilities: &[f32]) -> Vec<(f32, u32)> {
        let best_first = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let mut all: Vec<_> = probabilities.iter().copied().zip(0..).collect();
        if self.top_k < all.len() {
            all.select_nth_unstable_by(self.top_k, best_first);
            all.truncate(self.top_k);
            all.sort_unstable_by(best_first);
        }
        if self.top_p < 1.0 {
            // The tokens below this floor are too unlikely even together, so they need not be sorted.
            let total = mass(&all);
            let floor = (1.0 - self.top_p) * total as f32 / all.len() as f32;
            all.retain(|&(probability, _)| probability >= floor);
            all.sort_unstable_by(best_first);
            let mut left = f64::from(self.top_p) * total;
            let last = all.iter().position(|&(probability, _)| {
                left -= f64::from(probability);
                left <= 0.0
            });
            all.truncate(last.map_or(usize::MAX, |last| last + 1));
        }
        all
    }
}

impl Penalties {
    fn apply(&self, logits: &mut [f32]) {
        for (&token, &count) in &self.counts {
            let Some(logit) = logits.get_mut(token as usize) else { continue };
            *logit = if *logit < 0.0 { *logit * self.repetition } else { *logit / self.repetition };
            *logit -= self.frequency * count as f32 + self.presence * count.min(1) as f32;
        }
    }
}

fn mass(candidates: &[(f32, u32)]) -> f64 {
    candidates.iter().map(|&(probability, _)| f64::from(probability)).sum()
}

fn likeliest(logits: &[f32]) -> fanin::Result<u32> {
    let most = MaxNum::new(logits).dispatch();
    let has_nan = logits.iter().fold(false, |has_nan, logit| has_nan | logit.is_nan());
    let token =
        logits.iter().position(|&logit| logit == most).filter(|_| most.is_finite() && !has_nan);
    let not_finite = || Error::new(ErrorKind::KernelFailed, "the model's logits are not finite");
    token.map(|token| token as u32).ok_or_else(not_finite)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each token comes in 4,000 draws, in hundredths.
    fn shares(options: GenerationOptions, probabilities: [f32; 4]) -> [u32; 4] {
        let (mut sampler, mut counts) = (Sampler::new(&options.seed(7), &[], None), [0; 4]);
        for _ in 0..4000 {
            let token = sampler.choose(&probabilities.map(f32::ln)).unwrap();
            assert_eq!(sampler.choose(&probabilities.map(f32::ln)).unwrap(), token);
            sampler.accept(token);
            counts[token as usize] += 1;
        }
        counts.map(|count: u32| count.div_ceil(40))
    }

    #[test]
    fn tokens_come_as_often_as_the_options_say() {
        let options = GenerationOptions::new;
        for (options, expected) in [
            (options(), [10, 40, 20, 30]),
            (options().temperature(0.5), [3, 53, 13, 30]),
            (options().temperature(0.0), [0, 100, 0, 0]),
            (options().temperature(1e-40), [0, 100, 0, 0]),
            (options().top_k(2), [0, 57, 0, 43]),
            (options().top_p(0.75), [0, 44, 22, 33]),
            (options().top_p(0.0), [0, 100, 0, 0]),
            (options().top_k(3).top_p(0.75), [0, 57, 0, 43]),
        ] {
            let found = shares(options.clone(), [0.1, 0.4, 0.2, 0.3]);
            let is_near = |(a, b): (&u32, u32)| a.abs_diff(b) <= b.min(3);
            assert!(found.iter().zip(expected).all(is_near), "{options:?}: {found:?}");
        }
        assert_eq!(shares(options(), [0.0, 0.0, 1.0, 0.0]), [0, 0, 100, 0]);
    }

    #[test]
    fn penalties_count_the_prompt_only_for_repetition() {
        let tokens = |options: GenerationOptions| {
            let mut sampler = Sampler::new(&options, &[0], None);
            [(); 4].map(|()| {
                let token = sampler.choose(&[3.0, 2.4, 1.3]).unwrap();
                sampler.accept(token);
                token
            })
        };
        assert_eq!(tokens(GenerationOptions::new().repetition_penalty(2.0)), [1, 0, 0, 0]);
        assert_eq!(tokens(GenerationOptions::new().presence_penalty(1.0)), [0, 1, 0, 0]);
        assert_eq!(tokens(GenerationOptions::new().frequency_penalty(1.0)), [0, 1, 0, 1]);
    }

    #[test]
    fn a_logit_that_is_not_a_number_is_an_error() {
        for place in [0, 17, 99] {
            let mut logits = [1.0; 100];
            logits[place] = f32::NAN;
            assert!(likeliest(&logits).is_err(), "{place}");
        }
    }
}
