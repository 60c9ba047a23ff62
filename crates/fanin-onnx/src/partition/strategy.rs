use std::fmt;

use anyhow::{bail, ensure};

use crate::{Model, Support, proto};

/// Where [`Model::partition`] cuts.
#[derive(Clone)]
#[must_use]
pub struct Strategy<'a> {
    pub(super) rule: Rule<'a>,
    pub(super) memory_limit: Option<u64>,
}

#[derive(Clone)]
pub(super) enum Rule<'a> {
    Parts(usize),
    Fewest,
    At(Vec<String>),
    BySupport(Vec<(String, &'a dyn Support)>),
}

/// The devices to choose from, and for each operator whether each of them can run it.
#[derive(Default)]
pub(super) struct Devices {
    pub(super) names: Vec<String>,
    refusals: Vec<Vec<Option<String>>>,
}

impl Devices {
    pub(super) fn runs(&self, device: usize, operator: usize) -> bool {
        self.refusals[device][operator].is_none()
    }

    pub(super) fn all_run(&self, operator: usize) -> bool {
        (0..self.names.len()).all(|device| self.runs(device, operator))
    }
}

impl<'a> Strategy<'a> {
    /// Into `count` parts of about equal cost.
    pub fn parts(count: usize) -> Self {
        Self { rule: Rule::Parts(count), memory_limit: None }
    }

    /// Into the fewest parts that each have at most `bytes` of weights, with costs as equal as that
    /// allows.
    pub fn fit(bytes: u64) -> Self {
        Self { rule: Rule::Fewest, memory_limit: Some(bytes) }
    }

    /// After each of these tensors. A part is what one of them needs and no earlier part has, and the
    /// last is the rest.
    pub fn at(tensors: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { rule: Rule::At(tensors.into_iter().map(Into::into).collect()), memory_limit: None }
    }

    /// Puts each operator on the first of `devices` that can run it, and places the parts there.
    pub fn by_support(
        devices: impl IntoIterator<Item = (impl Into<String>, &'a dyn Support)>,
    ) -> Self {
        let devices = devices.into_iter().map(|(name, support)| (name.into(), support));
        Self { rule: Rule::BySupport(devices.collect()), memory_limit: None }
    }

    /// Allows no part more than `bytes` of weights. With [`Strategy::by_support`], larger parts are cut
    /// again; otherwise they are an error.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    pub(super) fn devices(&self, proto: &proto::Model) -> anyhow::Result<Devices> {
        let Rule::BySupport(devices) = &self.rule else { return Ok(Devices::default()) };
        ensure!(!devices.is_empty(), "there is no device to put its operators on");
        let (model, operators) =
            (Model::new(String::new(), "".as_ref(), proto.clone())?, &proto.main().operators);
        let names: Vec<_> = devices.iter().map(|(name, _)| name.clone()).collect();
        let refusals: Vec<_> =
            devices.iter().map(|(_, support)| support.refusals(&model)).collect();
        ensure!(
            refusals.iter().all(|own| own.len() == operators.len()),
            "a device did not answer for every operator"
        );
        for (index, operator) in operators.iter().enumerate() {
            let reason = |(name, own): (&String, &Vec<Option<String>>)| {
                Some(format!("{name:?}: {}", own[index].as_ref()?))
            };
            if let Some(reasons) =
                names.iter().zip(&refusals).map(reason).collect::<Option<Vec<_>>>()
            {
                bail!("no device runs {operator} ({})", reasons.join("; "));
            }
        }
        Ok(Devices { names, refusals })
    }
}

impl fmt::Debug for Strategy<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Strategy").field("memory_limit", &self.memory_limit).finish_non_exhaustive()
    }
}
