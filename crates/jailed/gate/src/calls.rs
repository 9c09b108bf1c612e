//! Reads a waiting call's arguments, and turns the many forms of each call into one.

use std::os::fd::{AsRawFd, OwnedFd};

use cofferdam_sys::confine::Notification;
use rustix::fs::{
    AtFlags, CWD, Gid, Mode, OFlags, RenameFlags, ResolveFlags, Timespec, Timestamps, UTIME_NOW, Uid,
    XattrFlags,
};

use crate::caller::Caller;

const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

/// A path as a call names it. An empty one is the descriptor itself.
#[derive(Clone)]
pub(crate) struct At {
    pub descriptor: i32,
    pub path: Vec<u8>,
    /// Whether a symbolic link at its end is followed.
    pub follows: bool,
    pub resolve: ResolveFlags,
}

pub(crate) enum Change {
    Mode(Mode),
    Owner(Option<Uid>, Option<Gid>),
    Times(Timestamps),
    Size(u64),
    SetAttribute(Vec<u8>, Vec<u8>, XattrFlags),
    RemoveAttribute(Vec<u8>),
}

/// What a new name is to be.
pub(crate) enum New {
    Directory(Mode),
    /// With its type in the mode.
    Node(u32),
    Symlink(Vec<u8>),
    /// The caller's descriptor of it.
    Socket(i32),
}

pub(crate) enum Operation {
    Open(At, OFlags, Mode),
    Make(At, New),
    Link(At, At),
    Remove { at: At, is_directory: bool },
    Rename(At, At, RenameFlags),
    Change(At, Change),
    Access(At, rustix::fs::Access),
    Enter(At),
}

pub(crate) enum Answer {
    /// It is for the kernel.
    GoOn,
    Done,
    /// The caller goes on waiting.
    Later,
    Opened {
        file: OwnedFd,
        closes_on_exec: bool,
    },
}

/// The kernel ignores the high half of an argument that is an `int`.
pub(crate) fn low(argument: u64) -> u32 {
    u32::try_from(argument & u64::from(u32::MAX)).unwrap_or_default()
}

fn words<const N: usize>(caller: &Caller<'_>, address: u64) -> Option<[i64; N]> {
    let bytes = caller.bytes(address, 8 * N)?;
    bytes.as_chunks().0.iter().map(|word| i64::from_ne_bytes(*word)).collect::<Vec<_>>().try_into().ok()
}

/// `scale` turns the fractions into nanoseconds. With none, the times are whole seconds.
fn times(caller: &Caller<'_>, address: u64, scale: Option<i64>) -> Option<Change> {
    let [access, fraction, modification, other] = match (address, scale) {
        (0, _) => [0, UTIME_NOW, 0, UTIME_NOW],
        (_, None) => words(caller, address).map(|[access, modification]| [access, 0, modification, 0])?,
        (_, Some(scale)) => {
            let [access, fraction, modification, other] = words(caller, address)?;
            [access, fraction.checked_mul(scale)?, modification, other.checked_mul(scale)?]
        }
    };
    Some(Change::Times(Timestamps {
        last_access: Timespec { tv_sec: access, tv_nsec: fraction },
        last_modification: Timespec { tv_sec: modification, tv_nsec: other },
    }))
}

/// `None` if the call is the kernel's to make, or its arguments cannot be read or make no sense. The kernel then gives the error.
pub(crate) fn decode(caller: &Caller<'_>, call: &Notification) -> Option<Operation> {
    use Operation::{Access, Change as Alter, Enter, Link, Make, Open, Remove, Rename};
    let ([a, b, c, d, e, _], here) = (call.arguments, u64::from(CWD.as_raw_fd().cast_unsigned()));
    let place = |descriptor, path, follows| At {
        descriptor: low(descriptor).cast_signed(),
        path,
        follows,
        resolve: ResolveFlags::empty(),
    };
    let named = |descriptor, path, follows| {
        Some(place(descriptor, caller.text(path).filter(|path| !path.is_empty())?, follows))
    };
    let (entry, own) =
        (|descriptor, path| named(descriptor, path, false), |descriptor| place(descriptor, Vec::new(), true));
    let flagged = |descriptor, path, flags| {
        let flags = AtFlags::from_bits_retain(low(flags));
        let path =
            caller.text(path).filter(|path| !path.is_empty() || flags.contains(AtFlags::EMPTY_PATH))?;
        Some(place(descriptor, path, !flags.contains(AtFlags::SYMLINK_NOFOLLOW)))
    };
    let name = cofferdam_jail::call_name(call.number);
    let is_by_descriptor = ["fchmod", "fchown", "fsetxattr", "fremovexattr"].contains(&name)
        || b == 0 && ["utimensat", "futimesat"].contains(&name);
    if name == "umask" || is_by_descriptor && caller.can_change(low(a).cast_signed()) {
        caller.process.last_umask.set(caller.process.last_umask.get().filter(|_| name != "umask"));
        return None;
    }
    let mode = |bits| Mode::from_raw_mode(low(bits));
    let open = |descriptor, path, flags: OFlags, bits| {
        let follows = !flags.contains(OFlags::NOFOLLOW) && !flags.contains(OFlags::CREATE | OFlags::EXCL);
        Some(Open(named(descriptor, path, follows)?, flags, mode(bits)))
    };
    let how = |flags| OFlags::from_bits_retain(low(flags));
    let id =
        |map, raw| if low(raw) == u32::MAX { Some(None) } else { caller.translate(map, low(raw)).map(Some) };
    let owner = |uid, gid| {
        Some(Change::Owner(id("uid_map", uid)?.map(Uid::from_raw), id("gid_map", gid)?.map(Gid::from_raw)))
    };
    let set = || {
        let value = caller.bytes(c, usize::try_from(d).ok().filter(|size| *size <= MAX_ATTRIBUTE_BYTES)?)?;
        Some(Change::SetAttribute(caller.text(b)?, value, XattrFlags::from_bits(low(e))?))
    };
    let unset = || caller.text(b).map(Change::RemoveAttribute);
    let wanted = |bits| rustix::fs::Access::from_bits(low(bits));
    Some(match name {
        "open" => open(here, a, how(b), c)?,
        "openat" => open(a, b, how(c), d)?,
        "creat" => open(here, a, OFlags::CREATE | OFlags::WRONLY | OFlags::TRUNC, b)?,
        "openat2" => {
            let [flags, bits, resolve] = words(caller, c)?.map(i64::cast_unsigned);
            let writes =
                how(flags).intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC);
            let Open(at, flags, mode) = open(a, b, how(flags), bits).filter(|_| writes)? else { return None };
            Open(At { resolve: ResolveFlags::from_bits(resolve)?, ..at }, flags, mode)
        }
        "mkdir" => Make(entry(here, a)?, New::Directory(mode(b))),
        "mkdirat" => Make(entry(a, b)?, New::Directory(mode(c))),
        "mknod" => Make(entry(here, a)?, New::Node(low(b))),
        "mknodat" => Make(entry(a, b)?, New::Node(low(c))),
        "symlink" => Make(entry(here, b)?, New::Symlink(caller.text(a)?)),
        "symlinkat" => Make(entry(b, c)?, New::Symlink(caller.text(a)?)),
        "bind" => {
            let address =
                caller.bytes(b, usize::try_from(low(c)).ok().filter(|size| (3..=110).contains(size))?)?;
            let path = address.strip_prefix(&rustix::net::AddressFamily::UNIX.as_raw().to_ne_bytes())?;
            let path = path.split(|byte| *byte == 0).next().filter(|path| !path.is_empty())?;
            Make(place(here, path.into(), false), New::Socket(low(a).cast_signed()))
        }
        "link" => Link(entry(here, a)?, entry(here, b)?),
        "linkat" => {
            let follows = AtFlags::from_bits_retain(low(e)).contains(AtFlags::SYMLINK_FOLLOW);
            Link(At { follows, ..flagged(a, b, e)? }, entry(c, d)?)
        }
        "unlink" => Remove { at: entry(here, a)?, is_directory: false },
        "rmdir" => Remove { at: entry(here, a)?, is_directory: true },
        "unlinkat" => Remove {
            at: entry(a, b)?,
            is_directory: AtFlags::from_bits_retain(low(c)).contains(AtFlags::REMOVEDIR),
        },
        "rename" => Rename(entry(here, a)?, entry(here, b)?, RenameFlags::empty()),
        "renameat" => Rename(entry(a, b)?, entry(c, d)?, RenameFlags::empty()),
        "renameat2" => Rename(entry(a, b)?, entry(c, d)?, RenameFlags::from_bits(low(e))?),
        "truncate" => Alter(named(here, a, true)?, Change::Size(b)),
        "chmod" => Alter(named(here, a, true)?, Change::Mode(mode(b))),
        "fchmod" => Alter(own(a), Change::Mode(mode(b))),
        "fchmodat" => Alter(named(a, b, true)?, Change::Mode(mode(c))),
        "fchmodat2" => Alter(flagged(a, b, d)?, Change::Mode(mode(c))),
        "chown" => Alter(named(here, a, true)?, owner(b, c)?),
        "lchown" => Alter(entry(here, a)?, owner(b, c)?),
        "fchown" => Alter(own(a), owner(b, c)?),
        "fchownat" => Alter(flagged(a, b, e)?, owner(c, d)?),
        "utime" => Alter(named(here, a, true)?, times(caller, b, None)?),
        "utimes" => Alter(named(here, a, true)?, times(caller, b, Some(1000))?),
        "futimesat" => Alter(if b == 0 { own(a) } else { named(a, b, true)? }, times(caller, c, Some(1000))?),
        "utimensat" => Alter(if b == 0 { own(a) } else { flagged(a, b, d)? }, times(caller, c, Some(1))?),
        "setxattr" => Alter(named(here, a, true)?, set()?),
        "lsetxattr" => Alter(entry(here, a)?, set()?),
        "fsetxattr" => Alter(own(a), set()?),
        "removexattr" => Alter(named(here, a, true)?, unset()?),
        "lremovexattr" => Alter(entry(here, a)?, unset()?),
        "fremovexattr" => Alter(own(a), unset()?),
        "access" => Access(named(here, a, true)?, wanted(b)?),
        "faccessat" => Access(named(a, b, true)?, wanted(c)?),
        "faccessat2" => Access(flagged(a, b, d)?, wanted(c)?),
        "chdir" => Enter(named(here, a, true)?),
        _ => return None,
    })
}
