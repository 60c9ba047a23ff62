//! A dagx graph is used up by running it, so each run builds its own.

use std::sync::Arc;

use anyhow::bail;
use dagx::{DagRunner, Task, TaskHandle, task};
use fanin::Tensor;

use super::{Contender, Probe, Shape};

#[derive(Clone)]
pub struct Dagx {
    shape: Arc<Shape>,
    probe: Probe,
}

struct Source(Probe, Tensor);
struct One(Probe, usize);
struct Two(Probe, usize);
struct Three(Probe, usize);
struct Four(Probe, usize);
struct Eight(Probe, usize);

#[task]
impl Source {
    async fn run(&self) -> Tensor {
        self.0.visit(0).await;
        self.1.clone()
    }
}

#[task]
impl One {
    async fn run(&self, first: &Tensor) -> Tensor {
        self.0.visit(self.1).await;
        first.clone()
    }
}

#[task]
impl Two {
    async fn run(&self, first: &Tensor, _b: &Tensor) -> Tensor {
        self.0.visit(self.1).await;
        first.clone()
    }
}

#[task]
impl Three {
    async fn run(&self, first: &Tensor, _b: &Tensor, _c: &Tensor) -> Tensor {
        self.0.visit(self.1).await;
        first.clone()
    }
}

#[task]
impl Four {
    async fn run(&self, first: &Tensor, _b: &Tensor, _c: &Tensor, _d: &Tensor) -> Tensor {
        self.0.visit(self.1).await;
        first.clone()
    }
}

#[task]
impl Eight {
    #[allow(clippy::too_many_arguments, reason = "dagx passes each parent as an argument")]
    async fn run(
        &self,
        first: &Tensor,
        _b: &Tensor,
        _c: &Tensor,
        _d: &Tensor,
        _e: &Tensor,
        _f: &Tensor,
        _g: &Tensor,
        _h: &Tensor,
    ) -> Tensor {
        self.0.visit(self.1).await;
        first.clone()
    }
}

/// dagx allows eight parents, so a wider node gets a layer of joins, which are not counted as nodes.
fn add(
    dag: &DagRunner,
    probe: Probe,
    node: usize,
    parents: &[TaskHandle<Tensor>],
) -> anyhow::Result<TaskHandle<Tensor>> {
    Ok(match parents {
        [a] => dag.add_task(One(probe, node)).depends_on(a),
        [a, b] => dag.add_task(Two(probe, node)).depends_on((a, b)),
        [a, b, c] => dag.add_task(Three(probe, node)).depends_on((a, b, c)),
        [a, b, c, d] => dag.add_task(Four(probe, node)).depends_on((a, b, c, d)),
        [a, b, c, d, e, f, g, h] => {
            dag.add_task(Eight(probe, node)).depends_on((a, b, c, d, e, f, g, h))
        }
        wide if wide.len() > 8 => {
            let joins = wide.chunks(8).map(|group| add(dag, Probe::default(), node, group));
            add(dag, probe, node, &joins.collect::<anyhow::Result<Vec<_>>>()?)?
        }
        other => bail!("no task type has {} parents", other.len()),
    })
}

impl Contender for Dagx {
    async fn prepare(
        shape: &Arc<Shape>,
        probe: Probe,
        callers: usize,
    ) -> anyhow::Result<Vec<Self>> {
        Ok(vec![Self { shape: shape.clone(), probe }; callers])
    }

    async fn run(&mut self, input: Tensor) -> anyhow::Result<Tensor> {
        let dag = DagRunner::new();
        let mut handles: Vec<TaskHandle<Tensor>> = Vec::with_capacity(self.shape.len());
        handles.push(dag.add_task(Source(self.probe, input)).into());
        let mut inputs = Vec::new();
        for (node, parents) in self.shape.parents.iter().enumerate().skip(1) {
            inputs.clear();
            inputs.extend(parents.iter().map(|&parent| handles[parent]));
            handles.push(add(&dag, self.probe, node, &inputs)?);
        }
        dag.run(|future| drop(tokio::spawn(future))).await?;
        Ok(dag.get(handles[self.shape.len() - 1])?)
    }
}
