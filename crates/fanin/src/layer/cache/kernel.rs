//! One call's way through a cache.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{Either, try_join_all};

use super::Cache;
use super::flights::{Flight, Flights, wanted_until};
use super::key::{Key, Keys};
use super::store::{Entry, Store};
use crate::base::Checker;
use crate::kernel::{Findings, SharedWork, UsedVersion};
use crate::layer::Site;
use crate::layer::copy::{COPIED_IN_PLACE, copying};
use crate::observe::Counter;
use crate::{Call, Data, Error, Kernel, KernelInfo, Reply, Result, async_trait};

pub(super) struct Cached(Arc<Inner>);

struct Inner {
    kernel: Arc<dyn Kernel>,
    site: Site,
    keys: Keys,
    store: Store,
    flights: Flights,
}

impl Cached {
    pub(super) fn new(
        options: &Cache,
        kernel: Arc<dyn Kernel>,
        site: &Site,
    ) -> anyhow::Result<Self> {
        let (keys, store) = (Keys::new(options, site)?, Store::new(options, site)?);
        Ok(Self(Arc::new(Inner {
            kernel,
            site: site.clone(),
            keys,
            store,
            flights: Flights::default(),
        })))
    }

    /// For inputs that are on a device, or too large to read on a Tokio worker.
    async fn slow_key(&self, call: &Call) -> anyhow::Result<Key> {
        let (mut copy, inner) = (call.fork(), self.0.clone());
        try_join_all(copy.inputs_mut().iter_mut().flatten().map(Data::download)).await?;
        copying(&call.resources().tasks, copy.elements(), move || inner.keys.of(&copy)).await
    }

    /// The flight to wait for, unless one has landed since the store was asked.
    fn join_or_start(&self, key: Key, call: &Call) -> Either<Flight, Arc<Entry>> {
        let mut flights = self.0.flights.lock();
        let found = flights.join(&key, call).map(Either::Left);
        if let Some(found) =
            found.or_else(|| self.0.store.get(&key, || call.now()).map(Either::Right))
        {
            drop(flights);
            call.count(Counter::CacheHit, 1);
            return found;
        }
        let work = SharedWork::new(self.0.keys.is_custom(), call.answer_by(), wanted_until(call));
        let key = Arc::new(key);
        let listing = self.0.flights.unlist_on_drop(key.clone(), work.clone());
        let flight = self.0.clone().fly(call.share(work.clone()), key.clone(), work.clone());
        let flight = flight.map(|result| (drop(listing), result).1).boxed().shared();
        flights.list(key, &flight, work, call);
        drop(flights);
        call.count(Counter::CacheMiss, 1);
        Either::Left(flight)
    }
}

#[async_trait]
impl Kernel for Cached {
    fn info(&self) -> &KernelInfo {
        self.0.kernel.info()
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        // In an outdated sequence, its nested runs would use other versions of plans than everybody else's.
        if !self.0.keys.can_tell(&call) || !call.run_handle().outdated_versions().is_empty() {
            return self.0.kernel.call(call).await;
        }
        let is_quick =
            self.0.keys.is_custom() || call.is_on_host() && call.elements() <= COPIED_IN_PLACE;
        let key =
            if is_quick { self.0.keys.of(&call)? } else { Box::pin(self.slow_key(&call)).await? };
        let found = match self.0.store.get(&key, || call.now()) {
            Some(entry) => {
                call.count(Counter::CacheHit, 1);
                Either::Right(entry)
            }
            None => self.join_or_start(key, &call),
        };
        match found {
            Either::Left(flight) => {
                let (reply, Findings { failures, is_degraded, versions }) = flight.await?;
                failures.iter().for_each(|failure| call.note_failure(failure));
                if is_degraded {
                    call.shared_work_around().for_each(|work| work.set_degraded());
                }
                depend_on(&call, &versions);
                Ok(reply)
            }
            Either::Right(entry) => {
                depend_on(&call, &entry.versions);
                Ok(entry.reply.clone())
            }
        }
    }
}

/// For caches and sequences around this one.
fn depend_on(call: &Call, versions: &[UsedVersion]) {
    for version in versions {
        call.shared_work_around().for_each(|work| work.add_version(version));
        call.run_handle().keep_to(version);
    }
}

impl Inner {
    /// Whoever polls it, its timers and sockets belong to the runtime of the call that started it.
    async fn fly(
        self: Arc<Self>,
        call: Call,
        key: Arc<Key>,
        work: Arc<SharedWork>,
    ) -> Result<(Reply, Findings)> {
        let home = call.params().runtime.clone();
        let mut calling = pin!(async {
            let reply = self.kernel.call(call.fork()).await?;
            let findings = work.findings();
            if !findings.is_degraded && self.is_sound(&call, &reply) {
                let place = (call.now(), &call.resources().tasks);
                self.store.insert(key, &reply, findings.versions.clone(), place).await?;
            }
            anyhow::Ok((reply, findings))
        });
        let calling = poll_fn(|cx| {
            let _inside = home.enter();
            calling.poll_unpin(cx)
        });
        match AssertUnwindSafe(calling).catch_unwind().await {
            Ok(result) => Ok(result?),
            Err(payload) => Err(Error::from_panic(&*payload)),
        }
    }

    /// Whether the node will accept `reply`, and no output is absent for a failure.
    fn is_sound(&self, call: &Call, reply: &Reply) -> bool {
        let (outputs, wired, mut checker) =
            (reply.as_slice(), self.site.outputs(), Checker::default());
        let is_as_declared = match self.kernel.info().signature() {
            Some(signature) => {
                let inputs = signature
                    .inputs()
                    .iter()
                    .enumerate()
                    .filter_map(|(at, port)| Some((port, call.data(at).ok()?)));
                inputs
                    .chain(signature.outputs().iter().zip(outputs))
                    .all(|(port, data)| checker.check(port, data).is_ok())
            }
            None => wired
                .iter()
                .flatten()
                .zip(outputs)
                .all(|((port, _), data)| port.check(data).is_ok()),
        };
        is_as_declared
            && (wired.is_empty() || wired.len() == outputs.len())
            && outputs.iter().all(|output| output.failure().is_none())
    }
}
