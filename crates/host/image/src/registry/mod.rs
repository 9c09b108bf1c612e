//! Pulling from a registry.

mod auth;
mod reference;

use std::io;
use std::io::Read;
use std::time::Duration;

use auth::Challenge;
use cofferdam_https::{agent, is_loopback, is_permitted, origin, resolve};
use cofferdam_wire::{Result, Step};
use reference::Reference;
use serde::Deserialize;
use ureq::http::{Response, StatusCode, Uri};
use ureq::{Agent, Body};

use crate::digest::Digest;
use crate::manifest::{Chosen, Source, parse, read_document};
use crate::store::Name;
use crate::{Options, Store, Summary, invalid, shown};

/// How long a registry may stay silent.
const PATIENCE: Duration = Duration::from_mins(1);
const MAX_REDIRECTS: usize = 5;
const ACCEPTED: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";

impl Store {
    /// Stores the image that `reference` names as `name`, replacing any image of that name.
    pub fn pull(&self, name: &str, reference: &str, options: Options<'_>) -> Result<Summary> {
        let step = format!("pull {}", shown(reference));
        let reference = Reference::parse(reference).step(&step)?;
        let name = Name::new(name)?;
        let login = auth::login(&reference.registry)?;
        let mut registry = Registry::connect(&reference, login).step(&step)?;

        let (bytes, expected) = registry.top_manifest(&reference).step(&step)?;
        let manifest = parse(&bytes, expected.as_ref()).step(format_args!("{step}'s manifest"))?;
        let chosen = Chosen::find(&mut registry, manifest, Digest::of(&bytes), options.platform)?;
        let digest = chosen.digest.clone();
        if let Some(summary) = self.reuse(&name, &digest)? {
            return Ok(summary);
        }
        let work = self.begin()?;
        let config = chosen.unpack(&mut registry, &work.root(), options)?;
        self.commit(work, &name, config, Some(digest), options.limits)
    }
}

struct Registry {
    agent: Agent,
    /// The scheme and authority.
    origin: String,
    is_local: bool,
    repository: String,
    login: Option<String>,
    authorization: Option<String>,
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

impl Registry {
    fn connect(reference: &Reference, login: Option<String>) -> io::Result<Self> {
        let authority = reference.authority();
        let is_local = parse_url(&format!("https://{authority}/"))?.host().is_some_and(is_loopback);
        let agent = agent(is_local, PATIENCE);
        // A server that expects TLS hangs up on plain HTTP, or answers 400.
        let is_plain = is_local
            && agent
                .get(format!("http://{authority}/v2/"))
                .call()
                .is_ok_and(|answer| answer.status() != StatusCode::BAD_REQUEST);
        let origin = format!("{}://{authority}", if is_plain { "http" } else { "https" });
        Ok(Self {
            agent,
            origin,
            is_local,
            repository: reference.repository.clone(),
            login,
            authorization: None,
        })
    }

    /// The manifest that the reference names, and the digest that the reference, or else the registry, gives it.
    fn top_manifest(&mut self, reference: &Reference) -> io::Result<(Vec<u8>, Option<Digest>)> {
        let wanted = reference.digest.as_ref().map_or_else(|| reference.tag.clone(), ToString::to_string);
        let answer = self.get(&format!("manifests/{wanted}"))?;
        let expected =
            reference.digest.clone().or_else(|| header(&answer, "docker-content-digest")?.parse().ok());
        Ok((read_document(answer.into_body().into_reader())?, expected))
    }

    fn get(&mut self, path: &str) -> io::Result<Response<Body>> {
        let url = parse_url(&format!("{}/v2/{}/{path}", self.origin, self.repository))?;
        let (mut answer, is_own) = self.follow(url.clone(), self.authorization.as_deref())?;
        // A challenge from where a redirect led is not the registry's, and gets no password.
        if answer.status() == StatusCode::UNAUTHORIZED && is_own {
            let challenge = Challenge::parse(header(&answer, "www-authenticate").unwrap_or_default());
            self.authorization = match challenge.scheme.as_str() {
                "bearer" => Some(self.token(&challenge)?),
                "basic" => self.login.clone(),
                _ => None,
            };
            answer = self.follow(url, self.authorization.as_deref())?.0;
        }
        self.successful(answer)
    }

    fn token(&self, challenge: &Challenge) -> io::Result<String> {
        let realm =
            challenge.parameters.get("realm").ok_or_else(|| invalid("the registry names no token server"))?;
        let separator = if realm.contains('?') { '&' } else { '?' };
        let mut url =
            format!("{realm}{separator}scope={}", escaped(&format!("repository:{}:pull", self.repository)));
        if let Some(service) = challenge.parameters.get("service") {
            url += &format!("&service={}", escaped(service));
        }
        let answer = self.successful(self.follow(parse_url(&url)?, self.login.as_deref())?.0)?;
        let grant = serde_json::from_slice::<Grant>(&read_document(answer.into_body().into_reader())?).ok();
        let token =
            grant.and_then(|grant| grant.token.filter(|token| !token.is_empty()).or(grant.access_token));
        token.map(|token| format!("Bearer {token}")).ok_or_else(|| invalid("the token server gave no token"))
    }

    /// Follows redirects, sending `authorization` only until one leaves the first origin. Says whether none did.
    fn follow(&self, mut url: Uri, authorization: Option<&str>) -> io::Result<(Response<Body>, bool)> {
        let (first, mut is_own) = (origin(&url), true);
        for _ in 0..=MAX_REDIRECTS {
            check_transport(&url, self.is_local)?;
            is_own &= origin(&url) == first;
            let mut request = self.agent.get(&url).header("accept", ACCEPTED);
            if let Some(authorization) = authorization.filter(|_| is_own) {
                request = request.header("authorization", authorization);
            }
            let answer =
                request.call().map_err(|error| invalid(shown(format!("{}: {error}", origin(&url)))))?;
            url = match header(&answer, "location").filter(|_| answer.status().is_redirection()) {
                Some(location) => parse_url(&resolve(&url, location))?,
                None => return Ok((answer, is_own)),
            };
        }
        Err(invalid("the registry redirects too often"))
    }

    fn successful(&self, answer: Response<Body>) -> io::Result<Response<Body>> {
        let remedy = match answer.status().as_u16() {
            200 => return Ok(answer),
            401 | 403 if self.login.is_some() => "; check the name, and your login in Docker's config.json",
            401 | 403 => "; check the name, or put a login under `auths` in Docker's config.json",
            404 => "; check the name and the tag",
            429 => "; try again later",
            _ => "",
        };
        Err(invalid(format!("the registry answered {}{remedy}", answer.status())))
    }
}

impl Source for Registry {
    fn manifest(&mut self, digest: &Digest) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(self.get(&format!("manifests/{digest}"))?.into_body().into_reader()))
    }

    fn blob(&mut self, digest: &Digest) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(self.get(&format!("blobs/{digest}"))?.into_body().into_reader()))
    }
}

fn check_transport(url: &Uri, is_local: bool) -> io::Result<()> {
    let refusal = || invalid(format!("the registry points to {}, which is not HTTPS", shown(origin(url))));
    is_permitted(url, is_local).then_some(()).ok_or_else(refusal)
}

fn parse_url(text: &str) -> io::Result<Uri> {
    text.parse().map_err(|error| invalid(format!("an address of the registry is malformed: {error}")))
}

fn header<'a>(answer: &'a Response<Body>, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

fn escaped(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_stays_on_loopback() {
        let is_allowed = |url, is_local| check_transport(&parse_url(url).unwrap(), is_local).is_ok();
        assert!(is_allowed("https://a.test/", false) && is_allowed("http://[::1]:5000/", true));
        assert!(!is_allowed("http://127.0.0.1/", false));
        for url in
            ["http://a.test/", "http://localhost.a.test/", "http://localhost@a.test/", "ftp://localhost/"]
        {
            assert!(!is_allowed(url, true), "{url}");
        }
    }

    #[test]
    fn redirects_may_be_relative() {
        let base = parse_url("https://a.test/v2/x").unwrap();
        for (location, url) in [
            ("https://b.test/y", "https://b.test/y"),
            ("//b.test/y", "https://b.test/y"),
            ("/y?to=https://b.test", "https://a.test/y?to=https://b.test"),
            ("y", "https://a.test/v2/y"),
        ] {
            assert_eq!(resolve(&base, location), url);
        }
    }
}
