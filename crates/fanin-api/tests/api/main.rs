//! The routes, on tiny models. `tests/interop/clients.py` has the real clients on real ones.

mod completions;
mod errors;
mod replies;
mod support;
