//! A sticky fault, in a process of its own because it loses the context for good.

#![allow(unsafe_code, reason = "nothing checks a kernel's arguments")]

#[path = "gpu/support.rs"]
mod support;

use fanin::ErrorKind;
use support::*;

#[tokio::test]
#[ignore = "needs a GPU"]
async fn on_gpu_a_fault_fails_every_waiter_and_the_device() {
    let executor = executor(&fanin_cuda::Cuda::open(0).unwrap());
    let plan = executor.load(&doubling(&add(), &["gpu"; 3])).await.unwrap();
    assert_eq!(apply(&plan, [1.0_f32]).await.unwrap(), [8.0_f32].into());

    // The kernel traps on a negative number.
    for result in futures::future::join_all((0..8).map(|_| apply(&plan, [-1.0_f32]))).await {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::DeviceLost);
    }
    assert!(executor.devices()[0].fault.is_some() && plan.check_ready().is_err());
    assert_eq!(apply(&plan, [1.0_f32]).await.unwrap_err().kind(), ErrorKind::DeviceLost);
    executor.shutdown().await;
}
