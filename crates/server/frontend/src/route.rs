//! The paths of the routes.

use crate::reply::decode;

pub const OPENAPI: &str = "/cofferdam/v1/openapi.json";
/// What is served there.
pub const DESCRIPTION: &str = include_str!("../openapi.json");

/// The build's id, and the token.
pub fn upload_of(path: &str) -> Option<(&str, &str)> {
    path.strip_prefix("/cofferdam/v1/uploads/")?.split_once('/')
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
