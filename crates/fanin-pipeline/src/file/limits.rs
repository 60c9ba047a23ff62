//! The tables `limits`, `tenants` and `other_tenants`.

use fanin::{ExecutorBuilder, Limits, TenantLimits};

use super::Settings;

pub(super) fn limits(mut table: Settings<'_>) -> anyhow::Result<Limits> {
    let limits = table.count("running")?.into_iter().fold(Limits::new(), Limits::running);
    let limits = table.get("queued")?.into_iter().fold(limits, Limits::queued);
    let limits = table.size("bytes")?.into_iter().fold(limits, Limits::bytes);
    table.finish().map(|()| limits)
}

pub(super) struct Tenants {
    named: Vec<(String, TenantLimits)>,
    others: Option<TenantLimits>,
}

impl Tenants {
    pub(super) fn read(file: &mut Settings<'_>) -> anyhow::Result<Self> {
        let named = file.tables("tenants", "tenant")?.into_iter();
        let named = named
            .map(|(name, table)| Ok((name.to_owned(), tenant(table)?)))
            .collect::<anyhow::Result<_>>()?;
        Ok(Self { named, others: file.table("other_tenants")?.map(tenant).transpose()? })
    }

    pub(super) fn add_to(&self, builder: ExecutorBuilder) -> ExecutorBuilder {
        let builder = self.others.into_iter().fold(builder, ExecutorBuilder::other_tenants);
        self.named.iter().fold(builder, |builder, (name, limits)| builder.tenant(&**name, *limits))
    }
}

fn tenant(mut table: Settings<'_>) -> anyhow::Result<TenantLimits> {
    let weight = table.count("weight")?.map(|weight| weight.try_into().unwrap_or(u32::MAX));
    let limits = weight.into_iter().fold(TenantLimits::new(), TenantLimits::weight);
    let limits = table.count("running")?.into_iter().fold(limits, TenantLimits::running);
    let limits = table.get("queued")?.into_iter().fold(limits, TenantLimits::queued);
    table.finish().map(|()| limits)
}
