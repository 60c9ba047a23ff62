//! Where tensors' memory comes from, and when it goes.

use std::sync::Arc;

use fanin::{Call, DType, ErrorKind, Graph, Program, Request, Tensor, TensorMut};

use crate::support::*;

fn address(tensor: &Tensor) -> usize {
    tensor.as_slice::<f32>().unwrap().as_ptr().addr()
}

fn buffer(len: usize) -> (TensorMut, usize) {
    let elements = vec![9.0_f32; len];
    let address = elements.as_ptr().addr();
    (elements.into(), address)
}

/// Adds its input to memory from `alloc_output`, which shows whatever that held.
fn accumulate() -> Program {
    Program::task(async |call: Call| {
        let input = call.input(0)?;
        let mut output = call.alloc_output(0, DType::F32, input.shape())?;
        let sums = output.as_mut_slice::<f32>()?.iter_mut();
        sums.zip(input.as_slice::<f32>()?).for_each(|(sum, x)| *sum += x);
        Ok(output)
    })
}

fn accumulating(nodes: usize) -> Graph {
    from_x_to_y(|graph, x| {
        (0..nodes).fold(x, |value, index| {
            graph.node(format!("n{index}"), accumulate()).input(value).output()
        })
    })
}

#[tokio::test]
async fn a_chain_updates_the_callers_input_in_place() {
    let increment = |call: &mut Call| {
        let mut tensor = call.take_input(0)?.try_into_mut().expect("the only reference");
        tensor.as_mut_slice::<f32>()?[0] += 1.0;
        Ok(tensor)
    };
    let graph = from_x_to_y(|graph, x| {
        let first = graph.node("first", Program::blocking(increment)).input(x).output();
        let ordered = graph.task("ordered", fanin::Inputs::after((), first), async |(), _| Ok(()));
        graph.node("second", Program::blocking(increment)).input(first).after(ordered).output()
    });
    let (input, start) = buffer(1);
    let outputs = Rig::new(&graph).await.plan.run(Request::new().input("x", input)).await.unwrap();
    assert_eq!((number(&outputs, "y"), address(outputs.tensor("y").unwrap())), (11.0, start));
}

#[tokio::test]
async fn a_kernel_writes_straight_into_the_callers_buffer_run_after_run() {
    let rig = Rig::new(&accumulating(2)).await;
    let (mut buffer, start) = buffer(4);
    for input in [vec![1.0_f32, 2.0], vec![3.0; 4]] {
        let request = Request::new().input("x", input.clone()).output_into("y", buffer);
        let output: Tensor = rig.plan.run(request).await.unwrap().take("y").unwrap();
        assert_eq!((output.as_slice().unwrap(), address(&output)), (&input[..], start));
        buffer = output.try_into_mut().unwrap();
    }
    assert_eq!(rig.executor.gauges().output_copies, 0);
}

#[tokio::test]
async fn any_other_kernel_costs_one_counted_copy() {
    let rig = Rig::new(&chain(&["a", "b"])).await;
    let (buffer, start) = buffer(4);
    let outputs = rig.plan.run(x(1.0).output_into("a", buffer)).await.unwrap();
    assert_eq!((number(&outputs, "a"), address(outputs.tensor("a").unwrap())), (1.0, start));
    assert_eq!(number(&outputs, "y"), 1.0, "the graph's outputs come too");
    assert_eq!(rig.executor.gauges().output_copies, 1);
}

#[tokio::test]
async fn a_buffer_that_does_not_fit_is_an_error_on_both_paths() {
    for (graph, prefix, value) in
        [(accumulating(1), "node \"n0\": ", "n0"), (chain(&["a"]), "", "a")]
    {
        let rig = Rig::new(&graph).await;
        let request = || Request::new().input("x", [1.0_f32; 3]);
        let unfit = format!("{prefix}the buffer for {value:?} does not fit");
        assert_error(
            rig.plan.run(request().output_into("y", buffer(2).0)).await,
            ErrorKind::InvalidInput,
            &format!("{unfit}: shape [3] needs 3 elements, the buffer holds 2"),
        );
        assert_error(
            rig.plan.run(request().output_into("y", vec![0_i32; 3])).await,
            ErrorKind::InvalidInput,
            &format!("{unfit}: expected f32 elements, got i32"),
        );
        rig.assert_healthy().await;
    }
}

#[tokio::test]
async fn a_later_run_never_touches_an_earlier_callers_buffer() {
    let rig = Rig::new(&accumulating(1)).await;
    let earlier = rig.plan.run(x(1.0).output_into("y", buffer(1).0)).await;
    assert_eq!(y(rig.plan.run(x(2.0)).await), 2.0);
    assert_eq!(y(earlier), 1.0);
}

#[tokio::test]
async fn a_long_chain_takes_turns_on_two_pooled_buffers_that_show_no_old_data() {
    let rig = Rig::new(&accumulating(10)).await;
    for value in [1.0_f32, 2.0] {
        let outputs = rig.plan.run(Request::new().input("x", vec![value; 1024])).await.unwrap();
        assert_eq!(outputs.tensor("y").unwrap(), &Tensor::from(vec![value; 1024]));
    }
    let buffers = rig.executor.gauges().buffers;
    assert_eq!((buffers.misses, buffers.hits, buffers.lent_bytes), (2, 18, 0));
}

#[tokio::test]
async fn a_value_is_freed_after_its_last_reader_while_the_run_goes_on() {
    let rig = Rig::new(&chain(&["reader", "slow"])).await;
    rig.mock.node("reader").reply(|_| Ok(Tensor::from([0.0_f32])));
    let gate = rig.mock.node("slow").gate();
    let owner: Arc<[f32]> = Arc::from([1.0]);
    let _run =
        rig.plan.run(Request::new().input("x", Tensor::from_owner([1], owner.clone()).unwrap()));
    gate.reached(1).await;
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[tokio::test]
async fn an_output_whose_size_overflows_is_an_error() {
    let rig = Rig::new(&chain(&["a"])).await;
    rig.mock.node("a").reply(|call| Ok(call.alloc_output(0, DType::F32, [usize::MAX, 2])?));
    let message = format!("node \"a\": output 0: the size of shape [{}, 2] overflows", usize::MAX);
    assert_error(rig.plan.run(x(1.0)).await, ErrorKind::KernelFailed, &message);
}

#[tokio::test]
async fn a_buffer_that_memory_cannot_hold_is_not_the_callers_bad_input() {
    let rig = Rig::new(&chain(&["a"])).await;
    assert_eq!(kind(rig.plan.alloc("x", [1 << 58])), ErrorKind::OutOfMemory);
    assert_eq!(kind(rig.plan.alloc("x", [usize::MAX; 2])), ErrorKind::InvalidInput);
    let cause = TensorMut::zeros(fanin::DType::F32, [1 << 58]).unwrap_err();
    assert_eq!(fanin::Error::from(cause).kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_printed_request_shows_no_data() {
    let request =
        x(123.0).context(456).output_into("y", Tensor::from([789.0_f32]).into_mut().unwrap());
    let printed = format!("{request:?}");
    assert!(printed.contains("f32[1]"), "{printed}");
    assert!(["123", "456", "789"].iter().all(|secret| !printed.contains(secret)), "{printed}");
}
