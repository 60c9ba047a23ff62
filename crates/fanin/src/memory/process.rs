//! How much memory the system lets this process use.

use std::num::NonZeroUsize;
use std::path::Path;

/// glibc maps 64 MiB for the arena of each thread that allocates, and a stack has 2 MiB.
const ADDRESSES_OF_A_THREAD: u64 = 66 << 20;
const STACK_OF_A_THREAD: u64 = 2 << 20;

/// The budget of an executor that computes on `threads`: four fifths of what the process can still
/// get. The rest is for what nobody counts, such as requests, idle buffers and fragmentation.
pub(crate) fn default_limit(threads: NonZeroUsize) -> u64 {
    let system = System(|path: &Path| std::fs::read_to_string(path).ok());
    system.room(threads.get() as u64).or_else(machine).map_or(u64::MAX, |room| room / 5 * 4)
}

/// The machine's memory, on a system that has no `/proc` to tell it.
#[cfg(any(target_os = "macos", windows))]
fn machine() -> Option<u64> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    Some(system.total_memory()).filter(|&bytes| bytes > 0)
}

#[cfg(not(any(target_os = "macos", windows)))]
fn machine() -> Option<u64> {
    None
}

/// Linux's accounts of the process, behind a function that reads a file.
struct System<F>(F);

impl<F: Fn(&Path) -> Option<String>> System<F> {
    fn read(&self, path: impl AsRef<Path>) -> String {
        self.0(path.as_ref()).unwrap_or_default()
    }

    /// What is left under the tightest limit, if any is known.
    fn room(&self, threads: u64) -> Option<u64> {
        let (status, limits) = (self.read("/proc/self/status"), self.read("/proc/self/limits"));
        // The runtime, the compute pool, a device's workers and its engine each start that many.
        let started = threads.saturating_add(1).saturating_mul(4);
        let left = |limit: Option<u64>, in_use: &str, for_a_thread: u64| {
            let left = limit?.saturating_sub(kibibytes(&status, in_use).unwrap_or(0));
            // Threads share arenas once addresses are short, so they never need most of them.
            Some(left - started.saturating_mul(for_a_thread).min(left / 2))
        };
        let rooms = [
            left(kibibytes(&self.read("/proc/meminfo"), "MemTotal:"), "RssAnon:", 0),
            left(self.cgroup_limit(), "RssAnon:", 0),
            left(number(&limits, "Max address space"), "VmSize:", ADDRESSES_OF_A_THREAD),
            left(number(&limits, "Max data size"), "VmData:", STACK_OF_A_THREAD),
        ];
        rooms.into_iter().flatten().min()
    }

    /// The least limit of the process's control groups and their parents, in version 1 or 2.
    fn cgroup_limit(&self) -> Option<u64> {
        let (groups, mounts) = (self.read("/proc/self/cgroup"), self.read("/proc/self/mountinfo"));
        let limit_under = |mount: Mount<'_>| {
            let group = Path::new(mount.version.group(&groups)?);
            // A container may see only its own group, at the mount point.
            let below = group.strip_prefix(mount.root).unwrap_or(Path::new(""));
            let file = mount.version.limit_file();
            let limit = |group| self.read(mount.point.join(group).join(file)).trim().parse().ok();
            below.ancestors().filter_map(limit).min()
        };
        mounts.lines().filter_map(Mount::parse).filter_map(limit_under).min()
    }
}

/// Where a hierarchy of control groups that can limit memory is mounted.
struct Mount<'a> {
    version: Cgroups,
    /// The group that is at `point`.
    root: &'a Path,
    point: &'a Path,
}

impl<'a> Mount<'a> {
    /// Reads a line of `mountinfo`: `ID PARENT DEVICE ROOT POINT ... - TYPE SOURCE OPTIONS`.
    fn parse(line: &'a str) -> Option<Self> {
        let (mount, filesystem) = line.split_once(" - ")?;
        let version = match filesystem.split_once(' ')? {
            ("cgroup2", _) => Cgroups::V2,
            ("cgroup", rest) if rest.split([' ', ',']).any(|it| it == "memory") => Cgroups::V1,
            _ => return None,
        };
        let mut paths = mount.split(' ').skip(3).map(Path::new);
        Some(Self { version, root: paths.next()?, point: paths.next()? })
    }
}

#[derive(Clone, Copy)]
enum Cgroups {
    V1,
    V2,
}

impl Cgroups {
    /// The process's group, from lines of the form `ID:CONTROLLERS:GROUP`.
    fn group(self, groups: &str) -> Option<&str> {
        let wanted = match self {
            Self::V1 => "memory",
            Self::V2 => "",
        };
        groups.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|controller| controller == wanted).then_some(group)
        })
    }

    fn limit_file(self) -> &'static str {
        match self {
            Self::V1 => "memory.limit_in_bytes",
            Self::V2 => "memory.max",
        }
    }
}

/// The number that follows `label` at the start of a line. `unlimited` is none.
fn number(text: &str, label: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

fn kibibytes(text: &str, label: &str) -> Option<u64> {
    number(text, label)?.checked_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const MACHINE: (&str, &str) = ("/proc/meminfo", "MemTotal:  16777216 kB\nMemFree: 1 kB\n");

    fn room(files: &[(&str, &str)]) -> Option<u64> {
        let find = |path: &Path| files.iter().find(|(name, _)| Path::new(name) == path);
        System(|path: &Path| find(path).map(|(_, text)| text.to_string())).room(1)
    }

    #[test]
    fn the_machine_bounds_what_is_not_resident_yet() {
        assert_eq!(room(&[]), None);
        assert_eq!(room(&[MACHINE, ("/proc/self/status", "RssAnon:\t1048576 kB")]), Some(15 * GIB));
    }

    #[test]
    fn a_parent_group_limits_its_children() {
        let files = [
            MACHINE,
            ("/proc/self/cgroup", "0::/pods/one\n"),
            ("/proc/self/mountinfo", "30 2 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 none rw\n"),
            ("/sys/fs/cgroup/pods/one/memory.max", "max\n"),
            ("/sys/fs/cgroup/pods/memory.max", "2147483648\n"),
        ];
        assert_eq!(room(&files), Some(2 * GIB));
    }

    #[test]
    fn a_container_finds_its_group_of_version_1_at_the_mount_point() {
        let files = [
            MACHINE,
            ("/proc/self/cgroup", "5:cpu:/\n4:memory:/docker/a\n0::/\n"),
            ("/proc/self/mountinfo", "40 3 0:36 /docker/a /cg/memory ro - cgroup cgroup rw,memory"),
            ("/cg/memory/memory.limit_in_bytes", "1073741824\n"),
        ];
        assert_eq!(room(&files), Some(GIB));
    }

    #[test]
    fn resource_limits_leave_room_for_what_is_mapped_and_for_threads() {
        let status = ("/proc/self/status", "VmSize:\t1048576 kB\nVmData:\t524288 kB\n");
        let under = |limits| room(&[MACHINE, status, ("/proc/self/limits", limits)]);
        let addresses = "Max data size unlimited unlimited\nMax address space 6442450944 unlimited";
        assert_eq!(under(addresses), Some(5 * GIB - 8 * ADDRESSES_OF_A_THREAD));
        let data = "Max data size 1073741824 unlimited bytes";
        assert_eq!(under(data), Some(GIB / 2 - 8 * STACK_OF_A_THREAD));
    }
}
