//! The built-in devices pass the conformance suite, and broken ones do not.

use std::sync::Arc;
use std::time::Duration;

use fanin::test::{Accelerator, Conformance, MockDevice};
use fanin::{Call, DType, Device, Host, Program, Tensor, TensorMut};
use parking_lot::Mutex;

fn suite<D: Device>(device: impl Fn() -> D + 'static, program: Program) -> Conformance {
    let [ones, twos] = [1.0_f32, 2.0].map(|value| Tensor::from(vec![value; 4096]));
    Conformance::new(device, program)
        .example([ones.clone()], [ones])
        .example([twos.clone()], [twos])
}

fn copy(call: &Call) -> anyhow::Result<TensorMut> {
    let input = call.input(0)?;
    let mut output = call.alloc_output(0, DType::F32, input.shape())?;
    output.as_mut_slice::<f32>()?.iter_mut().zip(input.as_slice()?).for_each(|(y, x)| *y = *x);
    Ok(output)
}

#[test]
fn the_host_conforms() {
    suite(|| Host::new().slots(2), Program::blocking(|call| copy(call))).check().unwrap();
    suite(Host::new, Program::task(async |call| copy(&call))).check().unwrap();
}

#[test]
fn the_test_devices_conform() {
    let anything = Program::new("anything", ());
    suite(MockDevice::new, anything.clone()).check().unwrap();
    suite(|| MockDevice::new().slots(1).uninterruptible(), anything).check().unwrap();
    let identity = Accelerator::program(100, |inputs| Ok(inputs.to_vec()));
    suite(|| Accelerator::new("gpu").memory(200), identity).check().unwrap();
}

#[test]
fn a_device_that_keeps_a_call_or_an_input_or_answers_from_another_run_fails() {
    let (calls, inputs, first) = <(Arc<Mutex<Vec<_>>>, Mutex<Vec<_>>, Mutex<Option<_>>)>::default();
    let keeps_call = Program::task(async move |call| {
        let output = copy(&call)?;
        calls.lock().push(call);
        Ok(output)
    });
    let keeps_input = Program::blocking(move |call| {
        inputs.lock().push(call.input(0)?.clone());
        copy(call)
    });
    let repeats =
        Program::blocking(move |call| Ok(first.lock().get_or_insert(copy(call)?.freeze()).clone()));
    let cases = [
        (keeps_call, "waited 2s for a run"),
        (keeps_input, "waited 2s for the release of its inputs"),
        (repeats, "expected f32[4096] [2.0, "),
    ];
    for (program, cause) in cases {
        let error = suite(Host::new, program).patience(Duration::from_secs(2)).check().unwrap_err();
        assert_eq!(error.to_string(), "the device fails the check of concurrent runs");
        assert!(error.root_cause().to_string().starts_with(cause), "{error:#}");
    }
}
