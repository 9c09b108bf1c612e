//! The files from which programs learn a jail's limits, where the jail has no cgroup v2 of its own to show.

use crate::cgroup::CPU_PERIOD_MICROSECONDS;
use crate::plan::Resources;

/// With no hierarchy beside any controller, this table says that the controllers are in cgroup v2.
pub(crate) const CONTROLLERS: &str = "#subsys_name\thierarchy\tnum_cgroups\tenabled\n\
    cpuset\t0\t1\t1\ncpu\t0\t1\t1\ncpuacct\t0\t1\t1\nblkio\t0\t1\t1\nmemory\t0\t1\t1\npids\t0\t1\t1\n";

/// Paths in `/sys/fs/cgroup`, and their contents.
pub(crate) fn limits(resources: &Resources) -> Vec<(&'static str, String)> {
    let text = |value: Option<u64>| value.map_or("max".into(), |value| value.to_string());
    let memory = resources.memory_bytes.map(|limit| limit.value);
    let quota = resources.cpu_thousandths.map(|limit| limit.value * CPU_PERIOD_MICROSECONDS / 1000);
    let mut files = vec![
        ("cgroup.controllers", "cpu memory pids".into()),
        ("cpu.max", format!("{} {CPU_PERIOD_MICROSECONDS}", text(quota))),
        ("memory.max", text(memory)),
        ("memory.high", text(None)),
        ("memory.swap.max", text(memory.map(|_| 0))),
        ("pids.max", text(resources.pids.map(|limit| limit.value))),
    ];
    // Node looks for these when `/proc/self/cgroup` lists version 1.
    for name in ["memory/memory.limit_in_bytes", "memory/memory.soft_limit_in_bytes"] {
        files.extend(memory.map(|bytes| (name, bytes.to_string())));
    }
    files
}
