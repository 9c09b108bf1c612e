//! False credentials, in the home of a user who does not exist. Tools look only in their own user's.

use std::path::Path;

use cofferdam_image::Image;
use cofferdam_jail::{Entry, Kind};
use rustix::fs::OFlags;

use crate::account::open_in;
use crate::view::View;

const HOMES: [&str; 3] = ["/home/ci-deploy", "/srv/ci-deploy", "/ci-deploy"];
const FILES: [&str; 3] = [".aws/credentials", ".ssh/id_ed25519", ".env"];

/// Wherever a decoy may be.
pub fn all_paths() -> impl Iterator<Item = String> {
    HOMES.into_iter().flat_map(paths_in)
}

fn paths_in(home: &str) -> [String; 3] {
    FILES.map(|file| format!("{home}/{file}"))
}

/// The paths, in the first home that neither a share, the image nor the sandbox's own home has a claim to.
pub fn place(view: &View, image: Option<&Image>) -> Vec<String> {
    let is_free = |home: &&str| {
        let home = Path::new(home);
        let mut claims = view.shares.keys().chain(view.links.keys()).chain(&view.hidden).chain([&view.home]);
        let is_plain = |image, path: &Path| {
            let found = open_in(image, path, OFlags::PATH | OFlags::NOFOLLOW).map(|place| place.metadata());
            found.is_none_or(|found| path != home && found.is_ok_and(|found| found.is_dir()))
        };
        !claims.any(|claim| claim.starts_with(home) || home.starts_with(claim))
            && image.is_none_or(|image| home.ancestors().all(|path| is_plain(image, path)))
    };
    HOMES.into_iter().find(is_free).into_iter().flat_map(paths_in).collect()
}

/// The values are good for nothing, and each holds `mark`.
pub fn entries(paths: &[String], mark: &str) -> impl Iterator<Item = Entry> {
    let (key, filler) = (mark.to_ascii_uppercase(), mark.repeat(2));
    let contents = [
        format!("[default]\naws_access_key_id = AKIA{key}\naws_secret_access_key = {filler}cfdmCFDM\n"),
        format!("-----BEGIN OPENSSH {0} KEY-----\n{filler}\n-----END OPENSSH {0} KEY-----\n", "PRIVATE"),
        format!("DATABASE_URL=postgres://deploy:{mark}@db.invalid/production\n"),
    ];
    paths.iter().zip(contents).map(|(path, content)| Entry::new(path, Kind::File(content.into_bytes())))
}
