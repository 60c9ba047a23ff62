//! The Hub client, against a small Hub on 127.0.0.1.

mod cache;
mod companions;
mod network;
mod server;
