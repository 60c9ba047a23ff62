//! Takes a server out of the rotation while one of its models is not ready, and brings it back.

use std::error::Error as _;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::anyhow;
use fanin::Health;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tonic::{Code, Status};

use super::Model;
use super::link::{Link, READY, Silence, is_caused_by};
use crate::wire::messages::Verdict;

/// Between probes, however many calls fail.
const REST: Duration = Duration::from_millis(50);
/// How often a server that is out of the rotation is asked, since it may be the only one that is up.
const WHILE_LOST: Duration = Duration::from_millis(100);
/// How long a load waits to learn whether its own replica is up.
const FIRST_ANSWER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Prober {
    state: Mutex<State>,
    doubted: Notify,
}

#[derive(Default)]
struct State {
    watches: Vec<Weak<Watch>>,
    task: Option<AbortHandle>,
}

/// A kernel's interest. The probes end with the last.
pub(super) struct Watch {
    link: Arc<Link>,
    model: Model,
    health: Health,
}

impl Prober {
    /// Probes at once, because a call has failed.
    pub(super) fn doubt(&self) {
        self.doubted.notify_one();
    }

    fn watches(&self) -> Vec<Arc<Watch>> {
        self.state.lock().watches.iter().filter_map(Weak::upgrade).collect()
    }
}

pub(super) async fn watch(link: &Arc<Link>, model: Model, health: Health) -> Arc<Watch> {
    let watch = Arc::new(Watch { link: link.clone(), model, health });
    link.prober.state.lock().watches.push(Arc::downgrade(&watch));
    _ = tokio::time::timeout(FIRST_ANSWER, probe(link)).await;
    let mut state = link.prober.state.lock();
    if state.task.as_ref().is_none_or(AbortHandle::is_finished) {
        state.task = Some(tokio::spawn(keep_probing(link.clone())).abort_handle());
    }
    drop(state);
    watch
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut state = self.link.prober.state.lock();
        state.watches.retain(|watch| watch.strong_count() > 0);
        if state.watches.is_empty() {
            state.task.take().iter().for_each(AbortHandle::abort);
            self.link.hang_up();
            // Nothing would bring it back, and a lost device is not asked to load.
            self.health.recover();
        }
    }
}

async fn keep_probing(link: Arc<Link>) {
    loop {
        let is_lost = link.prober.watches().iter().any(|watch| watch.health.fault().is_some());
        let interval =
            link.options.probe_interval.min(if is_lost { WHILE_LOST } else { Duration::MAX });
        tokio::time::sleep(REST.min(interval)).await;
        _ = tokio::time::timeout(interval.saturating_sub(REST), link.prober.doubted.notified())
            .await;
        probe(&link).await;
    }
}

async fn probe(link: &Link) {
    let mut models = Vec::new();
    for watch in link.prober.watches() {
        if !models.contains(&watch.model) {
            models.push(watch.model.clone());
        }
    }
    let answers =
        join_all(models.iter().map(|model| link.ask::<Verdict>(READY, model.query()))).await;
    let is_busy =
        |status: &Status| status.code() == Code::ResourceExhausted && status.source().is_none();
    if answers.iter().any(|answer| answer.as_ref().is_err_and(is_busy)) {
        return;
    }
    let problem =
        models.iter().zip(answers).find_map(|(Model { name, version }, answer)| match answer {
            Ok(Verdict { is_so: true }) => None,
            Ok(_) => {
                let version = if version.is_empty() {
                    String::new()
                } else {
                    format!(" in version {version}")
                };
                Some((false, format!("{}: model {name:?} is not ready{version}", link.address)))
            }
            Err(status) => Some((is_caused_by::<Silence>(&status), link.describe(name, &status))),
        });
    if let Some((true, _)) = problem {
        link.hang_up();
    }
    for Watch { health, .. } in link.prober.watches().iter().map(|watch| &**watch) {
        match (&problem, health.fault()) {
            (None, None) => {}
            (None, Some(_)) => tracing::info!("{} is back", link.address),
            (Some((_, why)), None) => tracing::warn!("{why}"),
            (Some(_), Some(_)) => {}
        }
        match &problem {
            None => health.recover(),
            Some((true, why)) => _ = health.fail(anyhow!("{why}")),
            // A server that drains still answers the calls that it has, even if it has closed its listener. If it has
            // died, their own connection tells them.
            Some((false, why)) => _ = health.withdraw(anyhow!("{why}")),
        }
    }
}
