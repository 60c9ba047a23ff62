//! Compiles and runs the programs in the manual, as doctests.

#![cfg(doctest)]

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/guide.md")]
struct Guide;

#[doc = include_str!("../docs/serving.md")]
struct Serving;

#[doc = include_str!("../docs/control-flow.md")]
struct ControlFlow;

#[doc = include_str!("../docs/dynamic.md")]
struct Dynamic;

#[doc = include_str!("../docs/devices.md")]
struct Devices;

#[doc = include_str!("../docs/models.md")]
struct Models;

#[doc = include_str!("../docs/tasks.md")]
struct Tasks;

#[doc = include_str!("../docs/generation.md")]
struct Generation;

#[doc = include_str!("../docs/api.md")]
struct Api;

#[doc = include_str!("../docs/onnx.md")]
struct Onnx;

#[doc = include_str!("../docs/cuda.md")]
struct Cuda;

#[doc = include_str!("../docs/observing.md")]
struct Observing;

#[doc = include_str!("../docs/pipelines.md")]
struct Pipelines;

#[doc = include_str!("../docs/pool.md")]
struct Pool;

#[doc = include_str!("../docs/queues.md")]
struct Queues;

#[doc = include_str!("../docs/remote.md")]
struct Remote;

#[doc = include_str!("../docs/testing.md")]
struct Testing;

#[doc = include_str!("../docs/recipes.md")]
struct Recipes;
