//! One executor's life: traffic, mischief, and an ending in mid-run.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use fanin::test::Accelerator;
use fanin::trace::{Level, Trace};
use fanin::{
    Device, DeviceInfo, Executor, Graph, Health, Host, Kernel, Limits, LoadContext, Program,
    TenantLimits, async_trait,
};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::{JoinSet, yield_now};

use crate::PATIENCE;
use crate::callers::{Caller, Deeds, Stage};
use crate::formula::{Formula, Weather};
use crate::tally::Tally;

const CALLS: u64 = 2000;

/// A host device whose health the episode holds.
struct Fragile(Host, Arc<Mutex<Vec<Health>>>);

#[async_trait]
impl Device for Fragile {
    fn info(&self) -> DeviceInfo {
        self.0.info()
    }

    async fn load(
        &self,
        program: &Program,
        context: &LoadContext<'_>,
    ) -> anyhow::Result<Arc<dyn Kernel>> {
        self.1.lock().unwrap().push(context.health());
        self.0.load(program, context).await
    }
}

struct Episode {
    random: StdRng,
    executor: Executor,
    graphs: [Graph; 2],
    weather: Arc<Weather>,
    healths: Arc<Mutex<Vec<Health>>>,
    /// Where the nodes run, if not with the callers.
    apart: Option<Runtime>,
}

fn runtime(random: &mut StdRng, may_be_single: bool) -> Runtime {
    match random.random_range(usize::from(!may_be_single)..4) {
        0 => Builder::new_current_thread().enable_all().build().unwrap(),
        workers => {
            Builder::new_multi_thread().worker_threads(workers).enable_all().build().unwrap()
        }
    }
}

pub fn run(seed: u64) -> Tally {
    let mut random = StdRng::seed_from_u64(seed);
    let (main, apart) =
        (runtime(&mut random, true), random.random_bool(0.3).then(|| runtime(&mut random, false)));
    let (weather, healths, refuses_early) =
        (Arc::default(), Arc::default(), random.random_bool(0.3));
    let mut builder = Executor::builder()
        .limits(
            Limits::new()
                .running(random.random_range(1..40))
                .queued(random.random_range(8..64))
                .bytes(if random.random_bool(0.2) {
                    random.random_range(100..2000)
                } else {
                    1 << 30
                }),
        )
        .tenant("0", TenantLimits::new().weight(3))
        .tenant("1", TenantLimits::new().running(2).queued(4))
        .max_idle_states(random.random_range(0..16))
        .refuse_early(refuses_early)
        .fuse_chains(random.random())
        .static_assignment(random.random_bool(0.2))
        .measure(random.random_bool(0.2))
        .device("card", Accelerator::new("card"));
    for name in ["tasks", "tasks", "threads", "threads"] {
        builder = builder.device(
            name,
            Fragile(Host::new().slots(random.random_range(1..3)), Arc::clone(&healths)),
        );
    }
    let executor =
        apart.iter().fold(builder, |it, apart| it.runtime(apart.handle().clone())).build().unwrap();
    let formulas = [(); 2].map(|()| {
        let depth = random.random_range(0..3);
        Formula::random(&mut random, depth)
    });
    let graphs = formulas.each_ref().map(|formula| formula.emitting_graph(&mut random, &weather));

    main.block_on(async {
        let plan = executor.load(&graphs[0]).await.unwrap();
        let stage =
            Arc::new(Stage { seed, plan, formulas, deeds: Deeds::default(), refuses_early });
        let episode =
            Episode { random, executor: executor.clone(), graphs, weather, healths, apart };
        let played = tokio::time::timeout(PATIENCE, episode.play(stage)).await;
        played.unwrap_or_else(|_| panic!("seed {seed} hangs with {:?}", executor.gauges()))
    })
}

impl Episode {
    async fn play(mut self, stage: Arc<Stage>) -> Tally {
        let (calls, is_over, mut callers) =
            (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)), JoinSet::new());
        for _ in 0..self.random.random_range(1..24) {
            let (stage, calls, is_over) = (stage.clone(), calls.clone(), is_over.clone());
            let random = StdRng::seed_from_u64(self.random.random());
            callers.spawn(async move {
                let mut caller = Caller { stage: &stage, random, tally: Tally::default() };
                // A few more, which race the ending.
                for _ in std::iter::repeat(()).take_while(|()| !is_over.load(SeqCst)).chain([(); 3])
                {
                    calls.fetch_add(1, SeqCst);
                    caller.call().await;
                    yield_now().await;
                }
                caller.tally
            });
        }
        while calls.load(SeqCst) < CALLS {
            let next = calls.load(SeqCst) + self.random.random_range(1..200);
            while calls.load(SeqCst) < next {
                assert!(callers.try_join_next().is_none(), "a caller has failed");
                tokio::time::sleep(std::time::Duration::ZERO).await;
                yield_now().await;
            }
            self.meddle(&stage).await;
        }
        is_over.store(true, SeqCst);
        self.end(&stage).await;

        let mut tally = Tally::default();
        callers.join_all().await.iter().for_each(|own| tally.add(own));
        stage.deeds.closed.store(true, SeqCst);
        self.executor.shutdown().await;
        let gauges = self.executor.gauges();
        let is_empty = gauges.is_at_rest() && gauges.idle_states + gauges.buffers.lent_bytes == 0;
        assert!(is_empty, "seed {}: {gauges:?}", stage.seed);
        assert!(self.executor.devices().iter().all(|device| device.outstanding == 0));
        for runtime in self.apart.iter().map(|it| it.handle().clone()).chain([Handle::current()]) {
            while runtime.metrics().num_alive_tasks() > 0 {
                yield_now().await;
            }
        }
        self.apart.into_iter().for_each(Runtime::shutdown_background);
        tally
    }

    async fn meddle(&mut self, Stage { plan, deeds, .. }: &Stage) {
        let a_while =
            tokio::time::sleep(std::time::Duration::from_millis(self.random.random_range(0..3)));
        match self.random.random_range(0..12) {
            0..3 => drop(plan.replace(&self.graphs[plan.version() as usize % 2]).await.unwrap()),
            3 => {
                let Some(health) = self.healths.lock().unwrap().choose(&mut self.random).cloned()
                else {
                    return;
                };
                deeds.lost_a_device.store(true, SeqCst);
                health.fail(anyhow::anyhow!("unplugged"));
                a_while.await;
                health.recover();
            }
            4 => {
                self.weather.set_stuck(true);
                a_while.await;
                self.weather.set_stuck(false);
            }
            5 => {
                let trace = Trace::with_capacity(Level::Kernels, 500);
                let _period = self.executor.trace(&trace);
                a_while.await;
                trace.write_chrome_json(std::io::sink()).unwrap();
                drop((trace.summary(), self.executor.metrics()));
            }
            6 if self.random.random_bool(0.2) => {
                deeds.cancelled_all.store(true, SeqCst);
                self.executor.cancel_runs();
            }
            _ => {}
        }
    }

    async fn end(&mut self, Stage { plan, deeds, .. }: &Stage) {
        if let Some(apart) = self.apart.take_if(|_| self.random.random_bool(0.7)) {
            deeds.dropped_the_runtime.store(true, SeqCst);
            return apart.shutdown_background();
        }
        deeds.closed.store(true, SeqCst);
        match self.random.random_range(0..3) {
            0 => plan.unload().await,
            1 => _ = tokio::join!(self.executor.shutdown(), self.executor.shutdown()),
            _ => {
                deeds.cancelled_all.store(true, SeqCst);
                self.weather.set_stuck(true);
                _ = self.executor.shutdown_timeout(std::time::Duration::from_millis(1)).await;
                self.weather.set_stuck(false);
            }
        }
    }
}
