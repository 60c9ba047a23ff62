//! Which series each number of a snapshot belongs to.

use super::{Histogram, Metrics, Reading};
use crate::observe::Counter;
use crate::observe::series::*;

pub(super) type Labels<'a> = &'a [(&'static str, &'a str)];

pub(super) enum Figure<'a> {
    Number(u64),
    Histogram(&'a Histogram),
}

impl Metrics {
    /// What meters record as it happens.
    pub(super) fn recorded(&self, mut visit: impl FnMut(&'static Series, Labels<'_>, Figure<'_>)) {
        for plan in &self.plans {
            let label = ("plan", &*plan.name);
            let failed = plan.failed.iter().map(|&(kind, count)| (Some(kind), count));
            for (error, count) in [(None, plan.succeeded)].into_iter().chain(failed) {
                visit(&RUNS, &[label, ("outcome", &outcome(error))], Figure::Number(count));
            }
            visit(&RUN_TIME, &[label], Figure::Histogram(&plan.time));
            visit(&ADMISSION, &[label], Figure::Histogram(&plan.admission));
            for node in &plan.nodes {
                let labels = [label, ("node", &node.name)];
                visit(&WAITING, &labels, Figure::Histogram(&node.waiting));
                visit(&COMPUTING, &labels, Figure::Histogram(&node.computing));
                visit(&BATCH_SIZE, &labels, Figure::Histogram(&node.batch_size));
                for (series, reading) in &node.custom {
                    let figure = match reading {
                        Reading::Number(number) => Figure::Number(*number),
                        Reading::Histogram(histogram) => Figure::Histogram(histogram),
                    };
                    visit(series, &labels, figure);
                }
                for counter in Counter::ALL {
                    if counter.is_always_reported() || node.count(counter) > 0 {
                        visit(counter.series(), &labels, Figure::Number(node.count(counter)));
                    }
                }
            }
        }
    }

    /// What only a snapshot reads.
    pub(super) fn sampled(&self, mut visit: impl FnMut(&'static Series, Labels<'_>, u64)) {
        for plan in &self.plans {
            visit(&RUNNING, &[("plan", &plan.name)], plan.running as u64);
            visit(&QUEUED, &[("plan", &plan.name)], plan.queued as u64);
        }
        for tenant in &self.tenants {
            let labels = [("tenant", tenant.name.as_deref().unwrap_or_default())];
            visit(&TENANT_RUNNING, &labels, tenant.running as u64);
            visit(&TENANT_QUEUED, &labels, tenant.queued as u64);
        }
        for device in &self.devices {
            let labels = [("device", &*device.name)];
            visit(&OUTSTANDING, &labels, device.outstanding as u64);
            visit(&CALLS, &labels, device.total_calls);
            visit(&MEMORY, &labels, device.memory_used);
            if let Some(limit) = device.memory_limit {
                visit(&MEMORY_LIMIT, &labels, limit);
            }
            visit(&MEMORY_HELD, &labels, device.memory_held);
            visit(&HEALTHY, &labels, device.fault.is_none().into());
        }
        for queue in &self.queues {
            visit(&DEPTH, &[("queue", &queue.name)], queue.len as u64);
            visit(&CAPACITY, &[("queue", &queue.name)], queue.capacity as u64);
        }
        visit(&ADMITTED_BYTES, &[], self.gauges.admitted_bytes);
        visit(&BUDGET, &[], self.gauges.memory_limit);
        visit(&BUDGET_USED, &[], self.gauges.memory_used);
        let buffers = self.gauges.buffers;
        visit(&HITS, &[], buffers.hits);
        visit(&MISSES, &[], buffers.misses);
        visit(&IDLE, &[], buffers.idle_bytes as u64);
        visit(&LENT, &[], buffers.lent_bytes as u64);
        visit(&COPIES, &[], self.gauges.output_copies);
    }
}
