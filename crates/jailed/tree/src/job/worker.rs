//! The confined process.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use cofferdam_archive::{Fidelity, Packer, Unpacker, destination};
use cofferdam_jail::{Filter, Reach, confine_in_place};
use cofferdam_wire::Channel;
use cofferdam_workspace::tree::open_exactly;
use rustix::fs::OFlags;

use super::{Action, Answer, Job, Origin, Subject};
use crate::paths::parent;
use crate::text::cannot;
use crate::{Diff, Review, Source, Undo};

type Caller = Channel<Answer, Job>;

/// The process's `main`. Its standard input is the channel to its caller.
pub fn main() -> io::Result<()> {
    cofferdam_sys::process::close_inherited()?;
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let caller = Caller::new(rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), 3)?);
    let (job, fds) = caller.receive_with().map_err(io::Error::other)?;
    let answer = perform(&caller, job, fds).unwrap_or_else(|error| Answer::Failed(error.to_string()));
    caller.send(&answer).map_err(io::Error::other)
}

fn confine(readable: Vec<PathBuf>, writable: Vec<PathBuf>) -> io::Result<()> {
    confine_in_place(Filter::Tree, &Reach { readable, writable, keeps_file_rights: true })
        .map_err(io::Error::other)
}

fn open_directory(path: &Path) -> io::Result<OwnedFd> {
    Ok(open_exactly(path, OFlags::PATH | OFlags::DIRECTORY)?)
}

fn perform(caller: &Caller, job: Job, fds: Vec<OwnedFd>) -> io::Result<Answer> {
    let mut files = fds.into_iter().map(File::from);
    let mut next = || files.next().ok_or(io::ErrorKind::InvalidInput);
    match job {
        Job::Changes(subject, action, readable) => {
            let text = matches!(action, Action::Diff { .. }).then(&mut next).transpose()?;
            let show = |diff: &Diff| {
                caller
                    .send(&Answer::Shown(diff.changes.clone(), diff.ignored.clone()))
                    .map_err(io::Error::other)?;
                text.iter().try_for_each(|mut text| diff.write(&mut text))
            };
            changes(*subject, action, readable, [next().ok(), next().ok()], show)
        }
        Job::Pack(source, label) => {
            let source = Path::new(&source);
            // A rule on a link would be one on its target.
            confine((!source.is_symlink()).then(|| source.into()).into_iter().collect(), Vec::new())?;
            Packer::write(next()?, Fidelity::Content, |packer| match (&label, source.file_name()) {
                (Some(label), Some(name)) => packer.add(open_directory(parent(source))?, name, label),
                _ => packer.add_path(source, open_directory),
            })
            .map(|()| Answer::Done)
        }
        Job::Unpack { target, label, max_bytes } => {
            let target = Path::new(&target);
            confine(
                Vec::new(),
                vec![if open_directory(target).is_ok() { target } else { parent(target) }.into()],
            )?;
            // The sandbox does not get to say what its answer is called.
            let mut label = Some(label);
            let place = |_: &OsStr| {
                destination(target, &label.take().ok_or(io::ErrorKind::InvalidData)?, open_directory)
            };
            Unpacker::new(next()?, Fidelity::Content, max_bytes)
                .keeping_links_within()
                .run(place)
                .map(Answer::Skipped)
        }
    }
}

/// A sandbox may have taken away the user's own rights to what it left. In a namespace of their own, those do not count.
fn pass_own_modes() -> io::Result<()> {
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    if uid == 0 || cofferdam_sys::process::unshare_user().is_err() {
        return Ok(());
    }
    let maps = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("{uid} {uid} 1")),
        ("gid_map", format!("{gid} {gid} 1")),
    ];
    maps.iter().try_for_each(|(file, map)| std::fs::write(format!("/proc/self/{file}"), map))
}

fn changes(
    subject: Subject,
    action: Action,
    mut readable: Vec<PathBuf>,
    [stream, spool]: [Option<File>; 2],
    show: impl FnOnce(&Diff) -> io::Result<()>,
) -> io::Result<Answer> {
    let mut writable = Vec::new();
    let (Subject::Review { scope: crate::Scope { top, .. }, .. } | Subject::Journal { top, .. }) = &subject;
    // A rule on a link would be one on its target.
    open_directory(top).map_err(cannot("open", top))?;
    // Even a diff clears what a killed apply has left there.
    writable.push(top.clone());
    match subject {
        Subject::Journal { top, journal, undo_id } => {
            writable.push(parent(&journal).into());
            pass_own_modes()?;
            confine(readable, writable)?;
            let undo = Undo::open(&top, &journal)?;
            match action {
                Action::Diff { request, .. } => show(&undo.diff(&request)?).map(|()| Answer::Done),
                Action::Apply { paths, overwrite } => {
                    undo.apply(&paths, overwrite, &undo_id).map(Answer::Applied)
                }
                Action::Count | Action::CopyShown => Err(io::ErrorKind::Unsupported.into()),
            }
        }
        Subject::Review { directory, scope, layer, origin, is_live } => {
            std::fs::DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&directory)
                .map_err(cannot("make", &directory))?;
            writable.push(directory.clone());
            if let Origin::Layer(path) = &origin {
                readable.push(path.clone());
            }
            confine(readable, writable)?;
            let mut review = Review::open(&directory, scope)?;
            layer.iter().try_for_each(|layer| review.follow(layer))?;
            let source = match (&origin, stream) {
                (Origin::Layer(path), _) if !path.try_exists()? => Source::Nothing,
                (Origin::Layer(path), _) if is_live => Source::Layer(path),
                (Origin::Layer(path), _) => Source::StoredLayer(path),
                (Origin::Stream, Some(stream)) if is_live => {
                    Source::Stream(Box::new(BufReader::new(stream)), spool)
                }
                (Origin::Stream, stream) => Source::StoredStream(stream.ok_or(io::ErrorKind::InvalidInput)?),
            };
            match action {
                Action::Count => review.pending(source).map(Answer::Count),
                Action::Diff { request, is_review: false } => {
                    review.preview(source, &request, show).map(|()| Answer::Done)
                }
                Action::Diff { request, .. } => {
                    let diff = review.diff(source, &request)?;
                    // The reader may be a pager.
                    drop(review);
                    show(&diff).map(|()| Answer::Done)
                }
                Action::Apply { paths, overwrite } => {
                    review.apply(source, &paths, overwrite).map(Answer::Applied)
                }
                Action::CopyShown => review.copy_shown(source).map(|()| Answer::Done),
            }
        }
    }
}
