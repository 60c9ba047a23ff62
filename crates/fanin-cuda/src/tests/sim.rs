//! Simulated GPUs. Their streams advance only when an event is polled, one step at a time and in a
//! seeded random order, so work that is not ordered by an event does go wrong.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cudarc::cublas::CudaBlas;
use cudarc::driver::{CudaContext, CudaStream, LaunchConfig};
use parking_lot::{Mutex, MutexGuard};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::driver::{Address, Driver, Event, Function, Memory, RawStream};
use crate::{Code, Cuda, CudaBuilder, GpuInfo};

/// Each takes two inputs, an output and a count. `add_half` leaves the second half, and `trap` faults.
const KERNELS: [&str; 3] = ["add", "add_half", "trap"];
pub const MEMORY: usize = 8 << 20;

#[derive(Clone)]
pub struct Sim(Arc<Mutex<Machine>>);

pub struct Machine {
    pub is_paused: bool,
    pub is_lost: bool,
    pub allows_peers: bool,
    pub has_room_for_events: bool,
    /// The stream of each launch so far.
    pub launches: Vec<usize>,
    pub records: usize,
    pub waits: usize,
    pub polls: usize,
    pub blocks: BTreeMap<Address, (Memory, Box<[u128]>)>,
    pub modules: Arc<()>,
    /// Streams that do not advance.
    pub held: Vec<usize>,
    streams: Vec<VecDeque<Step>>,
    /// Each event's latest recording, as an index into `reached`.
    events: Vec<Option<usize>>,
    reached: Vec<bool>,
    gpus: usize,
    random: StdRng,
}

enum Step {
    Record(usize),
    Wait(usize),
    Copy { to: Address, from: Address, bytes: usize },
    Zero { at: Address, bytes: usize },
    Launch { kernel: &'static str, buffers: [Address; 3], count: usize },
}

impl Sim {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Machine {
            is_paused: false,
            is_lost: false,
            allows_peers: true,
            has_room_for_events: true,
            launches: Vec::new(),
            records: 0,
            waits: 0,
            polls: 0,
            blocks: BTreeMap::new(),
            modules: Arc::new(()),
            held: Vec::new(),
            streams: Vec::new(),
            events: Vec::new(),
            reached: Vec::new(),
            gpus: 0,
            random: StdRng::seed_from_u64(seed),
        })))
    }

    pub fn gpu(&self, options: CudaBuilder) -> Cuda {
        let ordinal = self.lock().gpus;
        self.lock().gpus += 1;
        let (name, memory) = ("simulated".into(), MEMORY as u64);
        let info = GpuInfo { ordinal, name, memory, capability: (9, 0) };
        options.start(Arc::new(SimGpu { sim: self.clone(), info })).unwrap()
    }

    pub fn lock(&self) -> MutexGuard<'_, Machine> {
        self.0.lock()
    }

    /// Whether a GPU, and so its thread, still exists.
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    fn unless_lost(&self) -> Result<MutexGuard<'_, Machine>> {
        Some(self.lock()).filter(|machine| !machine.is_lost).context("an illegal address")
    }
}

impl Machine {
    pub fn launches_before_first_record(&self, stream: usize) -> usize {
        let steps = self.streams[stream].iter().take_while(|it| !matches!(it, Step::Record(_)));
        steps.filter(|step| matches!(step, Step::Launch { .. })).count()
    }

    fn advance(&mut self) {
        let is_ready = |&stream: &usize| match self.streams[stream].front() {
            _ if self.is_paused || self.held.contains(&stream) => false,
            Some(&Step::Wait(recording)) => self.reached[recording],
            step => step.is_some(),
        };
        let ready: Vec<_> = (0..self.streams.len()).filter(is_ready).collect();
        let Some(&stream) = ready.choose(&mut self.random) else { return };
        match self.streams[stream].pop_front().unwrap() {
            Step::Record(recording) => self.reached[recording] = true,
            Step::Wait(_) => {}
            Step::Launch { kernel: "trap", .. } => self.is_lost = true,
            Step::Copy { to, .. } | Step::Zero { at: to, .. } if !self.owns(to) => {
                self.is_lost = true;
            }
            Step::Launch { buffers, .. } if !buffers.iter().all(|&it| self.owns(it)) => {
                self.is_lost = true;
            }
            // SAFETY: what the seam's callers promise, and what is under test.
            step => unsafe { step.perform() },
        }
    }

    fn owns(&self, address: Address) -> bool {
        let nearest = self.blocks.range(..=address).next_back();
        nearest.is_some_and(|(start, (_, it))| address - start < size_of_val(&**it) as u64)
    }
}

impl Step {
    unsafe fn perform(self) {
        // SAFETY: the caller's promise that all these addresses are valid.
        unsafe {
            match self {
                Self::Copy { to, from, bytes } => (to as *mut u8).copy_from(from as _, bytes),
                Self::Zero { at, bytes } => (at as *mut u8).write_bytes(0, bytes),
                Self::Launch { kernel, buffers, count } => {
                    let [a, b, sum] = buffers.map(|address| address as *mut f32);
                    let count = if kernel == "add_half" { count / 2 } else { count };
                    (0..count).for_each(|at| *sum.add(at) = *a.add(at) + *b.add(at));
                }
                Self::Record(_) | Self::Wait(_) => {}
            }
        }
    }
}

struct SimGpu {
    sim: Sim,
    info: GpuInfo,
}

impl Driver for SimGpu {
    fn info(&self) -> &GpuInfo {
        &self.info
    }

    fn alloc(&self, memory: Memory, bytes: usize) -> Result<Option<Address>> {
        let blocks = &mut self.sim.unless_lost()?.blocks;
        let alike = blocks.values().filter(|(kind, _)| *kind == memory);
        if alike.map(|(_, block)| size_of_val(&**block)).sum::<usize>() + bytes > MEMORY {
            return Ok(None);
        }
        let mut block: Box<[u128]> = vec![u128::MAX; bytes.div_ceil(16)].into();
        let address = block.as_mut_ptr() as Address;
        blocks.insert(address, (memory, block));
        Ok(Some(address))
    }

    unsafe fn free(&self, memory: Memory, address: Address) {
        assert_eq!(self.sim.lock().blocks.remove(&address).map(|(kind, _)| kind), Some(memory));
    }

    fn stream(&self) -> Result<Box<dyn RawStream>> {
        let streams = &mut self.sim.lock().streams;
        streams.push(VecDeque::new());
        Ok(Box::new(SimStream { sim: self.sim.clone(), index: streams.len() - 1 }))
    }

    fn event(&self) -> Result<Event> {
        anyhow::ensure!(self.sim.lock().has_room_for_events, "out of memory");
        let events = &mut self.sim.unless_lost()?.events;
        events.push(None);
        Ok(Event(events.len() - 1))
    }

    fn is_reached(&self, event: Event) -> Result<bool> {
        // The watcher would otherwise spin with the lock, and starve the test.
        std::thread::yield_now();
        let mut machine = self.sim.unless_lost()?;
        machine.polls += 1;
        machine.advance();
        Ok(machine.events[event.0].is_none_or(|recording| machine.reached[recording]))
    }

    fn quiesce(&self) {
        self.sim.lock().streams.iter_mut().for_each(VecDeque::clear);
    }

    fn load(&self, code: &Code) -> Result<Function> {
        let handle =
            KERNELS.iter().position(|name| *name == code.entry).context("no such kernel")?;
        Ok(Function { handle, _module: Box::new(self.sim.lock().modules.clone()) })
    }

    fn connect(&self, _: &dyn Driver) -> Result<bool> {
        Ok(self.sim.lock().allows_peers)
    }

    fn context(&self) -> Option<&Arc<CudaContext>> {
        None
    }
}

struct SimStream {
    sim: Sim,
    index: usize,
}

impl SimStream {
    fn push(&self, step: impl FnOnce(&mut Machine) -> Step) -> Result<()> {
        let mut machine = self.sim.unless_lost()?;
        let step = step(&mut machine);
        machine.streams[self.index].push_back(step);
        Ok(())
    }
}

impl RawStream for SimStream {
    fn bind(&self) -> Result<()> {
        self.sim.unless_lost().map(drop)
    }

    fn record(&self, event: Event) -> Result<()> {
        self.push(|machine| {
            machine.records += 1;
            machine.reached.push(false);
            Step::Record(*machine.events[event.0].insert(machine.reached.len() - 1))
        })
    }

    fn wait(&self, event: Event) -> Result<()> {
        self.push(|machine| {
            machine.waits += 1;
            Step::Wait(machine.events[event.0].expect("the event has been recorded"))
        })
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.push(|_| Step::Copy { to, from, bytes })
    }

    unsafe fn zero(&self, at: Address, bytes: usize) -> Result<()> {
        self.push(|_| Step::Zero { at, bytes })
    }

    unsafe fn launch(
        &self,
        function: &Function,
        shape: LaunchConfig,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let ([a, b, sum, count], (..=1024, 1, 1)) = (&*arguments, shape.block_dim) else {
            bail!("invalid argument");
        };
        // SAFETY: these are the parameters of every simulated kernel.
        let (buffers, count) =
            unsafe { ([a, b, sum].map(|it| *it.cast::<Address>()), *count.cast::<u32>() as usize) };
        self.push(|machine| {
            machine.launches.push(self.index);
            Step::Launch { kernel: KERNELS[function.handle], buffers, count }
        })
    }

    fn cudarc(&self) -> Option<&Arc<CudaStream>> {
        None
    }

    fn with_blas(&self, _: &mut dyn FnMut(&CudaBlas) -> Result<()>) -> Result<()> {
        bail!("libcublas cannot be loaded")
    }
}
