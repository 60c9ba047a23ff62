//! One loaded model, and a call's way through it.

use std::pin::pin;
use std::sync::Arc;

use fanin::{Call, MemoryBudget, MemoryReservation, Port, Reply, Spec};
use futures::future::{Either, select};
use parking_lot::Mutex;
use rten::ThreadPool;

use super::arena::{Arena, Spares};
use super::array::{Array, Type};
use super::compile::Compiler;
use super::context::Context;
use super::error::{Shortage, cancelled, in_operator};
use super::program::Program;
use super::scope::Scope;
use super::value::Value;
use crate::Model;
use crate::analysis::Facts;
use crate::decoder::operators::Operators;

/// What all the models of one device share.
pub(super) struct Shared {
    threads: Arc<ThreadPool>,
    /// The buffers that ended calls have left for later ones. There are no more sets than slots.
    spares: Mutex<Vec<Spares>>,
    /// The size of one set. Idle buffers are outside the budget, so together they get a sixteenth of it.
    most_spare_bytes: u64,
}

impl Shared {
    pub(super) fn new(threads: usize, slots: usize, budget: &MemoryBudget) -> Self {
        Self {
            threads: Arc::new(ThreadPool::with_num_threads(threads)),
            spares: Mutex::default(),
            most_spare_bytes: budget.limit() / 16 / slots as u64,
        }
    }
}

pub(super) struct Session {
    program: Program,
    decoder: Operators,
    shared: Arc<Shared>,
}

impl Session {
    /// What the model keeps is held in `budget` for as long as the session lives.
    pub(super) fn load(
        model: &Model,
        shared: Arc<Shared>,
        budget: &MemoryBudget,
    ) -> anyhow::Result<Self> {
        let mut proto = model.packed().cloned().map_or_else(|| model.flattened(), Ok)?;
        let decoder = Operators::take_from(proto.main_mut(), budget)?;
        let inputs: Vec<_> = model.signature().inputs().iter().map(Port::name).collect();
        let (facts, threads, mut needed) = (Facts::of(&proto), &shared.threads, 0);
        let program = loop {
            let arena = Arena::new(budget.hold(needed)?, Spares::default());
            let compiler = Compiler {
                cx: Context {
                    arena: &arena,
                    threads,
                    is_cancelled: &|| false,
                    seeded_draws: &0.into(),
                    decoder: None,
                },
                reads_weights: true,
            };
            match threads.run(|| compiler.graph(proto.main(), &inputs, &facts, &Scope::default())) {
                // The budget then either has that much after all, or says how much it lacks.
                Err(error) if let Some(&Shortage(bytes)) = error.downcast_ref() => needed = bytes,
                compiled => {
                    arena.take_spares(0);
                    break compiled?;
                }
            }
        };
        // The operators have been checked, but an input may go to none.
        for port in model.signature().inputs() {
            if let Some(Err(error)) = port.ty().spec().and_then(Spec::dtype).map(Type::from_dtype) {
                return Err(in_operator(&format_args!("the input {:?}", port.name()), error));
            }
        }
        Ok(Self { program, decoder, shared })
    }

    /// A call that finds the budget short gives up all its memory, waits until it can have what it lacked,
    /// and starts again. So calls never wait for each other in a circle, and only one that could not fit
    /// alone fails.
    pub(super) fn run(&self, call: &Call) -> anyhow::Result<Reply> {
        let mut reservation = call.memory().empty_reservation();
        loop {
            match self.attempt(call, reservation) {
                Err(error) if let Some(&Shortage(bytes)) = error.downcast_ref() => {
                    reservation = wait_for(bytes, call)?
                }
                result => return result,
            }
        }
    }

    fn attempt(&self, call: &Call, reservation: MemoryReservation) -> anyhow::Result<Reply> {
        let Shared { threads, spares, most_spare_bytes } = &*self.shared;
        let arena = Arena::new(reservation, spares.lock().pop().unwrap_or_default());
        let (is_cancelled, seeded_draws) = (&|| call.is_cancelled(), &0.into());
        let decoder = Some((&self.decoder, call.context().ok()));
        let cx = Context { arena: &arena, threads, is_cancelled, seeded_draws, decoder };
        let input = |index| Ok(Value::Tensor(Array::from_tensor(cx, call.input(index)?)?));
        let inputs =
            || (0..self.program.input_count).map(input).collect::<anyhow::Result<Vec<_>>>();
        let reply = self.program.run_between(cx, inputs, |outputs| {
            let tensors = outputs.into_iter().map(|output| output.into_array()?.into_tensor(cx));
            let tensors = tensors.collect::<anyhow::Result<Vec<_>>>()?;
            Ok(tensors.into_iter().map(|(tensor, charge)| charge.follow(tensor)).collect())
        });
        spares.lock().push(arena.take_spares(*most_spare_bytes));
        reply
    }
}

/// Blocks the device's worker, which has nothing else to do.
fn wait_for(bytes: u64, call: &Call) -> anyhow::Result<MemoryReservation> {
    let budget = call.memory();
    let (reserving, ended) = (pin!(budget.reserve(bytes)), pin!(call.cancellation().cancelled()));
    match futures::executor::block_on(select(reserving, ended)) {
        Either::Left((reservation, _)) => Ok(reservation?),
        Either::Right(_) => Err(cancelled()),
    }
}
