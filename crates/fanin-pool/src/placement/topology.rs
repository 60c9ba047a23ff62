//! Which cores are allowed, and how fast each is.

use std::cmp::Reverse;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::Placement;

pub(super) const SYSFS: &str = "/sys/devices/system/cpu";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Core {
    pub(super) id: usize,
    /// Its highest frequency in kHz, or 1 for all if any is unknown.
    pub(super) frequency: u64,
}

/// The allowed cores, fastest first.
pub(super) struct Topology(Vec<Core>);

impl Topology {
    pub(super) fn read(sysfs: &Path, allowed: &[usize]) -> Self {
        let read = |&id: &usize| {
            let text =
                std::fs::read_to_string(sysfs.join(format!("cpu{id}/cpufreq/cpuinfo_max_freq")))
                    .ok()?;
            Some(Core {
                id,
                frequency: text.trim().parse().ok().filter(|&frequency| frequency > 0)?,
            })
        };
        // Virtual machines often show none, and a guess for some cores would be worse than none.
        let known: Option<Vec<_>> = allowed.iter().map(read).collect();
        let mut cores =
            known.unwrap_or_else(|| allowed.iter().map(|&id| Core { id, frequency: 1 }).collect());
        cores.sort_by_key(|core| (Reverse(core.frequency), core.id));
        Self(cores)
    }

    /// The cores in the order that threads take them. Never empty.
    pub(super) fn order(&self, placement: &Placement) -> io::Result<Vec<Core>> {
        let mut cores = self.0.clone();
        match placement {
            Placement::Anywhere | Placement::Fastest => {}
            Placement::Middle => cores.rotate_left(leading_class(&self.0).len()),
            Placement::Cores(listed) => {
                cores = listed.iter().map(|&id| self.find(id)).collect::<Result<_, _>>()?
            }
        }
        if cores.is_empty() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "the list of cores is empty"));
        }
        Ok(cores)
    }

    fn find(&self, id: usize) -> io::Result<Core> {
        self.0.iter().copied().find(|core| core.id == id).ok_or_else(|| {
            let mut allowed: Vec<_> = self.0.iter().map(|core| core.id).collect();
            allowed.sort_unstable();
            let message =
                format!("core {id} is outside the affinity mask, which allows {allowed:?}");
            io::Error::new(ErrorKind::InvalidInput, message)
        })
    }
}

/// The first cores, as far as they are equally fast.
pub(super) fn leading_class(cores: &[Core]) -> &[Core] {
    cores.chunk_by(|a, b| a.frequency == b.frequency).next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a tree in which core `n` has the `n`th text, or no file.
    fn topology(frequencies: &[Option<&str>], allowed: &[usize]) -> Topology {
        let sysfs = tempfile::tempdir().unwrap();
        for (id, text) in frequencies.iter().enumerate() {
            let folder = sysfs.path().join(format!("cpu{id}/cpufreq"));
            std::fs::create_dir_all(&folder).unwrap();
            text.iter()
                .for_each(|text| std::fs::write(folder.join("cpuinfo_max_freq"), text).unwrap());
        }
        Topology::read(sysfs.path(), allowed)
    }

    fn ids(topology: &Topology, placement: Placement) -> Vec<usize> {
        topology.order(&placement).unwrap().iter().map(|core| core.id).collect()
    }

    const PHONE: [Option<&str>; 6] = [
        Some("900000\n"),
        Some("900000\n"),
        Some("2400000\n"),
        Some("2400000\n"),
        Some("3000000\n"),
        Some("3000000\n"),
    ];

    #[test]
    fn cores_are_ranked_by_frequency_and_switching_modes_keeps_nothing() {
        let phone = topology(&PHONE, &[0, 1, 2, 3, 4, 5]);
        assert_eq!(ids(&phone, Placement::Fastest), [4, 5, 2, 3, 0, 1]);
        assert_eq!(ids(&phone, Placement::Middle), [2, 3, 0, 1, 4, 5]);
        assert_eq!(ids(&phone, Placement::Cores(vec![1, 5, 1])), [1, 5, 1]);
        assert_eq!(leading_class(&phone.order(&Placement::Middle).unwrap()).len(), 2);
    }

    #[test]
    fn only_allowed_cores_count() {
        let masked = topology(&PHONE, &[0, 3]);
        assert_eq!(ids(&masked, Placement::Fastest), [3, 0]);
        assert_eq!(ids(&masked, Placement::Middle), [0, 3]);
        let error = masked.order(&Placement::Cores(vec![4])).unwrap_err();
        assert_eq!(error.to_string(), "core 4 is outside the affinity mask, which allows [0, 3]");
    }

    #[test]
    fn missing_or_unreadable_frequencies_make_all_cores_equal() {
        for second in [None, Some("<unknown>\n"), Some("0\n"), Some("")] {
            let unknown = topology(&[Some("1000\n"), second, Some("3000\n")], &[0, 1, 2]);
            let equal = [0, 1, 2].map(|id| Core { id, frequency: 1 });
            assert_eq!(unknown.order(&Placement::Fastest).unwrap(), equal);
            assert_eq!(unknown.order(&Placement::Middle).unwrap(), equal);
        }
    }
}
