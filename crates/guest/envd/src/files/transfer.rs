//! `/files`: downloads and uploads, in constant memory.

use std::fs::File;
use std::io;
use std::io::Read;
use std::os::unix::fs::fchown;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use flate2::read::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::Uri;
use hyper::body::Incoming;
use hyper::header::CONTENT_LENGTH;
use hyper::http::request::Parts as Head;
use percent_encoding::percent_decode_str;
use rustix::fs::{Mode, OFlags};
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::entry::{add_metadata, name_of, replace_metadata};
use super::multipart::{Parts, parameter};
use super::stage::Stage;
use crate::accounts::Account;
use crate::body::{Request, Response, header};
use crate::error::{Code, Context, Result};
use crate::service::Service;
use crate::{blocking, body};

const BINARY: &str = "application/octet-stream";
const CHUNK: usize = 256 << 10;
const MOST_FILES: usize = 100_000;
/// How long an upload may pause, since it holds a thread.
const PATIENCE: Duration = Duration::from_secs(600);

fn query(uri: &Uri, wanted: &str) -> Option<String> {
    let mut pairs = uri.query()?.split('&').filter_map(|pair| pair.split_once('='));
    let value = pairs.find(|(name, value)| *name == wanted && !value.is_empty())?.1.replace('+', " ");
    Some(percent_decode_str(&value).decode_utf8_lossy().into())
}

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
    let (file, size, first) = blocking(move || {
        let account = service.account(query(request.uri(), "username").as_deref())?;
        let path = account.resolve(&required_path(request.uri())?);
        let begin =
            |file: File| read_chunk(&file).and_then(|first| Ok((file.metadata()?.len(), first, file)));
        let begun = open(&path, OFlags::RDONLY).and_then(begin);
        begun.map(|(size, first, file)| (file, size, first)).cannot(format_args!("read '{}'", path.display()))
    })
    .await?;
    if first.len() < CHUNK {
        return Ok(body::whole(BINARY, first));
    }
    // Files in /proc claim to be empty.
    let rest = size.checked_sub(CHUNK as u64);
    let mut file = file.take(rest.unwrap_or(u64::MAX));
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
    if rest.is_some() {
        response.headers_mut().insert(CONTENT_LENGTH, size.into());
    }
    Ok(response)
}

pub(crate) async fn upload(service: Arc<Service>, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    let mut source = BlockingBody { body, pending: Bytes::new(), runtime: Handle::current() };
    blocking(move || {
        let written = receive(&service, &head, &mut source);
        // A client that is still sending would see a reset, and not the answer.
        let _ = io::copy(&mut source, &mut io::sink());
        Ok(body::json(&written?.into()))
    })
    .await
}

fn receive(service: &Service, head: &Head, source: &mut BlockingBody) -> Result<Vec<Value>> {
    let account = service.account(query(&head.uri, "username").as_deref())?;
    let metadata: Vec<_> = (head.headers.iter())
        .filter_map(|(name, value)| {
            Some((name.as_str().strip_prefix("x-metadata-")?.to_owned(), value.as_bytes().to_vec()))
        })
        .collect();
    let save = |path: &str, content: &mut dyn Read| {
        let path = account.resolve(path);
        store(&account, &path, content, &metadata).cannot(format_args!("write '{}'", path.display()))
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
