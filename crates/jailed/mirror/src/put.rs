//! Makes one change on either side, unless that path has changed there meanwhile.

use std::fs::File;
use std::io;

use rustix::fs::{Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;

use crate::content;
use crate::files::{Files, stamp_of};
use crate::protocol::{How, Item, Line, Outcome, Put};
use crate::stamp::{SECOND, Stamp, Time, is_directory, same};

/// Up to this size a file is rewritten in a moment, in which no other change is likely to come.
const QUICK_BYTES: u64 = 1 << 20;

/// What holds for all the changes of a round.
pub(crate) struct Terms {
    /// How much more content may come.
    pub room: u64,
    /// The content is from a disk that crashed, where a file may have lost its end.
    pub may_be_cut: bool,
}

/// A file's content comes from `line`. An error is the stream's.
pub(crate) fn put(
    files: &mut dyn Files,
    put: &Put,
    line: &mut Line,
    terms: &mut Terms,
) -> io::Result<Outcome> {
    let staged = files.staging(&put.name)?;
    let made = match &put.how {
        How::Replace(Item::File { size, .. }) | How::InPlace(Item::File { size, .. }) => {
            let received = content::receive(line, *size, files.open(&staged, true), &mut terms.room)
                .inspect_err(|_| drop(files.remove(&staged, false)))?;
            received.and_then(|file| match file {
                Some(file) => place_file(files, put, (&staged, &file), terms),
                None => Ok(Outcome::Stale),
            })
        }
        _ => place_other(files, put, &staged),
    };
    if files.reach(&staged, OFlags::PATH).is_ok() {
        let _ = files.remove(&staged, false);
    }
    Ok(made.unwrap_or_else(|error| Outcome::Failed(error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()))))
}

/// A special file is in nobody's way.
fn is_expected(now: Option<Stamp>, put: &Put) -> bool {
    same(put.expected, now) || put.expected.is_none() && now.is_some_and(Stamp::is_special)
}

fn place_other(files: &mut dyn Files, put: &Put, staged: &[u8]) -> io::Result<Outcome> {
    let (name, now) = (&put.name, stamp_of(files, &put.name)?);
    if !is_expected(now, put) {
        return Ok(Outcome::Stale);
    }
    match &put.how {
        How::Replace(Item::Absent) => {
            if now.is_some() {
                files.remove(name, is_directory(now))?;
            }
            Ok(Outcome::Done(None))
        }
        How::Replace(Item::Directory { mode }) => {
            files.directory(name, *mode)?;
            Ok(Outcome::Done(stamp_of(files, name)?))
        }
        How::Replace(Item::Symlink(target)) => {
            files.symlink(staged, target)?;
            arrive(files, staged, name)
        }
        How::Link(twin, expected) => {
            files.link(twin, staged)?;
            if !stamp_of(files, staged)?.is_some_and(|linked| linked.is_twin(*expected)) {
                return Err(Errno::STALE.into());
            }
            arrive(files, staged, name)
        }
        _ => Err(Errno::INVAL.into()),
    }
}

fn place_file(
    files: &mut dyn Files,
    put: &Put,
    (staged, content): (&[u8], &File),
    terms: &Terms,
) -> io::Result<Outcome> {
    let (How::Replace(Item::File { mode, modified, size })
    | How::InPlace(Item::File { mode, modified, size })) = put.how
    else {
        return Err(Errno::INVAL.into());
    };
    let (name, made) = (&put.name, describe(content, mode, modified)?);
    let now = stamp_of(files, name)?;
    if !is_expected(now, put) {
        return Ok(Outcome::Stale);
    }
    let Some(old) = now.filter(|old| old.kind().is_file()) else { return arrive(files, staged, name) };
    let reader = files.reach(name, OFlags::RDONLY | OFlags::NONBLOCK).map(File::from);
    if terms.may_be_cut
        && size < old.size
        && content::starts_with(reader.as_ref().map_err(|errno| *errno)?, content)?
    {
        return Err(Errno::NODATA.into());
    }
    // Only the file itself can keep an owner that a new one would not get. A share that is one file is a mount.
    let owner = |file: &File| rustix::fs::fstat(file).ok().map(|stat| (stat.st_uid, stat.st_gid));
    let is_anothers = reader.as_ref().is_ok_and(|reader| owner(reader) != owner(content));
    let is_share = !name.contains(&b'/');
    let (is_in_place, is_quick) = (matches!(put.how, How::InPlace(_)), size <= QUICK_BYTES);
    let has_grown = is_in_place
        && !is_quick
        && reader.is_ok_and(|reader| content::starts_with(content, &reader).unwrap_or(false));
    if !is_quick && !is_expected(stamp_of(files, name)?, put) {
        return Ok(Outcome::Stale);
    }
    if is_in_place && (is_quick || has_grown || old.links > 1) || is_anothers || is_share {
        match files.open(name, false) {
            Ok(file) => {
                content::overwrite(&file, content, if has_grown { old.size } else { 0 })?;
                let written = describe(&file, made.mode, modified)?;
                drop(file);
                return confirm(files, name, written);
            }
            Err(error) if is_share => return Err(error),
            // A program that is running can only be replaced.
            Err(_) => {}
        }
    }
    arrive(files, staged, name)
}

pub(crate) fn timestamps(modified: Time) -> Timestamps {
    let tv_sec = modified.div_euclid(SECOND).try_into().unwrap_or(0);
    let time = Timespec { tv_sec, tv_nsec: modified.rem_euclid(SECOND).try_into().unwrap_or(0) };
    Timestamps { last_access: time, last_modification: time }
}

/// Only a file's owner may set its mode and time.
fn describe(file: &File, mode: u32, modified: Time) -> io::Result<Stamp> {
    let described = rustix::fs::fchmod(file, Mode::from_raw_mode(mode & 0o777))
        .and_then(|()| rustix::fs::futimens(file, &timestamps(modified)));
    match described {
        Ok(()) | Err(Errno::PERM) => Ok(Stamp::read(file, "")?),
        Err(errno) => Err(errno.into()),
    }
}

fn arrive(files: &mut dyn Files, staged: &[u8], name: &[u8]) -> io::Result<Outcome> {
    let made = stamp_of(files, staged)?.ok_or(Errno::NOENT)?;
    files.rename(staged, name)?;
    // Renaming one name of a file to another leaves both.
    if made.links > 1 && files.reach(staged, OFlags::PATH).is_ok() {
        files.remove(staged, false)?;
    }
    confirm(files, name, made)
}

/// Somebody may have changed the path already, and that must not pass for agreed.
fn confirm(files: &dyn Files, name: &[u8], made: Stamp) -> io::Result<Outcome> {
    let now = stamp_of(files, name)?.filter(|now| now.is_twin(made) || files.is_rewritten(name));
    Ok(Outcome::Done(Some(now.unwrap_or(made))))
}
