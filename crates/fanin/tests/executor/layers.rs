//! Users' own layers around a node, and Tower's around a plan.

use std::sync::Arc;

use fanin::layer::{Layer, Site};
use fanin::test::MockDevice;
use fanin::{Call, ErrorKind, Kernel, KernelInfo, Reply, Retry, Tensor, async_trait};
use tower::{ServiceBuilder, ServiceExt};

use crate::support::*;

/// Appends a digit to the input.
struct Append(f32);

struct Appended(f32, Arc<dyn Kernel>);

impl Layer for Append {
    fn wrap(&self, inner: Arc<dyn Kernel>, site: &Site) -> anyhow::Result<Arc<dyn Kernel>> {
        anyhow::ensure!(self.0 < 10.0, "{} is no digit for {}", self.0, site.node());
        Ok(Arc::new(Appended(self.0, inner)))
    }
}

#[async_trait]
impl Kernel for Appended {
    fn info(&self) -> &KernelInfo {
        self.1.info()
    }

    async fn call(&self, call: Call) -> anyhow::Result<Reply> {
        let longer = Tensor::from([numbers(call.input(0)?)[0] * 10.0 + self.0]);
        self.1.call(call.with_inputs([longer.into()])).await
    }
}

#[tokio::test(start_paused = true)]
async fn layers_apply_in_the_order_given_and_outside_a_retry() {
    let retry = Retry::new(2).only_if(|_| true);
    let rig = Rig::new(&single(|it| it.retry(retry).layer(Append(2.0)).layer(Append(3.0)))).await;
    rig.mock.node("a").fail_next("once");
    assert_eq!(y(rig.plan.run(x(1.0)).await), 123.0);
    assert_eq!(served(&rig.mock), [123.0, 123.0]);
    assert!(rig.executor.gauges().is_at_rest());

    let unfit = rig.executor.load(&single(|node| node.layer(Append(10.0)))).await;
    assert_error(unfit, ErrorKind::InvalidGraph, r#"node "a": 10 is no digit for a"#);
}

#[tokio::test(start_paused = true)]
async fn a_plan_is_a_tower_service() {
    let rig = Rig::with(limited(1, 0), MockDevice::new(), &chain(&["a"])).await;
    let service = ServiceBuilder::new()
        .map_request(x)
        .map_response(|outputs| number(&outputs, "y"))
        .service(rig.plan.clone());
    rig.mock.node("a").delay(MS);
    let (first, second) = tokio::join!(service.clone().oneshot(1.0), service.oneshot(2.0));
    assert_eq!((first.unwrap(), kind(second)), (1.0, ErrorKind::Overloaded));
}

#[tokio::test(start_paused = true)]
async fn a_closure_is_a_layer_and_may_call_the_kernel_twice() {
    let twice = fanin::layer::from_fn(async |call: Call, next| {
        let once = next.call(call.fork()).await?;
        next.call(call.with_inputs(once)).await
    });
    let rig = Rig::new(&single(|node| node.layer(twice).layer(Append(2.0)))).await;
    assert_eq!(y(rig.plan.run(x(1.0)).await), 122.0);
}
