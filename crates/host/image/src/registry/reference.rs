//! `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`.

use crate::digest::Digest;

/// The registry of a reference that names none.
pub(super) const DEFAULT_REGISTRY: &str = "docker.io";

#[derive(Debug)]
pub(super) struct Reference {
    /// A host, perhaps with a port.
    pub registry: String,
    pub repository: String,
    pub tag: String,
    pub digest: Option<Digest>,
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (rest, digest) = match text.split_once('@') {
            Some((rest, digest)) => (rest, Some(digest.parse()?)),
            None => (text, None),
        };
        let (registry, rest) = match rest.split_once('/') {
            Some((first, rest)) if first == "localhost" || first.contains(['.', ':']) => {
                (canonical(first), rest)
            }
            _ => (DEFAULT_REGISTRY.into(), rest),
        };
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let is_word = |word: &str, others: &str| {
            !word.is_empty()
                && word
                    .chars()
                    .all(|character| character.is_ascii_alphanumeric() || others.contains(character))
        };
        let is_part = |part: &str| is_word(part, "._-") && !part.starts_with(['.', '-']);
        if !is_word(&registry, ".-:[]") || !repository.split('/').all(is_part) || !is_part(tag) {
            return Err("it is not [REGISTRY/]REPOSITORY[:TAG][@DIGEST]".into());
        }
        let library = if registry == DEFAULT_REGISTRY && !repository.contains('/') { "library/" } else { "" };
        Ok(Self { repository: format!("{library}{repository}"), registry, tag: tag.into(), digest })
    }

    /// Where the registry's API is served.
    pub fn authority(&self) -> String {
        if self.registry == DEFAULT_REGISTRY {
            format!("registry-1.{DEFAULT_REGISTRY}")
        } else {
            self.registry.clone()
        }
    }
}

/// A registry's name, given that or a URL. The default one goes by three names.
pub(super) fn canonical(name: &str) -> String {
    let name = name.split_once("://").map_or(name, |(_, rest)| rest);
    let name = name.split('/').next().unwrap_or(name).to_ascii_lowercase();
    match name.strip_suffix(DEFAULT_REGISTRY) {
        Some("index." | "registry-1.") => DEFAULT_REGISTRY.into(),
        _ => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_read_as_docker_reads_them() {
        for (text, registry, repository, tag) in [
            ("name", DEFAULT_REGISTRY, "library/name", "latest"),
            ("team/name:1.2", DEFAULT_REGISTRY, "team/name", "1.2"),
            ("localhost/name", "localhost", "name", "latest"),
            ("[::1]:5000/a/b:c", "[::1]:5000", "a/b", "c"),
        ] {
            let reference = Reference::parse(text).unwrap();
            assert_eq!(
                (&*reference.registry, &*reference.repository, &*reference.tag),
                (registry, repository, tag)
            );
        }
        for text in ["", "a:", "a.test/../b", "a.test/b?c", "a@sha256:00", "http://a.test/b", "a.test#/b"] {
            assert!(Reference::parse(text).is_err(), "{text}");
        }
    }
}
