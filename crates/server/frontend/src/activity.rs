//! Reads what a request will do in a sandbox, for that sandbox's log. A request that cannot be read is not passed on.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use cofferdam_api::{INTERPRETER_PORT, SERVICE_PORT};
use cofferdam_envd::fields;
use cofferdam_events::Activity;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::Method;
use hyper::body::{Frame, Incoming};
use hyper::http::request::Parts;
use memchr::memmem;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::pace::{MAX_WAIT, crowded};
use crate::reply::{self, Answer, Refusal, header};

/// Of a body that starts a command, runs code or names a file. E2B's service takes no more either.
const MAX_BODY_BYTES: usize = 16 << 20;
/// How much of a command or a cell is recorded.
const MAX_TEXT_BYTES: usize = 64 << 10;
/// Of a path or a name. A longer one is refused, since its start need not say where it leads.
const MAX_NAME_BYTES: usize = 4096;
/// The service refuses a part's headers well before this.
const MAX_PART_HEAD_BYTES: usize = 128 << 10;
/// The flag and the length before a message in a Connect stream.
const FRAME_HEAD_BYTES: usize = 5;

type Error = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Body = UnsyncBoxBody<Bytes, Error>;

#[derive(Deserialize)]
struct Start {
    process: Process,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Process {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, IgnoredAny>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FileCall {
    path: String,
    source: String,
    destination: String,
}

#[derive(Deserialize)]
struct Cell {
    code: Option<String>,
    language: Option<String>,
    context_id: Option<String>,
    env_vars: Option<BTreeMap<String, IgnoredAny>>,
}

/// What a call to `/init` or `/contexts` sets for later commands and cells.
#[derive(Deserialize)]
struct Setting {
    #[serde(rename = "defaultUser")]
    user: Option<String>,
    #[serde(rename = "defaultWorkdir")]
    directory: Option<String>,
    cwd: Option<String>,
}

/// A body, with its share of its tenant's room.
struct Held(Bytes, #[expect(dead_code)] OwnedSemaphorePermit);

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The sandbox may never read it, so it counts until it is dropped.
async fn hold(body: Incoming, room: Arc<Semaphore>) -> Answer<Bytes> {
    let most = hyper::body::Body::size_hint(&body).upper().unwrap_or(u64::MAX).min(MAX_BODY_BYTES as u64);
    let share =
        tokio::time::timeout(MAX_WAIT, room.acquire_many_owned(u32::try_from(most).unwrap_or(u32::MAX)))
            .await;
    let mut share = share.ok().and_then(Result::ok).ok_or_else(crowded)?;
    let body = reply::read_up_to(body, MAX_BODY_BYTES).await?;
    drop(share.split(share.num_permits().saturating_sub(body.len())));
    Ok(Bytes::from_owner(Held(body, share)))
}

fn cut(mut text: String, max_bytes: usize) -> String {
    text.truncate(text.floor_char_boundary(max_bytes));
    text
}

fn name(text: String) -> Answer<String> {
    let too_long = || Refusal::bad(format!("a path or a name may have {MAX_NAME_BYTES} bytes"));
    (text.len() <= MAX_NAME_BYTES).then_some(text).ok_or_else(too_long)
}

fn any_name(text: Option<String>) -> Answer<Option<String>> {
    text.map(name).transpose()
}

/// The first of the words, up to [`MAX_TEXT_BYTES`] in all.
fn first_words(words: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut room = MAX_TEXT_BYTES;
    let fit = |word: String| {
        let word = cut(word, room.checked_sub(1)?);
        room -= word.len() + 1;
        Some(word)
    };
    words.into_iter().map_while(fit).collect()
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Answer<T> {
    // The parser's own message may quote a value.
    serde_json::from_slice(if json.is_empty() { b"{}" } else { json }).map_err(|error| {
        Refusal::bad(format!("the body is not the plain JSON of this call, at column {}", error.column()))
    })
}

/// The first message of a Connect stream, which is the only one that the service reads.
fn first_message(body: &[u8]) -> Answer<&[u8]> {
    let message = match body.split_first_chunk::<FRAME_HEAD_BYTES>() {
        Some(([0, length @ ..], rest)) => rest.get(..u32::from_be_bytes(*length) as usize),
        _ => None,
    };
    message.ok_or_else(|| Refusal::bad("the request has no whole, uncompressed message"))
}

fn in_body(port: u16, head: &Parts, body: &[u8]) -> Answer<Option<Activity>> {
    let first = head.uri.path().split('/').find(|part| !part.is_empty());
    if first == Some("init") || port == INTERPRETER_PORT && first != Some("execute") {
        let Setting { user, directory, cwd } = parse(body)?;
        let mut call = cut(format!("POST {}", head.uri.path()), 200);
        for (word, value) in [(" as ", user), (" in ", directory), (" in ", cwd)] {
            call.extend(any_name(value)?.map(|value| format!("{word}{value}")));
        }
        return Ok(Some(Activity::Call(call)));
    } else if port == INTERPRETER_PORT {
        let Cell { code, language, context_id, env_vars } = parse(body)?;
        let (language, context) = (any_name(language)?, any_name(context_id)?);
        return Ok(code.map(|code| Activity::Code {
            language,
            context,
            bytes: code.len(),
            code: cut(code, MAX_TEXT_BYTES),
            variables: first_words(env_vars.unwrap_or_default().into_keys()),
        }));
    }
    let (user, call) =
        (any_name(fields::user(&head.headers))?, head.uri.path().rsplit('/').next().unwrap_or_default());
    if head.uri.path().starts_with("/process.") {
        let Start { process: Process { cmd, args, envs, cwd } } = parse(first_message(body)?)?;
        return Ok(Some(Activity::Command {
            user,
            bytes: cmd.len() + args.iter().map(String::len).sum::<usize>(),
            words: first_words([cmd].into_iter().chain(args)),
            directory: any_name(cwd)?,
            variables: first_words(envs.into_keys()),
        }));
    }
    let FileCall { path, source, destination } =
        parse(if call == "WatchDir" { first_message(body)? } else { body })?;
    let (path, destination) = if call == "Move" { (source, Some(name(destination)?)) } else { (path, None) };
    let is_about_watcher = ["GetWatcherEvents", "RemoveWatcher"].contains(&call);
    let (call, path) = (name(call.into())?, name(path)?);
    Ok((!is_about_watcher).then_some(Activity::File { call, user, path, destination }))
}

/// Returns what the request does, and its body. The files of a form are known only as it goes by: each is given to
/// `record`, and goes on only if that succeeds.
pub(crate) async fn read<F: Future<Output = Answer<()>> + Send>(
    port: u16,
    head: &Parts,
    body: Incoming,
    room: Arc<Semaphore>,
    record: impl Fn(Vec<Activity>) -> F + Send + 'static,
) -> Answer<(Activity, Body)> {
    let (method, path) = (&head.method, head.uri.path());
    let (other, unread) = (Activity::Call(cut(format!("{method} {path}"), 200)), |body: Incoming| {
        body.map_err(Error::from).boxed_unsync()
    });
    let is_in_body = port == INTERPRETER_PORT
        || port == SERVICE_PORT
            && (["/process.Process/Start", "/init"].contains(&path)
                || path.starts_with("/filesystem.Filesystem/"));
    if is_in_body && method == Method::POST {
        let body = hold(body, room).await?;
        let activity = in_body(port, head, &body)?.unwrap_or(other);
        return Ok((activity, Full::new(body).map_err(Error::from).boxed_unsync()));
    }
    if port != SERVICE_PORT || path != "/files" {
        let is_ours = [SERVICE_PORT, INTERPRETER_PORT].contains(&port);
        return Ok((if is_ours { other } else { Activity::Port(port) }, unread(body)));
    }
    let (call, user) = (
        if method == Method::GET { "Read" } else { "Write" },
        any_name(fields::query(&head.uri, "username"))?,
    );
    let file = move |path| Activity::File { call: call.into(), user: user.clone(), path, destination: None };
    let boundary = header(&head.headers, "content-type").and_then(|kind| fields::parameter(kind, "boundary"));
    match (fields::query(&head.uri, "path"), boundary) {
        (Some(path), _) => Ok((file(name(path)?), unread(body))),
        (None, None) => Ok((other, unread(body))),
        (None, Some(_))
            if head.headers.get("content-encoding").is_some_and(|coding| coding != "identity") =>
        {
            Err(Refusal::bad("a compressed form needs its path in the query"))
        }
        (None, Some(boundary)) => {
            let record = move |paths: Vec<String>| record(paths.into_iter().map(&file).collect());
            Ok((other, tap(body, FormScanner::new(&boundary), record)))
        }
    }
}

fn tap<F: Future<Output = Answer<()>> + Send>(
    body: Incoming,
    scanner: FormScanner,
    record: impl Fn(Vec<String>) -> F + Send + 'static,
) -> Body {
    let frames = futures_util::stream::try_unfold(
        (body, scanner, record),
        |(mut body, mut scanner, record)| async move {
            let Some(frame) = body.frame().await else { return Ok::<_, Error>(None) };
            let frame: Frame<Bytes> = frame?;
            let paths = scanner.scan(frame.data_ref().map_or(&[], |bytes| bytes))?;
            // This many of the longest paths fit in one message to the broker.
            for paths in paths.chunks(200) {
                let recorded = record(paths.to_vec());
                recorded.await.map_err(|Refusal(_, cause)| cause)?;
            }
            Ok(Some((frame, (body, scanner, record))))
        },
    );
    StreamBody::new(frames).boxed_unsync()
}

/// Finds the names of the files in `multipart/form-data`, and keeps none of their content.
struct FormScanner {
    delimiter: Vec<u8>,
    buffer: BytesMut,
    is_in_head: bool,
}

impl FormScanner {
    fn new(boundary: &str) -> Self {
        // The first delimiter has no line break before it.
        Self { delimiter: format!("\r\n--{boundary}").into(), buffer: "\r\n".into(), is_in_head: false }
    }

    /// The files whose headers end within these bytes.
    fn scan(&mut self, bytes: &[u8]) -> Result<Vec<String>, &'static str> {
        let mut paths = Vec::new();
        self.buffer.extend_from_slice(bytes);
        loop {
            let wanted: &[u8] = if self.is_in_head { b"\r\n\r\n" } else { &self.delimiter };
            let Some(start) = memmem::find(&self.buffer, wanted) else { break };
            let passed = self.buffer.split_to(start + wanted.len());
            if self.is_in_head {
                paths.extend(fields::parameter(&fields::disposition(&passed), "filename"));
            }
            self.is_in_head = !self.is_in_head;
        }
        if !self.is_in_head {
            self.buffer.advance(self.buffer.len().saturating_sub(self.delimiter.len()));
        } else if self.buffer.len() > MAX_PART_HEAD_BYTES {
            return Err("a part's headers are too long");
        }
        if paths.iter().any(|path| path.len() > MAX_NAME_BYTES) {
            Err("a file's name is too long")
        } else {
            Ok(paths)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_file_of_a_form_is_found_before_its_content_however_the_bytes_come() {
        let form = "--B\r\nContent-Disposition: form-data; name=file; filename=\"a b\"\r\n\r\n\
            filename=\"no\"\r\n\r\n--A\r\n--B\r\ncontent-disposition: form-data; filename=c\r\n\r\n!\r\n--B--\r\n";
        for size in 1..=form.len() {
            let (mut scanner, mut paths) = (FormScanner::new("B"), Vec::new());
            for chunk in form.as_bytes().chunks(size) {
                paths.extend(scanner.scan(chunk).unwrap());
                assert!(paths.len() == 2 || !chunk.contains(&b'!'));
            }
            assert_eq!(paths, ["a b", "c"]);
        }
    }

    #[test]
    fn a_long_command_is_cut_at_a_character() {
        let words = first_words(["sh".into(), "é".repeat(MAX_TEXT_BYTES), "more".into(), "rest".into()]);
        assert_eq!(words.iter().map(String::len).collect::<Vec<_>>(), [2, MAX_TEXT_BYTES - 4]);
    }
}
