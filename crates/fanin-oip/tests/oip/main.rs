//! Both sides of the protocol, against each other and against bytes written by hand.

mod grpc;
mod limits;
mod models;
mod remote;
mod replicas;
mod rest;
mod streams;
mod support;
mod triton;
