//! Builds the jail's root from the plan's entries, and moves into it.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use cofferdam_sys::mount::{Depth, restrict};
use cofferdam_wire::{Result, Step};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, fstat, mkdirat, mknodat, openat, symlinkat, unlinkat,
};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MountPropagationFlags, UnmountFlags};

use crate::mounts::{attach, copy, copy_from_host, flags, locate, new_filesystem};
use crate::plan::{Access, Deferred, Entry, Image, JailPlan, Kind, Layered, Network, Restore};
use crate::{sys_files, written};

/// A directory of the host's to build on. It is covered only in the jail's namespace.
const SITE: &str = "/dev";

pub(crate) struct Root {
    top: OwnedFd,
    /// The filesystems that are the jail's own, in which paths may be made.
    own: Vec<u64>,
    read_only: bool,
    /// Holds the scratch directories and the empty stand-ins. Its own top is never visible in the jail.
    pub scratch: OwnedFd,
    pub layer: Option<OwnedFd>,
    /// The image's owned layer and the spill, until it is mounted.
    image_layers: [Option<OwnedFd>; 2],
    /// An image of which only some paths can be changed. It is made read-only last.
    guarded: Option<OwnedFd>,
    pub proc: Option<OwnedFd>,
    /// The jail is in a cgroup v2 of its own.
    has_cgroup: bool,
    has_held_layer: bool,
    /// The stores of the gated shares that are yet to be mounted.
    stores: std::vec::IntoIter<Option<OwnedFd>>,
    /// For each gated share: its store, its writable mount, and the read-only mount that covers both.
    pub gated: Vec<[OwnedFd; 3]>,
    /// The directory of the last entry, if it is also that of this one, and so has not been mounted over.
    last_parent: RefCell<Option<(PathBuf, Rc<OwnedFd>)>>,
}

/// `trees` has a slot for each of the plan's sources, filled where the keeper has opened it.
pub(crate) fn build(
    plan: &JailPlan,
    mut trees: Vec<Option<OwnedFd>>,
    archive: Option<OwnedFd>,
    has_cgroup: bool,
) -> Result<Root> {
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).step("make the mount namespace private")?;
    if !plan.has("mounts") {
        let mut root = Root::new(0).step("make the jail's root")?;
        configure_namespaces(&File::open("/proc").step("open /proc")?.into(), plan).step("set sysctls")?;
        root.proc =
            new_filesystem("proc", &[], flags(Access::Read)).ok().filter(|_| plan.has("pid-namespace"));
        // This uncovers the site.
        return [(); 2]
            .iter()
            .try_for_each(|()| rustix::mount::unmount(SITE, UnmountFlags::DETACH))
            .step("leave the mounts out")
            .map(|()| root);
    }
    for (source, tree) in plan.sources().zip(&mut trees) {
        if let (Some((source, access, _)), None) = (source, &tree) {
            *tree = Some(copy_from_host(source, access)?);
        }
    }

    let umask = rustix::process::umask(Mode::empty());
    let mut root = Root::new(plan.resources.scratch_bytes).step("make the jail's root")?;
    (root.layer, root.has_cgroup) = (trees.pop().flatten(), has_cgroup);
    let spill = trees.pop().flatten();
    root.image_layers = [trees.pop().flatten(), spill];
    root.stores = trees.split_off(plan.entries.len()).into_iter();
    if let Some((archive, restore)) = archive.zip(plan.restores) {
        let is_no_damage = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
        };
        if let Err(error) =
            written::unpack(archive, &root.scratch, root.image_layers[1].as_ref(), root.layer.as_ref())
            && (restore == Restore::Whole || is_no_damage(&error))
        {
            return Err(cofferdam_wire::Failure::new("restore the snapshot's files", error).remedy(
                "check that the sandbox's --memory and --disk have room for them, or pass --salvage",
            ));
        }
    }
    for (entry, tree) in plan.entries.iter().zip(trees) {
        let added = root.add(entry, tree, plan).step(format_args!("set up {:?} in the jail", entry.path));
        added.map_err(|error| match entry.kind {
            Kind::Proc => error.remedy(
                "the kernel allows a new /proc only where the old one is fully visible; in Docker, pass \
                 `--security-opt systempaths=unconfined`, and see docs/hosts.md",
            ),
            Kind::Layered { .. } => error.remedy(
                "review mode needs a workspace with no mount point in it, and a state directory outside it, on a \
                 filesystem such as ext4, XFS or Btrfs; move it with COFFERDAM_HOME, or use a microVM",
            ),
            Kind::Deferred(_) => error.remedy(
                "something else listens to seccomp here, so a writable directory may hold no mount point, and not the state \
                 directory, which must be on a filesystem such as ext4; move that with COFFERDAM_HOME, or use a microVM",
            ),
            _ => error,
        })?;
    }
    rustix::process::umask(umask);
    root.enter().step("move into the jail's root")?;
    if let Some(Entry { kind: Kind::Image(image), .. }) = plan.entries.first() {
        crate::image::give_owners(&image.owners).step("give the image's files their owners").map_err(
            |error| {
                error.remedy(
                    "they are copied to memory for that, so raise --memory and --disk, or use a microVM",
                )
            },
        )?;
    }
    // What the gate mounts must reach the namespaces that the role makes, and the gate's own copies.
    for (path, _) in plan.gated().filter(|(_, share)| plan.nests || !share.masked.is_empty()) {
        rustix::mount::mount_change(path, MountPropagationFlags::SHARED | MountPropagationFlags::REC)
            .step("share the gate's mounts")?;
    }
    Ok(root)
}

impl Root {
    fn new(scratch_bytes: u64) -> io::Result<Self> {
        // To tmpfs, 0 means no limit. Inodes take memory too, so there is one for each page.
        let size = scratch_bytes.max(4096);
        let (size, inodes) = (size.to_string(), (size / 4096 + 64).to_string());
        let options = [("mode", "755"), ("size", &size), ("nr_inodes", &inodes)];
        let scratch = new_filesystem("tmpfs", &options, flags(Access::Write))?;
        let top = new_filesystem("tmpfs", &[("mode", "755")], flags(Access::Write))?;
        // Older kernels copy only from an attached mount. This one leaves with the old root.
        attach(&scratch, locate(CWD, Path::new(SITE), ResolveFlags::empty())?)?;
        attach(&top, &scratch)?;
        create(&scratch, Path::new("directory"), true)?;
        create(&scratch, Path::new("file"), false)?;
        Ok(Self {
            own: vec![fstat(&top)?.st_dev, fstat(&scratch)?.st_dev],
            read_only: true,
            top,
            scratch,
            layer: None,
            image_layers: [None, None],
            guarded: None,
            proc: None,
            has_cgroup: false,
            has_held_layer: false,
            stores: Vec::new().into_iter(),
            gated: Vec::new(),
            last_parent: RefCell::default(),
        })
    }

    fn add(&mut self, entry: &Entry, tree: Option<OwnedFd>, plan: &JailPlan) -> io::Result<()> {
        let path = entry.path.as_path();
        self.last_parent.get_mut().take_if(|(last, _)| path.parent() != Some(last));
        let no_exec = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NOEXEC;
        match &entry.kind {
            Kind::Host { .. } => self.mount(&tree.ok_or(Errno::BADF)?, path),
            Kind::Image(image) => self.add_image(image, &tree.ok_or(Errno::BADF)?, path),
            Kind::Layered(Layered { upper, masks, .. }) => {
                let mut lower = format!("{upper}-source");
                self.hold(&lower, &tree.ok_or(Errno::BADF)?)?;
                if !std::mem::replace(&mut self.has_held_layer, true) {
                    self.hold("layer", self.layer.as_ref().ok_or(Errno::BADF)?)?;
                }
                if !masks.is_empty() {
                    lower = format!("{}:{lower}", self.mask_layer(&lower, masks)?);
                }
                let work = if upper == "upper" { "layer/work".into() } else { format!("layer/{upper}-work") };
                self.mount(&self.overlay(&lower, &format!("layer/{upper}"), &work)?, path)
            }
            Kind::Deferred(Deferred { held, layer, masks, .. }) => {
                let [source, store] = ["source", "store"].map(|part| format!("{}-{part}", self.stores.len()));
                let (stored, tree) = self.stores.next().flatten().zip(tree).ok_or(Errno::BADF)?;
                self.hold(&source, &tree).and_then(|()| self.hold(&store, &stored))?;
                let masks = (!masks.is_empty()).then(|| self.mask_layer(&source, masks)).transpose()?;
                let lower = masks
                    .into_iter()
                    .chain([format!("{store}/{held}"), source])
                    .collect::<Vec<_>>()
                    .join(":");
                let [upper, work] = ["upper", "work"].map(|name| format!("{store}/{layer}/{name}"));
                self.mount(&self.overlay(&lower, &upper, &work)?, path)
            }
            Kind::Gated(_) => {
                let (store, writable) = self.stores.next().flatten().zip(tree).ok_or(Errno::BADF)?;
                self.mount(&store, path)?;
                attach(&writable, &store)?;
                let view = copy(&writable, Access::Read)?;
                attach(&view, &writable)?;
                self.gated.push([store, writable, view]);
                Ok(())
            }
            Kind::Scratch { mode } => {
                let name = written::scratch_name(path);
                self.ensure_in_scratch(&name, *mode)?;
                self.mount(&self.copy_from_scratch(&name, Access::Write)?, path)
            }
            Kind::Proc => {
                let proc = new_filesystem("proc", &[], no_exec | MountAttrFlags::MOUNT_ATTR_NODEV)?;
                self.mount(&proc, path)?;
                configure_namespaces(self.proc.insert(proc), plan)
            }
            Kind::Sys => self.add_cpus(path).and_then(|()| self.add_limits(path, plan)),
            Kind::Terminals => {
                let options = [("ptmxmode", "666"), ("mode", "620"), ("max", "256")];
                self.mount(&new_filesystem("devpts", &options, no_exec)?, path)
            }
            Kind::File(content) => {
                let how = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let open =
                    |parent: &OwnedFd, name: &Path| openat(parent, name, how, Mode::from_raw_mode(0o644));
                File::from(self.replace(path, open)?).write_all(content)
            }
            Kind::Symlink(target) => self.replace(path, |parent, name| symlinkat(target, parent, name)),
            Kind::Cover(content) => self.cover_with(path, content),
            Kind::Lock => self.if_present(path, |place| attach(copy(&place, Access::Read)?, place)),
            Kind::Hide => self.if_present(path, |place| self.cover(&place)),
        }
    }

    fn add_image(&mut self, image: &Image, tree: &OwnedFd, path: &Path) -> io::Result<()> {
        let [owned, spill] = std::mem::take(&mut self.image_layers);
        for (name, tree) in [("image", Some(tree)), ("owned", owned.as_ref()), ("spill", spill.as_ref())] {
            tree.map_or(Ok(()), |tree| self.hold(name, tree))?;
        }
        let [upper, work] = [written::IMAGE_LAYER, "work"]
            .map(|name| format!("{}{name}", spill.as_ref().map_or("", |_| "spill/")));
        let overlay = self.overlay(if owned.is_some() { "owned:image" } else { "image" }, &upper, &work)?;
        self.mount(&overlay, path)?;
        self.own.push(fstat(&overlay)?.st_dev);
        for path in image.writable.iter().flatten() {
            match locate(&overlay, path.as_ref(), ResolveFlags::BENEATH) {
                // An earlier self of the sandbox has removed it.
                Err(Errno::NOENT) => {}
                place => {
                    place.map_err(Into::into).and_then(|place| attach(copy(&place, Access::Write)?, place))?
                }
            }
        }
        self.guarded = image.writable.as_ref().map(|_| overlay.try_clone()).transpose()?;
        if path.parent().is_none() {
            (self.top, self.read_only) = (overlay, false);
        }
        Ok(())
    }

    fn add_cpus(&self, sys: &Path) -> io::Result<()> {
        let (cpus, Ok(place)) = (
            sys.join("devices/system/cpu"),
            locate(CWD, "/sys/devices/system/cpu".as_ref(), ResolveFlags::empty()),
        ) else {
            return Ok(());
        };
        self.mount(&copy(place, Access::Read)?, &cpus)?;
        // It says which attacks the host is open to.
        self.if_present(&cpus.join("vulnerabilities"), |place| self.cover(&place))
    }

    fn add_limits(&self, sys: &Path, plan: &JailPlan) -> io::Result<()> {
        let path = sys.join("fs/cgroup");
        // Java and Go find the directory in the table of mounts. On a host that has never mounted cgroup v2, doing so
        // would add a line to every process's list of cgroups.
        let memberships = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let is_mounted = memberships.lines().any(|line| line.starts_with("0::"));
        let real = match is_mounted.then(|| new_filesystem("cgroup2", &[], flags(Access::Read))).transpose() {
            // A security module may forbid it.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
            real => real?,
        };
        if let Some(real) = real {
            self.mount(&real, &path)?;
            if self.has_cgroup {
                return Ok(());
            }
            if memberships.lines().count() > 1 {
                self.cover_with("/proc/cgroups".as_ref(), sys_files::CONTROLLERS.as_bytes())?;
            }
        }
        // Any real cgroup there is the caller's, which is covered.
        ["limits", "limits/memory"].into_iter().try_for_each(|name| self.ensure_in_scratch(name, 0o755))?;
        for (name, content) in sys_files::limits(&plan.resources) {
            self.write_in_scratch(&format!("limits/{name}"), format!("{content}\n").as_bytes())?;
        }
        self.mount(&self.copy_from_scratch("limits", Access::Read)?, &path)
    }

    fn write_in_scratch(&self, name: &str, content: &[u8]) -> io::Result<()> {
        let how = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        File::from(openat(&self.scratch, name, how, Mode::from_raw_mode(0o644))?).write_all(content)
    }

    fn cover_with(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        self.if_present(path, |place| {
            let name = cofferdam_wire::random_hex(8).map_err(io::Error::other)?;
            self.write_in_scratch(&name, content)?;
            attach(self.copy_from_scratch(name, Access::Read)?, place)
        })
    }

    fn find(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        locate(&self.top, path, ResolveFlags::IN_ROOT)
    }

    fn if_present(&self, path: &Path, act: impl FnOnce(OwnedFd) -> io::Result<()>) -> io::Result<()> {
        match self.find(path) {
            Err(Errno::NOENT) => Ok(()),
            place => act(place?),
        }
    }

    /// Finds `path`, making it and its parents where they are missing.
    fn ensure(&self, path: &Path, directory: bool) -> io::Result<OwnedFd> {
        match self.find(path) {
            Err(Errno::NOENT) => {
                let (parent, name) = self.own_parent(path)?;
                create(&parent, name, directory)?;
                Ok(locate(&parent, name, ResolveFlags::BENEATH)?)
            }
            place => Ok(place?),
        }
    }

    /// The directory in which to make `path`. It is one of the jail's own, so the host never gets a placeholder.
    fn own_parent<'a>(&self, path: &'a Path) -> io::Result<(Rc<OwnedFd>, &'a Path)> {
        let (above, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        if let Some((_, parent)) = self.last_parent.borrow().as_ref().filter(|(last, _)| last == above) {
            return Ok((Rc::clone(parent), Path::new(name)));
        }
        let parent = Rc::new(self.ensure(above, true)?);
        if !self.own.contains(&fstat(&parent)?.st_dev) {
            return Err(Errno::NOENT.into());
        }
        self.last_parent.replace(Some((above.into(), Rc::clone(&parent))));
        Ok((parent, Path::new(name)))
    }

    /// Has `make` create `path`, in place of what an image has there.
    fn replace<T>(
        &self,
        path: &Path,
        make: impl Fn(&OwnedFd, &Path) -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        let (parent, name) = self.own_parent(path)?;
        Ok(match make(&parent, name) {
            Err(Errno::EXIST) => unlinkat(&parent, name, AtFlags::empty()).and_then(|()| make(&parent, name)),
            made => made,
        }?)
    }

    /// A snapshot may have put the directory there already.
    fn ensure_in_scratch(&self, name: impl AsRef<Path>, mode: u32) -> io::Result<()> {
        match mkdirat(&self.scratch, name.as_ref(), Mode::from_raw_mode(mode)) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Gives a tree a name in the scratch filesystem, for an overlay to find it by.
    fn hold(&self, name: &str, tree: &OwnedFd) -> io::Result<()> {
        create(&self.scratch, Path::new(name), true)?;
        attach(tree, locate(&self.scratch, Path::new(name), ResolveFlags::BENEATH)?)
    }

    /// Makes a layer to lie on `source`, and returns its name. A mount on each file would not do: git on the host writes its
    /// configuration to a lock file first.
    fn mask_layer(&self, source: &str, masks: &[(std::ffi::OsString, Vec<u8>)]) -> io::Result<String> {
        let name = format!("{source}-masks");
        let mode_of = |path: &Path| -> io::Result<_> {
            Ok(fstat(locate(&self.scratch, &Path::new(source).join(path), ResolveFlags::BENEATH)?)?.st_mode)
        };
        for (path, content) in masks {
            for above in Path::new(path).ancestors().skip(1).collect::<Vec<_>>().into_iter().rev() {
                self.ensure_in_scratch(Path::new(&name).join(above), mode_of(above)?)?;
            }
            let (place, how) = (
                Path::new(&name).join(path),
                OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
            );
            File::from(openat(&self.scratch, &place, how, Mode::from_raw_mode(mode_of(path.as_ref())?))?)
                .write_all(content)?;
            mknodat(
                &self.scratch,
                place.with_extension("lock"),
                FileType::CharacterDevice,
                Mode::empty(),
                0,
            )?;
        }
        Ok(name)
    }

    fn overlay(&self, lower: &str, upper: &str, work: &str) -> io::Result<OwnedFd> {
        [upper, work].into_iter().try_for_each(|name| self.ensure_in_scratch(name, 0o755))?;
        rustix::process::fchdir(&self.scratch)?;
        let options = [("lowerdir", lower), ("upperdir", upper), ("workdir", work), ("userxattr", "")];
        new_filesystem("overlay", &options, flags(Access::Write))
    }

    fn mount(&self, tree: &OwnedFd, path: &Path) -> io::Result<()> {
        attach(tree, self.ensure(path, is_directory(tree)?)?)
    }

    fn copy_from_scratch(&self, name: impl AsRef<Path>, access: Access) -> io::Result<OwnedFd> {
        copy(locate(&self.scratch, name.as_ref(), ResolveFlags::BENEATH)?, access)
    }

    fn cover(&self, place: &OwnedFd) -> io::Result<()> {
        let stand_in = if is_directory(place)? { "directory" } else { "file" };
        attach(self.copy_from_scratch(stand_in, Access::Read)?, place)
    }

    fn enter(&self) -> io::Result<()> {
        restrict(
            self.top.as_fd(),
            Depth::Top,
            flags(if self.read_only { Access::Read } else { Access::Write }),
            None,
        )?;
        if let Some(image) = &self.guarded {
            restrict(image.as_fd(), Depth::Top, flags(Access::Read), None)?;
        }
        rustix::process::fchdir(&self.top)?;
        // Stacks the old root on the new one, from where it is detached.
        rustix::process::pivot_root(".", ".")?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)?;
        Ok(rustix::process::chdir("/")?)
    }
}

fn is_directory(file: &OwnedFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode).is_dir())
}

fn create(parent: &OwnedFd, name: &Path, directory: bool) -> rustix::io::Result<()> {
    if directory {
        mkdirat(parent, name, Mode::from_raw_mode(0o755))
    } else {
        mknodat(parent, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
    }
}

/// Sets the sysctls that belong to the jail's own namespaces.
fn configure_namespaces(proc: &OwnedFd, plan: &JailPlan) -> io::Result<()> {
    // The first is a second guard behind seccomp. The second lets a server inside listen on port 80.
    let own_network =
        (plan.network == Network::Loopback).then_some("sys/net/ipv4/ip_unprivileged_port_start");
    for setting in (!plan.nests && plan.has("namespace-quota"))
        .then_some("sys/user/max_user_namespaces")
        .into_iter()
        .chain(own_network)
    {
        File::from(openat(proc, setting, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?)
            .write_all(b"0")?;
    }
    Ok(())
}
