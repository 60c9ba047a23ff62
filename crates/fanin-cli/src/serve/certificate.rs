//! The server's certificate, which is renewed as its models are.

use std::path::{Path, PathBuf};

use anyhow::Context;
use fanin_oip::Tls;

use super::stamps::Watch;
use crate::output;

pub struct Certificate {
    pub tls: Tls,
    /// The certificate's file and the key's.
    watch: Watch,
}

impl Certificate {
    pub fn read(certificate: &Path, key: &Path) -> anyhow::Result<Self> {
        let watch = Watch::new(vec![certificate.into(), key.into()]);
        Ok(Self { tls: read(&watch.paths)?, watch })
    }

    pub fn poll(&mut self) {
        if self.watch.poll() == Some(true) {
            self.renew();
        }
    }

    /// If its files have changed.
    pub fn renew(&mut self) {
        let now = self.watch.now();
        if std::mem::replace(&mut self.watch.used, now) == self.watch.used {
            return;
        }
        match read(&self.watch.paths) {
            Ok(renewed) => {
                self.tls.replace(&renewed);
                output::note("renewed the certificate");
            }
            Err(error) => output::error(error.context("the old certificate stays")),
        }
    }
}

fn read(paths: &[PathBuf]) -> anyhow::Result<Tls> {
    let [certificate, key] = [&paths[0], &paths[1]];
    let read = |path: &PathBuf| {
        std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
    };
    Tls::new(&read(certificate)?, &read(key)?)
        .with_context(|| format!("cannot use {} with {}", certificate.display(), key.display()))
}
