//! Finds the caller's own cgroup in each hierarchy.

use std::fs;
use std::path::{Path, PathBuf};

use super::Controller;
use crate::report::Enforcement;

/// A server that has no systemd to ask for scopes is started in this leaf, and its jails go beside it.
const SERVER_LEAF: &str = "/cofferdam.server";

#[derive(Default)]
pub(super) struct Layout {
    memberships: String,
    mounts: String,
}

fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn above_server(path: &str) -> &str {
    path.strip_suffix(SERVER_LEAF).map_or(path, |parent| &path[..=parent.len()])
}

impl Layout {
    pub fn read() -> Self {
        Self { memberships: read("/proc/self/cgroup"), mounts: read("/proc/self/mountinfo") }
    }

    /// The caller's v2 cgroup, unless the host keeps its controllers in v1.
    pub fn own_if_unified() -> Option<PathBuf> {
        let mut layout = Self { memberships: read("/proc/self/cgroup"), mounts: String::new() };
        if layout.membership(Controller::Memory.name()).is_some() {
            return None;
        }
        layout.mounts = read("/proc/self/mountinfo");
        layout.own(Controller::Memory).map(|(_, directory)| directory)
    }

    /// The path in the v1 hierarchy that has this controller, or for "" in the v2 one.
    fn membership(&self, controller: &str) -> Option<&str> {
        self.memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        })
    }

    pub fn own(&self, controller: Controller) -> Option<(Enforcement, PathBuf)> {
        let (version, path) = match self.membership(controller.name()) {
            Some(path) => (Enforcement::CgroupV1, path),
            None => (Enforcement::CgroupV2, self.membership("").map(above_server)?),
        };
        // A cgroup outside the caller's cgroup namespace has no directory.
        if path.split('/').any(|part| part == "..") {
            return None;
        }
        // The last mount wins, since it covers earlier ones.
        self.mounts.lines().rev().find_map(|line| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let mut fields = filesystem.split(' ');
            let matches = match (version, fields.next()?) {
                (Enforcement::CgroupV1, "cgroup") => {
                    fields.nth(1)?.split(',').any(|name| name == controller.name())
                }
                (version, kind) => version == Enforcement::CgroupV2 && kind == "cgroup2",
            };
            let mut fields = mount.split(' ').skip(3);
            let (root, point) = fields.next().zip(fields.next()).filter(|_| matches)?;
            Some((version, Path::new(point).join(Path::new(path).strip_prefix(root).ok()?)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own(memberships: &str, controller: Controller) -> Option<(Enforcement, PathBuf)> {
        let mounts = "1 0 0:1 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
            2 0 0:2 / /sys/fs/cgroup/cpu,cpuacct rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n\
            3 0 0:3 /docker/a /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
            4 0 0:4 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
        Layout { memberships: memberships.into(), mounts: mounts.into() }.own(controller)
    }

    #[test]
    fn finds_each_controller_in_a_hybrid_layout() {
        let memberships = "3:cpuset:/x\n2:cpu,cpuacct:/a:b\n1:memory:/docker/a/job\n0::/user.slice\n";
        let found = |controller, version, path: &str| {
            assert_eq!(own(memberships, controller), Some((version, path.into())))
        };
        found(Controller::Cpu, Enforcement::CgroupV1, "/sys/fs/cgroup/cpu,cpuacct/a:b");
        found(Controller::Memory, Enforcement::CgroupV1, "/sys/fs/cgroup/memory/job");
        found(Controller::Pids, Enforcement::CgroupV2, "/sys/fs/cgroup/unified/user.slice");
    }

    #[test]
    fn jails_go_beside_a_servers_leaf() {
        let found = |path| own(&format!("0::{path}\n"), Controller::Pids).unwrap().1;
        assert_eq!(found("/cofferdam.server"), Path::new("/sys/fs/cgroup/unified"));
        assert_eq!(found("/pod/cofferdam.server"), Path::new("/sys/fs/cgroup/unified/pod"));
        assert_eq!(found("/cofferdam.server2"), Path::new("/sys/fs/cgroup/unified/cofferdam.server2"));
    }

    #[test]
    fn never_settles_for_a_cgroup_that_is_not_the_callers() {
        assert_eq!(own("1:memory:/docker/b\n0::/\n", Controller::Memory), None);
        assert_eq!(own("0::/../other\n", Controller::Memory), None);
    }
}
