//! Which of the host's paths belong to the operating system.

use std::path::Path;

pub const PROGRAMS: &[&str] = &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"];

/// Whether `path` is in a directory of programs that every sandbox sees.
pub fn is_program_path(path: &Path) -> bool {
    PROGRAMS.iter().any(|top| path.starts_with(top))
}

/// Whether the operating system, and not a person, owns what is at `path`.
pub fn is_system_path(path: &Path) -> bool {
    let others = ["/etc", "/var", "/run", "/boot", "/sys"];
    let is_personal = ["/var/tmp", "/var/home", "/run/media"].iter().any(|top| path.starts_with(top));
    path.parent().is_none()
        || is_program_path(path)
        || !is_personal && others.iter().any(|top| path.starts_with(top))
}
