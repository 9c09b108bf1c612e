//! Tells a share's journal of each change to the host's files.

use std::io;
use std::path::Path;

use crate::caller::Caller;
use crate::files::{self, kind, kind_of};
use crate::share::Share;

impl Share {
    /// Call it before the host's `path` is written, replaced or removed.
    pub fn keep(&mut self, caller: &Caller<'_>, path: &Path) -> io::Result<()> {
        caller.process.act_as_self();
        self.racy.watch(&self.host, path);
        self.journal.keep(&self.host, path);
        caller.lend_rights()
    }

    /// Call it once the host has `path`, where it had nothing.
    pub fn made(&mut self, caller: &Caller<'_>, path: &Path) {
        if self.journal.is_unstarted() {
            caller.process.act_as_self();
        }
        self.journal.made(&self.host, path);
    }

    /// Call it before `from` is renamed. Nothing is copied, but what lies beneath a directory gets new paths too.
    pub fn note_move(&mut self, from: &Path, to: &Path) {
        let (Self { journal, host, store, .. }, mut is_hosts) = (self, false);
        let mut note = |rest: &Path| {
            let (old, new) = (
                from.iter().chain(rest).collect::<std::path::PathBuf>(),
                to.iter().chain(rest).collect::<std::path::PathBuf>(),
            );
            if !journal.has_stopped() && (rest.as_os_str().is_empty() || !store.has_stand_in(host, &old)) {
                journal.note(host, &old);
                journal.note(host, &new);
                is_hosts |= !journal.is_new(&old);
            }
            !journal.has_stopped()
        };
        if note("".as_ref()) {
            host.walk(from, |above, name, _| _ = note(&above.strip_prefix(from).unwrap_or(above).join(name)));
        }
        if is_hosts {
            journal.flush();
        }
    }

    /// Call it before the store forgets the protected paths of the host's that a removed directory had.
    pub fn keep_aside(&mut self, directory: &Path) {
        let Self { journal, store, .. } = self;
        store.aside.walk(directory, |above, name, _| {
            journal.keep(&store.aside, &above.join(name));
            journal.vouch_for(&above.join(name));
        });
    }

    /// Records how the files that have been closed are left.
    pub fn look(&mut self, nests: bool) {
        let Self { journal, host, linked_here, closings, .. } = self;
        let has_other_names =
            |stat: &rustix::fs::Stat| stat.st_nlink > 1 && linked_here.contains(&(stat.st_dev, stat.st_ino));
        let open =
            if journal.next_look().is_some() { journal.look(host, has_other_names) } else { Vec::new() };
        for path in open.into_iter().filter(|_| nests) {
            host.reach(&path, rustix::fs::OFlags::PATH)
                .into_iter()
                .for_each(|file| closings.watch(path.clone(), &file));
        }
    }

    pub fn hear_closings(&mut self) {
        self.closings.take_due().iter().for_each(|path| self.journal.closed(&self.host, path));
    }

    /// Call it with the paths that were held, once the store has settled. The host may then have a new repository's samples.
    pub fn note_released(&mut self, roots: &[std::path::PathBuf]) {
        let Self { journal, host, .. } = self;
        for root in roots.iter().filter(|root| root.ends_with("hooks") && kind(host, root).is_some()) {
            if journal.is_new(files::above(root)) {
                journal.made(host, root);
                host.walk(root, |above, name, stat| {
                    if kind_of(stat).is_file() && name.as_encoded_bytes().ends_with(b".sample") {
                        journal.made(host, &above.join(name));
                    }
                });
            }
        }
    }
}
