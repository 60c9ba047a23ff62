//! What Linux says of this process.

use anyhow::Context;

/// The number after `label` in `/proc/self/status`.
pub fn status(label: &str) -> anyhow::Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let number =
        status.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
    Ok(number.with_context(|| format!("the kernel reports no {label}"))?.parse()?)
}
