use std::task::{Context, Poll};

use crate::{Error, Outputs, Plan, Request, Run};

/// Always ready: admission decides when a request is called, since it depends on the request's priority
/// and deadline. A refusal is the response future's error.
impl tower_service::Service<Request> for Plan {
    type Response = Outputs;
    type Error = Error;
    type Future = Run;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Run {
        self.run(request)
    }
}
