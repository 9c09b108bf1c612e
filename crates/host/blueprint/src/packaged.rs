//! The settings in `/etc` that are still as their packages shipped them. Anyone can download those, so they hold no
//! secret. A sandbox gets a copy, which a later edit on the host cannot reach.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use cofferdam_jail::{Access, Kind};
use cofferdam_state::registry::remove_unused;
use md5::{Digest, Md5};

/// In the state directory.
pub(crate) const DIRECTORY: &str = "etc";
/// Where a sandbox has the copy. Links in `/etc` lead there, since a mount for each name would slow the start.
const PLACE: &str = "/etc/.packaged";
const DATABASE: &str = "/var/lib/dpkg/status";

/// What only a running machine's own services read. A final `*` matches the rest of a name.
const UNUSED: &str = "apparmor* apt cron* dbus-1 depmod.d dhcp grub.d init init.d initramfs-tools kernel logcheck \
    logrotate* modprobe.d modules* network* NetworkManager pam.* ppp rc* rsyslog* runit security selinux skel sudo* sv \
    sysctl* systemd udev ufw update-motd.d X11";

/// The copy stays in the state directory while this lives.
pub struct Packaged {
    path: PathBuf,
    _lock: File,
}

impl Packaged {
    /// `None` on a host without dpkg, or with no room for the copy. A sandbox then only sees less.
    pub(crate) fn open() -> Option<Self> {
        let database = fs::metadata(DATABASE).ok()?;
        // The copy is not synced, so it is not trusted after a restart.
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let parent = cofferdam_state::state_directory(DIRECTORY).ok()?;
        let path = parent.join(format!("{}-{}.{}", boot.trim(), database.ctime(), database.ctime_nsec()));
        let hold = || {
            let lock = File::open(&path)?;
            lock.lock_shared()?;
            // It may have been removed while this waited.
            path.metadata().map(|_| lock)
        };
        let lock = hold().or_else(|_| {
            let turn = File::open(&parent)?;
            turn.lock()?;
            hold().or_else(|_| renew(&parent, &path).and_then(|()| hold()))
        });
        Some(Self { _lock: lock.ok()?, path })
    }

    /// The copy's mount, and links to it. `is_taken` says what the sandbox has at a path already, and `is_above` where
    /// it has something further down, so that a directory must be a real one.
    pub(crate) fn entries(
        &self,
        is_taken: impl Fn(&Path) -> bool,
        is_above: impl Fn(&Path) -> bool,
    ) -> Vec<(PathBuf, Kind)> {
        if is_taken(PLACE.as_ref()) {
            return Vec::new();
        }
        let mount = Kind::Host { source: self.path.clone(), access: Access::Read, as_owner: true };
        let (mut entries, mut pending) = (vec![(PLACE.into(), mount)], vec![PathBuf::new()]);
        while let Some(directory) = pending.pop() {
            for entry in self.path.join(&directory).read_dir().into_iter().flatten().flatten() {
                let name = directory.join(entry.file_name());
                match Path::new("/etc").join(&name) {
                    path if is_taken(&path) => {}
                    path if is_above(&path) => pending.push(name),
                    path => entries.push((path, Kind::Symlink(Path::new(PLACE).join(name)))),
                }
            }
        }
        entries
    }
}

/// Makes the copy at `path`, and removes those beside it that no sandbox has.
fn renew(parent: &Path, path: &Path) -> io::Result<()> {
    for old in parent.read_dir()?.flatten() {
        remove_unused(&old.path());
    }
    let draft = parent.join("draft");
    let made = copy(&String::from_utf8_lossy(&fs::read(DATABASE)?), "/etc".as_ref(), &draft)
        .and_then(|()| fs::rename(&draft, path));
    made.inspect_err(|_| drop(fs::remove_dir_all(&draft)))
}

/// In dpkg's database each settings file has a line of its own: a space, its path, and the MD5 sum that it came with.
fn copy(database: &str, etc: &Path, to: &Path) -> io::Result<()> {
    make_directory(to)?;
    for line in database.lines().filter_map(|line| line.strip_prefix(" /etc/")) {
        let Some((name, shipped)) = line.rsplit_once(' ').map(|(name, sum)| (Path::new(name), sum)) else {
            continue;
        };
        let is_plain = name.components().all(|part| matches!(part, Component::Normal(_)));
        let file =
            etc.join(name).symlink_metadata().ok().filter(|file| file.is_file() && file.mode() & 0o004 != 0);
        let Some(file) = file.filter(|_| is_plain && !is_unused(name)) else { continue };
        let Ok(content) = fs::read(etc.join(name)) else { continue };
        if Md5::digest(&content).iter().map(|byte| format!("{byte:02x}")).collect::<String>() == shipped {
            let place = to.join(name);
            place.parent().map_or(Ok(()), make_directory)?;
            fs::write(&place, content)?;
            fs::set_permissions(place, Permissions::from_mode(file.mode() & 0o755))?;
        }
    }
    Ok(())
}

fn is_unused(name: &Path) -> bool {
    let top = name.iter().next().unwrap_or_default().to_string_lossy();
    UNUSED
        .split_whitespace()
        .any(|unused| unused.strip_suffix('*').map_or(top == unused, |start| top.starts_with(start)))
}

/// Readable by all, whatever the caller's umask.
fn make_directory(path: &Path) -> io::Result<()> {
    if !path.exists() {
        path.parent().map_or(Ok(()), make_directory)?;
        fs::create_dir(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o755))?;
    }
    Ok(())
}
