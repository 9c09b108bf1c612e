//! An S3-compatible bucket. `rusty-s3` signs the requests and reads the lists.

use std::time::Duration;

use cofferdam_https::ureq::http::Response;
use cofferdam_https::ureq::{self, Agent, Body};
use cofferdam_policy::printable;
use cofferdam_wire::{Failure, Result, Step};
use rusty_s3::actions::ListObjectsV2;
use rusty_s3::{Credentials, S3Action, UrlStyle};

/// How long a signature lasts, which allows for clocks that differ.
const VALID_FOR: Duration = Duration::from_mins(30);
/// How long the store may stay silent.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_LIST_BYTES: u64 = 16 << 20;

pub struct Bucket {
    bucket: rusty_s3::Bucket,
    /// It is empty, or ends with a slash.
    prefix: String,
    credentials: Credentials,
    agent: Agent,
}

impl Bucket {
    /// `url` is `https://HOST/BUCKET`, perhaps with a further path. The region and the credentials come from AWS's usual
    /// variables. Nothing is dialled yet.
    pub fn new(url: &str, allows_plain_http: bool) -> Result<Self> {
        let malformed = || {
            Failure::new("use --store", "it is not the URL of a bucket")
                .remedy("write it as https://HOST/BUCKET")
        };
        let uri: ureq::http::Uri = url.trim().parse().map_err(|_| malformed())?;
        let path = uri.path().trim_matches('/');
        let (name, prefix) =
            path.split_once('/').map_or((path, String::new()), |(name, rest)| (name, format!("{rest}/")));
        let is_local = uri.host().is_some_and(cofferdam_https::is_loopback);
        match uri.scheme_str() {
            _ if name.is_empty() || url.contains(['@', '?']) => return Err(malformed()),
            Some("https") => {}
            Some("http") if is_local || allows_plain_http => {}
            Some("http") => {
                return Err(Failure::new(
                    "use --store",
                    "tenants' files would cross the network in the clear",
                )
                .remedy("use https, or pass --allow-plain-http"));
            }
            _ => return Err(malformed()),
        }
        let region = std::env::var("AWS_REGION").ok().filter(|region| !region.is_empty());
        let endpoint = cofferdam_https::origin(&uri).parse().map_err(|_| malformed())?;
        let bucket = rusty_s3::Bucket::new(
            endpoint,
            UrlStyle::Path,
            name.to_owned(),
            region.unwrap_or_else(|| "us-east-1".into()),
        );
        let credentials = Credentials::from_env().ok_or_else(|| {
            Failure::new("use --store", "there are no credentials")
                .remedy("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        })?;
        Ok(Self {
            bucket: bucket.step("use --store")?,
            prefix,
            credentials,
            agent: cofferdam_https::agent(is_local, PATIENCE),
        })
    }

    fn check(&self, step: &str, answer: std::result::Result<Response<Body>, ureq::Error>) -> Result<Body> {
        let step = format!("{step} the object store {}", self.bucket.base_url());
        let (head, mut body) =
            answer.step(&step).map_err(|failure| failure.remedy("check that it is up"))?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let text = body.with_config().limit(64 << 10).read_to_string().unwrap_or_default();
        // The rest of an error may repeat the signed URL.
        let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next()).unwrap_or_default();
        Err(Failure::new(
            step,
            format_args!("it answered {} {}", head.status.as_u16(), printable(code.as_bytes(), 60)),
        )
        .remedy("check the bucket, AWS_REGION and the credentials"))
    }

    pub(crate) fn put(&self, key: &str, content: &[u8]) -> Result<()> {
        let url =
            self.bucket.put_object(Some(&self.credentials), &format!("{}{key}", self.prefix)).sign(VALID_FOR);
        self.check("write to", self.agent.put(url.as_str()).send(content)).map(drop)
    }

    pub(crate) fn get(&self, key: &str, max_bytes: usize) -> Result<Vec<u8>> {
        let url =
            self.bucket.get_object(Some(&self.credentials), &format!("{}{key}", self.prefix)).sign(VALID_FOR);
        let mut body = self.check("read from", self.agent.get(url.as_str()).call())?;
        body.with_config().limit(max_bytes as u64).read_to_vec().step("read from the object store")
    }

    /// Deletes the objects whose keys start with `start`, but for those of which `is_kept` likes the rest.
    pub(crate) fn clear(&self, start: &str, is_kept: impl Fn(&str) -> bool) -> Result<()> {
        let (start, mut token) = (format!("{}{start}", self.prefix), None::<String>);
        loop {
            let mut list = self.bucket.list_objects_v2(Some(&self.credentials));
            list.with_prefix(&start);
            if let Some(token) = &token {
                list.with_continuation_token(token);
            }
            let mut body = self.check("list", self.agent.get(list.sign(VALID_FOR).as_str()).call())?;
            let text =
                body.with_config().limit(MAX_LIST_BYTES).read_to_string().step("list the object store")?;
            let page = ListObjectsV2::parse_response(&text).step("list the object store")?;
            for key in page.contents.iter().map(|object| &object.key) {
                if key.strip_prefix(&start).is_some_and(|rest| !is_kept(rest)) {
                    let url = self.bucket.delete_object(Some(&self.credentials), key).sign(VALID_FOR);
                    self.check("delete from", self.agent.delete(url.as_str()).call())?;
                }
            }
            token = page.next_continuation_token;
            if token.is_none() {
                return Ok(());
            }
        }
    }
}
