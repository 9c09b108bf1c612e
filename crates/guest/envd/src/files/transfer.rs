//! `/files`: downloads and uploads, in constant memory.

use std::fs::File;
use std::io;
use std::io::{Read, Seek};
use std::os::unix::fs::fchown;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use flate2::read::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, HeaderValue};
use hyper::http::request::Parts as Head;
use hyper::{StatusCode, Uri};
use rustix::fs::{Mode, OFlags};
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::entry::{add_metadata, name_of, replace_metadata};
use super::multipart::Parts;
use super::range::{Wanted, wanted};
use super::stage::Stage;
use crate::accounts::Account;
use crate::body::{Request, Response, header};
use crate::error::{Code, Context, Result};
use crate::fields::{parameter, query};
use crate::service::Service;
use crate::{blocking, body};

const BINARY: &str = "application/octet-stream";
const CHUNK: usize = 256 << 10;
const MOST_FILES: usize = 100_000;
/// How long an upload may pause, since it holds a thread.
const PATIENCE: Duration = Duration::from_secs(600);

fn required_path(uri: &Uri) -> Result<String> {
    query(uri, "path").ok_or_else(|| Code::Invalid.because("the query has no path"))
}

/// Opens only a regular file: a pipe or a device could hold a thread for ever.
fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::from_raw_mode(0o666))?);
    match file.metadata()? {
        metadata if metadata.is_file() => Ok(file),
        metadata if metadata.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file")),
    }
}

fn read_chunk(source: impl Read) -> io::Result<Bytes> {
    let mut chunk = Vec::with_capacity(CHUNK);
    source.take(CHUNK as u64).read_to_end(&mut chunk)?;
    Ok(chunk.into())
}

pub(crate) async fn download(service: Arc<Service>, request: Request) -> Result<Response> {
    let (file, first, size, part) = blocking(move || {
        let account = service.account(query(request.uri(), "username").as_deref())?;
        let path = account.resolve(&required_path(request.uri())?);
        let begin = |mut file: File| {
            let size = file.metadata()?.len();
            let part = wanted(request.headers(), size);
            let length = match &part {
                Wanted::Whole => u64::MAX,
                Wanted::Part(range) => {
                    file.seek(io::SeekFrom::Start(range.start)).map(|start| range.end - start)?
                }
                Wanted::Nothing => 0,
            };
            let mut file = file.take(length);
            read_chunk(&mut file).map(|first| (file, first, size, part))
        };
        account.with_rights(|| {
            open(&path, OFlags::RDONLY).and_then(begin).cannot(format_args!("read '{}'", path.display()))
        })
    })
    .await?;
    let (status, length, range) = match part {
        // Files in /proc claim to be empty.
        Wanted::Whole => (StatusCode::OK, Some(size).filter(|size| *size >= CHUNK as u64), None),
        Wanted::Part(range) => {
            let text = format!("{}-{}", range.start, range.end - 1);
            (StatusCode::PARTIAL_CONTENT, Some(range.end - range.start), Some(text))
        }
        Wanted::Nothing => (StatusCode::RANGE_NOT_SATISFIABLE, None, Some("*".into())),
    };
    let mut response =
        if first.len() < CHUNK { body::whole(BINARY, first) } else { stream(file, first, length) };
    *response.status_mut() = status;
    response.headers_mut().insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    if let Some(range) = range.and_then(|range| format!("bytes {range}/{size}").parse().ok()) {
        response.headers_mut().insert(CONTENT_RANGE, range);
    }
    Ok(response)
}

/// `length` is that of the whole answer, if it is known.
fn stream(mut file: io::Take<File>, first: Bytes, length: Option<u64>) -> Response {
    file.set_limit(length.map_or(u64::MAX, |length| length.saturating_sub(first.len() as u64)));
    let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
    tokio::spawn(async move {
        let mut chunk = Ok(first);
        while !chunk.as_ref().is_ok_and(Bytes::is_empty) && sender.send(chunk).await.is_ok() {
            let Ok(next) = tokio::task::spawn_blocking(|| (read_chunk(&mut file), file)).await else {
                return;
            };
            (chunk, file) = next;
        }
    });
    let mut response = body::streamed(BINARY, move |context| receiver.poll_recv(context));
    if let Some(length) = length {
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
    }
    response
}

pub(crate) async fn upload(service: Arc<Service>, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    let mut source = BlockingBody { body, pending: Bytes::new(), runtime: Handle::current() };
    blocking(move || {
        let written = service
            .account(query(&head.uri, "username").as_deref())
            .and_then(|account| account.with_rights(|| receive(&account, &head, &mut source)));
        // A client that is still sending would see a reset, and not the answer.
        let _ = io::copy(&mut source, &mut io::sink());
        Ok(body::json(&written?.into()))
    })
    .await
}

fn receive(account: &Account, head: &Head, source: &mut BlockingBody) -> Result<Vec<Value>> {
    let metadata: Vec<_> = (head.headers.iter())
        .filter_map(|(name, value)| {
            Some((name.as_str().strip_prefix("x-metadata-")?.to_owned(), value.as_bytes().to_vec()))
        })
        .collect();
    let save = |path: &str, content: &mut dyn Read| {
        let path = account.resolve(path);
        store(account, &path, content, &metadata).cannot(format_args!("write '{}'", path.display()))
    };
    let mut source: Box<dyn Read> = match header(&head.headers, "content-encoding") {
        None | Some("identity") => Box::new(source),
        Some("gzip") => Box::new(MultiGzDecoder::new(source)),
        Some(other) => return Err(Code::Invalid.because(format_args!("unsupported encoding {other}"))),
    };
    let kind = header(&head.headers, "content-type").unwrap_or(BINARY);
    if kind.starts_with(BINARY) {
        return Ok(vec![save(&required_path(&head.uri)?, &mut source)?]);
    }
    let boundary = parameter(kind, "boundary").ok_or_else(|| {
        Code::Invalid.because(format_args!("an upload must be multipart/form-data or {BINARY}"))
    })?;
    let (mut parts, mut written) = (Parts::new(source, &boundary), Vec::new());
    while let Some(disposition) = parts.advance().cannot("read the form")? {
        if parameter(&disposition, "name").as_deref() != Some("file") {
            continue;
        }
        if written.len() == MOST_FILES {
            return Err(Code::Invalid.because(format_args!("an upload may have at most {MOST_FILES} files")));
        }
        let path = query(&head.uri, "path").or_else(|| parameter(&disposition, "filename"));
        written.push(save(&path.ok_or_else(|| Code::Invalid.because("a file has no path"))?, &mut parts)?);
    }
    Ok(written)
}

fn store(
    account: &Account,
    path: &Path,
    content: &mut dyn Read,
    metadata: &[(String, Vec<u8>)],
) -> io::Result<Value> {
    let directory = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    account.make_directories(directory)?;
    let stage = Stage::fill(content, directory)?;
    let is_new = !path.exists();
    let file = open(path, OFlags::WRONLY | OFlags::CREATE)?;
    if is_new {
        // Not every filesystem keeps owners.
        let _ = fchown(&file, Some(account.uid), Some(account.gid));
    }
    stage.pour(&file).inspect_err(|_| _ = is_new.then(|| std::fs::remove_file(path)))?;
    replace_metadata(&file, metadata)
        .map_err(|error| io::Error::new(error.kind(), format!("metadata: {error}")))?;
    let mut entry = json!({"name": name_of(path), "type": "file", "path": path.to_string_lossy()});
    add_metadata(&mut entry, path);
    Ok(entry)
}

/// A request's body, for a thread other than the event loop's.
struct BlockingBody {
    body: Incoming,
    pending: Bytes,
    runtime: Handle,
}

impl Read for BlockingBody {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.pending.is_empty() {
            let next =
                self.runtime.block_on(async { tokio::time::timeout(PATIENCE, self.body.frame()).await })?;
            let Some(frame) = next else { return Ok(0) };
            self.pending = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
        }
        let count = self.pending.len().min(into.len());
        self.pending.copy_to_slice(&mut into[..count]);
        Ok(count)
    }
}
