//! Requests to a registry: its redirects, its challenges, and its asking to be tried later.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use cofferdam_https::{agent, is_loopback, is_permitted, origin, resolve};
use serde::Deserialize;
use ureq::http::{Response, StatusCode, Uri};
use ureq::{Agent, Body};

use super::auth::{Challenge, Login, Logins};
use super::reference::Reference;
use crate::digest::Digest;
use crate::manifest::{Source, read_document};
use crate::{Progress, invalid, shown};

/// How long a registry may stay silent.
const PATIENCE: Duration = Duration::from_mins(1);
const MAX_REDIRECTS: usize = 8;
const MAX_TRIES: u32 = 5;
/// The longest that a registry may ask to be left alone.
const MAX_WAIT: Duration = Duration::from_mins(5);
const ACCEPTED: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";

pub(super) struct Registry<'a> {
    agent: Agent,
    /// The scheme and authority.
    origin: String,
    is_local: bool,
    repository: String,
    logins: Logins<'a>,
    /// By origin, since a redirect may lead to another registry. None ever goes to an origin that it is not for.
    authorizations: Mutex<HashMap<String, String>>,
    progress: &'a dyn Progress,
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

type Answer = Response<Body>;

impl<'a> Registry<'a> {
    pub fn connect(
        reference: &Reference,
        logins: Logins<'a>,
        progress: &'a dyn Progress,
    ) -> io::Result<Self> {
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
        let (repository, authorizations) = (reference.repository.clone(), Mutex::default());
        Ok(Self { agent, origin, is_local, repository, logins, authorizations, progress })
    }

    /// The manifest that the reference names, and the digest that the reference, or else the registry, gives it.
    pub fn top_manifest(&self, reference: &Reference) -> io::Result<(Vec<u8>, Option<Digest>)> {
        let wanted = reference.digest.as_ref().map_or_else(|| reference.tag.clone(), ToString::to_string);
        let answer = self.get(&format!("manifests/{wanted}"), 0)?;
        let expected =
            reference.digest.clone().or_else(|| header(&answer, "docker-content-digest")?.parse().ok());
        Ok((read_document(answer.into_body().into_reader())?, expected))
    }

    /// A blob from `offset` on, or from its start if the registry has no ranges. Returns which.
    pub fn blob_from(&self, digest: &Digest, offset: u64) -> io::Result<(u64, impl Read + use<>)> {
        let answer = self.get(&format!("blobs/{digest}"), offset)?;
        Ok((
            if answer.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 },
            answer.into_body().into_reader(),
        ))
    }

    fn get(&self, path: &str, offset: u64) -> io::Result<Answer> {
        let first = parse_url(&format!("{}/v2/{}/{path}", self.origin, self.repository))?;
        let mut challenged = Vec::new();
        loop {
            let authorization = |url: &Uri| {
                self.authorizations.lock().unwrap_or_else(PoisonError::into_inner).get(&origin(url)).cloned()
            };
            let (answer, last) = self.persist(|| self.follow(first.clone(), offset, authorization))?;
            if answer.status() != StatusCode::UNAUTHORIZED
                || challenged.contains(&origin(&last))
                || challenged.len() > 2
            {
                return self.successful(answer, &last);
            }
            challenged.push(origin(&last));
            // With no challenge, a signed address has run out, and the registry gives a new one.
            let challenge = Challenge::parse(header(&answer, "www-authenticate").unwrap_or_default());
            // A registry must not have another's private manifest read for it. A blob it can name only by its digest.
            let may_log_in = origin(&last) == self.origin || path.starts_with("blobs/");
            let login = may_log_in.then(|| self.logins.get(&origin(&last)).ok().flatten()).flatten();
            let value = match challenge.scheme.as_str() {
                "bearer" => Some(self.token(&challenge, &last, login)?),
                "basic" => login.and_then(Login::into_basic),
                _ => None,
            };
            self.authorizations
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .extend(Some(origin(&last)).zip(value));
        }
    }

    /// Asks the token server that `asker` has named.
    fn token(&self, challenge: &Challenge, asker: &Uri, login: Option<Login>) -> io::Result<String> {
        let realm =
            challenge.parameters.get("realm").ok_or_else(|| invalid("the registry names no token server"))?;
        let own = format!("repository:{}:pull", self.repository);
        let scope =
            challenge.parameters.get("scope").filter(|_| origin(asker) != self.origin).unwrap_or(&own);
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("scope", scope).extend_pairs(challenge.parameters.get_key_value("service"));
        let (answer, last) = match login {
            Some(Login::IdentityToken(token)) => {
                let more =
                    [("grant_type", "refresh_token"), ("refresh_token", &token), ("client_id", "cofferdam")];
                let (url, body) = (parse_url(realm)?, form.extend_pairs(more).finish());
                check_transport(&url, self.is_local)?;
                let post =
                    || self.agent.post(&url).content_type("application/x-www-form-urlencoded").send(&body);
                self.persist(|| Ok((post().map_err(|error| failed(&url, error))?, url.clone())))?
            }
            login => {
                let url = parse_url(&format!(
                    "{realm}{}{}",
                    if realm.contains('?') { '&' } else { '?' },
                    form.finish()
                ))?;
                let basic = login.and_then(Login::into_basic);
                self.persist(|| {
                    self.follow(url.clone(), 0, |next| basic.clone().filter(|_| origin(next) == origin(&url)))
                })?
            }
        };
        let blamed = if matches!(answer.status().as_u16(), 401 | 403) { asker } else { &last };
        let grant = read_document(self.successful(answer, blamed)?.into_body().into_reader())?;
        let grant = serde_json::from_slice::<Grant>(&grant).ok();
        let token =
            grant.and_then(|grant| grant.token.filter(|token| !token.is_empty()).or(grant.access_token));
        token.map(|token| format!("Bearer {token}")).ok_or_else(|| invalid("the token server gave no token"))
    }

    /// Tries again while the server is busy or the connection breaks.
    fn persist(&self, request: impl Fn() -> io::Result<(Answer, Uri)>) -> io::Result<(Answer, Uri)> {
        for tries in 1..MAX_TRIES {
            let usual = Duration::from_millis(250 << tries);
            let (cause, wait) = match request() {
                Ok((answer, last)) if matches!(answer.status().as_u16(), 408 | 429 | 500 | 502..=504 | 520..) =>
                {
                    let wait = header(&answer, "retry-after").and_then(parse_wait).unwrap_or(usual);
                    if wait > MAX_WAIT {
                        return Ok((answer, last));
                    }
                    (format!("{} answered {}", shown(origin(&last)), answer.status()), wait)
                }
                Err(error) if error.kind() == ErrorKind::ConnectionReset => (error.to_string(), usual),
                other => return other,
            };
            self.progress.note(&format!("{cause}; trying again in {:.0} s", wait.as_secs_f64().ceil()));
            std::thread::sleep(wait);
        }
        request()
    }

    /// Follows redirects, and returns the last address too.
    fn follow(
        &self,
        mut url: Uri,
        offset: u64,
        authorization: impl Fn(&Uri) -> Option<String>,
    ) -> io::Result<(Answer, Uri)> {
        for _ in 0..=MAX_REDIRECTS {
            check_transport(&url, self.is_local)?;
            let mut request = self.agent.get(&url).header("accept", ACCEPTED);
            if let Some(authorization) = authorization(&url) {
                request = request.header("authorization", authorization);
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let answer = request.call().map_err(|error| failed(&url, error))?;
            url = match header(&answer, "location").filter(|_| answer.status().is_redirection()) {
                Some(location) => parse_url(&resolve(&url, location))?,
                None => return Ok((answer, url)),
            };
        }
        Err(invalid("the registry redirects too often"))
    }

    fn successful(&self, answer: Answer, url: &Uri) -> io::Result<Answer> {
        let remedy = match answer.status().as_u16() {
            200 | 206 => return Ok(answer),
            401 | 403 => match self.logins.get(&origin(url)) {
                Ok(Some(_)) => "; check the name, and your login".into(),
                Ok(None) => "; check the name, or log in with `docker login`, or put a login under `auths` in Docker's config.json".into(),
                Err(cause) => format!("; check the name, or your credential helper, as {cause}"),
            },
            404 => "; check the name and the tag".into(),
            429 => "; try again later".into(),
            _ => String::new(),
        };
        let who = if origin(url) == self.origin {
            "the registry".into()
        } else {
            format!("{}, to which the registry points,", shown(origin(url)))
        };
        Err(invalid(format!("{who} answered {}{remedy}", answer.status())))
    }
}

impl Source for Registry<'_> {
    fn manifest(&mut self, digest: &Digest) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(self.get(&format!("manifests/{digest}"), 0)?.into_body().into_reader()))
    }

    fn blob(&mut self, digest: &Digest) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(self.blob_from(digest, 0)?.1))
    }
}

/// Its kind is `ConnectionReset` if the request is worth making again.
fn failed(url: &Uri, error: ureq::Error) -> io::Error {
    let is_broken = matches!(&error, ureq::Error::Io(error)
        if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe));
    let kind = if is_broken { ErrorKind::ConnectionReset } else { ErrorKind::InvalidData };
    io::Error::new(kind, shown(format!("{}: {error}", origin(url))))
}

/// `Retry-After` is a number of seconds, or a date.
fn parse_wait(text: &str) -> Option<Duration> {
    let until =
        || Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

fn check_transport(url: &Uri, is_local: bool) -> io::Result<()> {
    let refusal = || invalid(format!("the registry points to {}, which is not HTTPS", shown(origin(url))));
    is_permitted(url, is_local).then_some(()).ok_or_else(refusal)
}

fn parse_url(text: &str) -> io::Result<Uri> {
    text.parse().map_err(|error| invalid(format!("an address of the registry is malformed: {error}")))
}

fn header<'a>(answer: &'a Answer, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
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
