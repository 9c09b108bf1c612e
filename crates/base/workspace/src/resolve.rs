//! Resolves a path as the kernel would, and keeps the links on the way: whoever can replace one of them
//! decides where the path leads.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

const MAX_LINKS: usize = 40;

#[derive(Debug, PartialEq, Eq)]
pub struct Resolved {
    /// Absolute and free of links. It need not exist.
    pub path: PathBuf,
    /// Where each link that was followed lies.
    pub links: Vec<PathBuf>,
}

/// Resolves an absolute path.
pub fn resolve(path: &Path) -> io::Result<Resolved> {
    let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let mut resolved = Resolved { path: PathBuf::from("/"), links: Vec::new() };
    let mut pending = reversed(path);
    while let Some(name) = pending.pop() {
        if name == ".." {
            resolved.path.pop();
            continue;
        } else if name == "." {
            continue;
        }
        resolved.path.push(name);
        match std::fs::read_link(&resolved.path) {
            Ok(_) if resolved.links.len() == MAX_LINKS => return Err(Errno::LOOP.into()),
            Ok(target) => {
                resolved.links.push(resolved.path.clone());
                resolved.path.pop();
                pending.extend(reversed(&target));
            }
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::INVAL | Errno::NOENT | Errno::NOTDIR) => {}
                _ => return Err(error),
            },
        }
    }
    Ok(resolved)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn keeps_each_link_and_a_missing_tail() {
        let temporary = tempfile::tempdir().unwrap();
        let top = temporary.path().canonicalize().unwrap();
        std::fs::create_dir_all(top.join("a/b")).unwrap();
        symlink("./a/b", top.join("relative")).unwrap();
        symlink(top.join("relative"), top.join("absolute")).unwrap();
        symlink("loop", top.join("loop")).unwrap();

        let expected =
            Resolved { path: top.join("a/new"), links: vec![top.join("absolute"), top.join("relative")] };
        assert_eq!(resolve(&top.join("absolute/../new")).unwrap(), expected);
        assert!(resolve(&top.join("loop/x")).is_err());
    }
}
