//! One model, loaded by ONNX Runtime.

use std::ffi::CString;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::anyhow;
use fanin::{Call, Error, ErrorKind, MemoryBudget, MemoryReservation, Port, Reply, Signature};
use futures::executor::block_on;
use futures::future::{Either, select};
use ort::AsPointer;
use ort::session::{IoBinding, SessionInputValue, SessionOutputs, SharedSessionInner};

use super::allocator::Metered;
use super::library::Library;
use super::meter::Usage;
use super::operators::{self, Decoder};
use super::outputs::Outputs;
use super::stop::Stop;
use super::{Ort, load, values};
use crate::Model;
use crate::decoder::operators::Operators;

/// How the operators that look something up say that an index, such as a token id, is out of range.
const INDEX_ERRORS: [&str; 6] = [
    "indices element out of data bounds",
    "input index out of range",
    "Out of range value in index tensor",
    "invalid index found",
    "invalid indice found",
    "position_ids value",
];

/// How it says that the system has no memory, or that a tensor is larger than any that it will make.
const MEMORY_ERRORS: [&str; 6] = [
    "CUDA failure 2: out of memory",
    "bad_alloc",
    "bad allocation",
    "Failed to allocate memory",
    "output tensor would require",
    "size overflow",
];

pub(super) struct Session {
    engine: Metered,
    decoder: Option<Arc<Decoder>>,
    signature: Signature,
    pub(super) gpu: Option<usize>,
    /// Whether the calling thread must not compute.
    flushes_to_zero: bool,
    /// Until a call shows that the declared shapes of the outputs are wrong.
    writes_in_place: AtomicBool,
    _weights: MemoryReservation,
}

/// How one start of a call ended, if not with an error.
enum Attempt {
    Replied(Reply),
    /// It needs at least this many bytes, and they were not free.
    Lacked(u64),
}

impl Session {
    pub(super) fn load(
        model: &Model,
        options: &Ort,
        library: &Library,
        threads: usize,
        budget: &MemoryBudget,
    ) -> anyhow::Result<Self> {
        let mut builder = load::configure(options, library, threads)?;
        let packed = model.packed().filter(|_| options.provider.is_none());
        let (mut proto, mut decoder) = (packed.unwrap_or(model.proto()).clone(), None);
        if packed.is_some() {
            let own = Decoder::new(Operators::take_from(proto.main_mut(), budget)?);
            builder = builder.with_operators(operators::domain(&own)?).map_err(load::plain)?;
            decoder = Some(own);
        } else {
            model.check_standard()?;
        }
        let mut weights = budget.hold(proto.main().weight_bytes())?;
        let engine = load::load(&proto, builder, library, budget)?;
        drop(proto);
        library.blocks.release();
        // The meter sees the weights that were packed or widened, but not always those used as they are.
        let unseen = if options.provider.is_some() { 0 } else { weights.bytes() };
        let bytes = engine.meter().bytes().max(unseen);
        if bytes != weights.bytes() {
            drop(weights);
            weights = budget.hold(bytes)?;
        }
        Ok(Self {
            engine,
            decoder,
            signature: model.signature().clone(),
            gpu: options.gpu,
            flushes_to_zero: options.flushes_to_zero,
            writes_in_place: (!options.flushes_to_zero).into(),
            _weights: weights,
        })
    }

    pub(super) fn run(&self, call: &Call, stop: &Arc<Stop>) -> anyhow::Result<Reply> {
        let mut outputs = match self.writes_in_place.load(Relaxed) {
            true => Outputs::guessed(&self.signature, call),
            false => Outputs::copied(&self.signature),
        };
        let reply = self.run_within_budget(call, stop, &mut outputs);
        if reply.is_ok() || !outputs.are_in_place || !stop.resume() {
            return reply;
        }
        // The engine checks a buffer's shape before it writes there, so a wrong guess is an error like any
        // other. Only a call without the guesses tells which it was.
        outputs.are_in_place = false;
        let reply = self.run_within_budget(call, stop, &mut outputs)?;
        self.writes_in_place.store(false, Relaxed);
        Ok(reply)
    }

    /// A call that finds the budget taken gives up what it has, waits for more, and starts again.
    fn run_within_budget(
        &self,
        call: &Call,
        stop: &Arc<Stop>,
        outputs: &mut Outputs<'_>,
    ) -> anyhow::Result<Reply> {
        let budget = call.memory();
        let mut reserved = budget.empty_reservation();
        loop {
            let lacked = match self.attempt(call, stop, outputs, reserved)? {
                Attempt::Replied(reply) => return Ok(reply),
                Attempt::Lacked(bytes) => bytes,
            };
            // Twice as much where that can be had, so that it starts again only a few times.
            let most = budget.limit().saturating_sub(budget.held());
            let reserving = pin!(budget.reserve(lacked.saturating_mul(2).min(most).max(lacked)));
            reserved = match block_on(select(reserving, pin!(call.cancellation().cancelled()))) {
                Either::Left((Err(refusal), _)) => return Err(refusal.into()),
                Either::Left((Ok(reserved), _)) if stop.resume() => reserved,
                _ => return Err(Error::new(ErrorKind::Cancelled, "the call was cancelled").into()),
            };
        }
    }

    fn attempt(
        &self,
        call: &Call,
        stop: &Arc<Stop>,
        outputs: &mut Outputs<'_>,
        reserved: MemoryReservation,
    ) -> anyhow::Result<Attempt> {
        let (mut session, meter) = (self.engine.session.lock(), self.engine.meter());
        let (session, given) = (&mut *session, reserved.bytes());
        let _batch = self.decoder.as_ref().map(|decoder| decoder.work_on(call.context().ok()));
        if self.flushes_to_zero {
            let inputs = self.inputs(|index| Ok(values::copy(call.input(index)?)?.into()))?;
            let _released = AwaitRelease::of(session);
            let (computed, usage) = meter
                .measure(reserved, stop, || block_on(session.run_async(inputs, &stop.options)?));
            return conclude(call, computed, usage, given, outputs);
        }

        let inputs = self.inputs(|index| values::borrow(call.input(index)?))?;
        // It points into the inputs and the buffers, and runs once, while both are alive.
        let mut binding = session.create_binding()?;
        inputs.iter().try_for_each(|(name, value)| bind_borrowed(&mut binding, name, value))?;
        outputs.bind(&mut binding)?;
        let (computed, usage) = meter
            .measure(reserved, stop, || session.run_binding_with_options(&binding, &stop.options));
        conclude(call, computed, usage, given, outputs)
    }

    fn inputs<'a, 'v>(
        &'a self,
        convert: impl Fn(usize) -> anyhow::Result<SessionInputValue<'v>>,
    ) -> anyhow::Result<Vec<(&'a str, SessionInputValue<'v>)>> {
        let names = self.signature.inputs().iter().map(Port::name).zip(0..);
        names
            .map(|(name, index)| {
                Ok((name, convert(index).map_err(|cause| anyhow!("input {name:?}: {cause}"))?))
            })
            .collect()
    }
}

/// When dropped, waits until the thread of an asynchronous run has let go of the session, which it does just after it
/// has answered. If that thread were the last to let go, it would join itself and free weights through an allocator
/// that is gone.
struct AwaitRelease {
    session: Arc<SharedSessionInner>,
    holders: usize,
}

impl AwaitRelease {
    fn of(session: &ort::session::Session) -> Self {
        let session = session.inner();
        Self { holders: Arc::strong_count(&session), session }
    }
}

impl Drop for AwaitRelease {
    fn drop(&mut self) {
        while Arc::strong_count(&self.session) > self.holders {
            std::thread::yield_now();
        }
    }
}

/// Makes a reply of what the engine returned, for a call that started with `given` bytes reserved.
fn conclude(
    call: &Call,
    computed: ort::Result<SessionOutputs<'_>>,
    usage: Usage,
    given: u64,
    outputs: &mut Outputs<'_>,
) -> anyhow::Result<Attempt> {
    let computed = match (computed, usage.lacked) {
        (Ok(computed), _) => computed,
        (Err(_), Some(bytes)) => return Ok(Attempt::Lacked(bytes)),
        (Err(cause), None) => return Err(classify(cause)),
    };
    // While they are copied, the outputs are there twice.
    let for_copying = usage.reserved.bytes().saturating_mul(2);
    match outputs.reply(call, &computed).map_err(Error::from) {
        Ok(reply) => Ok(Attempt::Replied(reply)),
        Err(error)
            if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Overloaded)
                && for_copying > given =>
        {
            Ok(Attempt::Lacked(for_copying))
        }
        Err(error) => Err(error.into()),
    }
}

/// ONNX Runtime's codes do not tell these apart, so its messages must.
fn classify(cause: ort::Error) -> anyhow::Error {
    let says = |words: &str| cause.message().contains(words);
    if INDEX_ERRORS.into_iter().any(says) {
        let message = "an index, such as a token id, is out of range";
        Error::caused_by(ErrorKind::InvalidInput, message, cause).into()
    } else if MEMORY_ERRORS.into_iter().any(says) {
        Error::caused_by(ErrorKind::OutOfMemory, "not enough memory for the call", cause).into()
    } else {
        cause.into()
    }
}

/// `IoBinding::bind_input` would copy a borrowed tensor.
#[expect(unsafe_code, reason = "ort has no safe way to bind an input without a copy")]
fn bind_borrowed(
    binding: &mut IoBinding,
    name: &str,
    value: &SessionInputValue<'_>,
) -> anyhow::Result<()> {
    let name = CString::new(name)?;
    // SAFETY: all three pointers are live for the call, and the status is new and ours. The binding keeps
    // a pointer to the elements, which `Session::run` uses only while the call that owns them is alive.
    unsafe {
        let status = (ort::api().BindInput)(binding.ptr_mut(), name.as_ptr(), value.ptr());
        Ok(ort::Error::result_from_status(status)?)
    }
}
