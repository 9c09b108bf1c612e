//! The paths of the routes.

use crate::reply::decode;

pub const OPENAPI: &str = "/cofferdam/v1/openapi.json";
/// What is served there.
pub const DESCRIPTION: &str = include_str!("../openapi.json");

const UPLOADS: &str = "/cofferdam/v1/uploads/";

/// The build's id, and the token.
pub fn upload_of(path: &str) -> Option<(&str, &str)> {
    path.strip_prefix(UPLOADS)?.split_once('/')
}

/// The path as a log may have it.
pub(crate) fn without_token(path: &str) -> &str {
    if path.starts_with(UPLOADS) { UPLOADS } else { path }
}

pub fn parts(path: &str) -> Vec<String> {
    path.split('/').skip(1).map(decode).collect()
}

/// Whether it is one of our own routes, and the path without its version.
pub fn unversioned<'a>(path: &'a [&'a str]) -> (bool, &'a [&'a str]) {
    match path {
        ["cofferdam", "v1", rest @ ..] => (true, rest),
        ["v2" | "v3", rest @ ..] | rest => (false, rest),
    }
}
