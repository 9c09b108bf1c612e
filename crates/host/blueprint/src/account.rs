//! The user that the command runs as.

use std::io::Read;
use std::path::{Path, PathBuf};

use cofferdam_image::Image;
use cofferdam_policy::printable;
use cofferdam_wire::{Failure, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::process::{getegid, geteuid};

use crate::served;
use crate::system::is_program_path;

const USUAL_NAME: &str = "sandbox";
const GROUPS: &str = "root:x:0:\n";
const MAX_GROUPS: usize = 1000;

pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// The further groups that the image has this user in.
    pub groups: Vec<u32>,
    /// The caller or the image has chosen it, and so it gets only the rights that the image gives it.
    pub(crate) is_named: bool,
    pub shell: String,
    /// The home that the image has for this user.
    pub image_home: Option<PathBuf>,
    /// `/etc/passwd` and `/etc/group`.
    tables: [String; 2],
}

/// Opens a path as it would resolve with the image as the root.
pub fn open_in(image: &Image, path: &Path, flags: OFlags) -> Option<std::fs::File> {
    let root = std::fs::File::open(&image.root).ok()?;
    rustix::fs::openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT)
        .ok()
        .map(Into::into)
}

/// The start of a file in the image, unless that is missing or empty.
pub(crate) fn read_in(image: &Image, path: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let count = open_in(image, path.as_ref(), OFlags::RDONLY)?.take(1 << 20).read_to_end(&mut bytes).ok()?;
    (count > 0).then_some(bytes)
}

fn table(image: Option<&Image>, path: &str, otherwise: &str) -> String {
    match image.and_then(|image| read_in(image, path)) {
        Some(bytes) => format!("{}\n", String::from_utf8_lossy(&bytes).trim_end()),
        _ => otherwise.into(),
    }
}

/// The fields of the line with this name or number.
fn find<'a>(table: &'a str, wanted: &str) -> Option<Vec<&'a str>> {
    table
        .lines()
        .map(|line| line.split(':').collect::<Vec<_>>())
        .find(|fields| fields.get(if wanted.parse::<u32>().is_ok() { 2 } else { 0 }) == Some(&wanted))
}

/// Whether the sandbox has this program, and it is a shell in more than name.
fn is_shell(image: Option<&Image>, shell: &str) -> bool {
    let path = Path::new(shell);
    let is_there = match image {
        Some(image) => open_in(image, path, OFlags::PATH).is_some(),
        None => is_program_path(path) && path.canonicalize().is_ok_and(|path| is_program_path(&path)),
    };
    is_there
        && path.is_absolute()
        && !shell.contains([':', '\n'])
        && !path.ends_with("nologin")
        && !path.ends_with("false")
}

impl Account {
    /// `asked`, else the image's user, else one with the caller's numbers, or an ordinary user's for root.
    pub fn resolve(asked: Option<&str>, image: Option<&Image>, is_served: bool) -> Result<Self> {
        let callers = std::env::var("SHELL").ok().filter(|_| !is_served);
        let mut shells = callers.into_iter().chain(["/bin/bash".into()]);
        let shell = shells.find(|shell| is_shell(image, shell)).unwrap_or("/bin/sh".into());
        let mut users = table(image, "/etc/passwd", &format!("root:x:0:0:root:/root:{shell}\n"));
        let mut groups = table(image, "/etc/group", GROUPS);
        if is_served && find(&users, served::USER).is_none() {
            let is_free =
                |id: &u32| [&users, &groups].iter().all(|table| find(table, &id.to_string()).is_none());
            let (name, id) = (served::USER, (1000..60_000).find(is_free).unwrap_or(1000));
            users += &format!("{name}:x:{id}:{id}::{}:/bin/bash\n", served::HOME);
            groups += &format!("{name}:x:{id}:\n");
        }
        let asked = asked
            .or_else(|| image?.config.user.as_deref())
            .filter(|user| !user.is_empty() && *user != USUAL_NAME);
        let (mut uid, mut gid) =
            if geteuid().is_root() { (1000, 1000) } else { (geteuid().as_raw(), getegid().as_raw()) };
        if let Some(asked) = asked {
            let number = |table, wanted: &str, field: usize| {
                find(table, wanted).and_then(|fields| fields.get(field)?.parse().ok())
            };
            let id = |table, wanted: &str| {
                // A number is never a name, or an image could make it root's.
                wanted
                    .parse()
                    .ok()
                    .or_else(|| number(table, wanted, 2))
                    .filter(|id| *id != u32::MAX)
                    .ok_or_else(|| {
                        Failure::new(
                            format_args!("run as `{}`", printable(asked.as_bytes(), 80)),
                            "the sandbox has no such user or group",
                        )
                        .remedy("give --user a number, `root`, or a name from the image's /etc/passwd")
                    })
            };
            let (user, group) =
                asked.split_once(':').map_or((asked, None), |(user, group)| (user, Some(group)));
            uid = id(&users, user)?;
            gid = group.map_or_else(
                || Ok(number(&users, &uid.to_string(), 3).unwrap_or(uid)),
                |group| id(&groups, group),
            )?;
            if uid == 0 && gid != 0 {
                return Err(Failure::new("run as root", "root's group can only be its own")
                    .remedy("leave the group out"));
            }
        }
        let entry = find(&users, &uid.to_string());
        let home = entry.as_ref().and_then(|fields| fields.get(5)).map(PathBuf::from);
        let is_in_image = |home: &PathBuf| {
            home.is_absolute()
                && image.is_some_and(|image| open_in(image, home, OFlags::PATH | OFlags::DIRECTORY).is_some())
        };
        let own = entry.as_ref().and_then(|fields| fields.get(6)).filter(|own| is_shell(image, own));
        let shell = own.map_or(shell, ToString::to_string);
        let name = entry.map_or(USUAL_NAME, |fields| fields[0]).to_owned();
        let membership = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
            [_, _, id, members] if members.split(',').any(|member| member == name) => id.parse().ok(),
            _ => None,
        };
        let further =
            groups.lines().filter_map(membership).filter(|id| *id != u32::MAX).take(MAX_GROUPS).collect();
        // Where a tenant has no root, its one user must be able to do root's work.
        let (is_named, image_home) = (asked.is_some() && (!is_served || uid == 0), home.filter(is_in_image));
        Ok(Self { name, uid, gid, groups: further, is_named, shell, image_home, tables: [users, groups] })
    }

    /// `/etc/passwd` and `/etc/group`, with this account in them.
    pub fn tables(&self, home: &Path) -> [String; 2] {
        let Self { name, uid, gid, shell, .. } = self;
        let with = |table: String, id: u32, line: String| {
            if find(&table, &id.to_string()).is_some() { table } else { table + &line }
        };
        let users = with(
            self.tables[0].clone(),
            *uid,
            format!("{name}:x:{uid}:{gid}:Cofferdam sandbox:{}:{shell}\n", home.display()),
        );
        let groups = with(self.tables[1].clone(), *gid, format!("{name}:x:{gid}:\n"));
        [
            with(users, 65534, "nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n".into()),
            with(groups, 65534, "nogroup:x:65534:\n".into()),
        ]
    }
}
