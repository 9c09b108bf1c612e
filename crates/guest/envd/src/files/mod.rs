//! The Filesystem service, and `/files`.
//!
//! The account decides where a relative path starts and who owns what is new. A call that names it has its rights.

mod entry;
mod multipart;
mod range;
mod stage;
mod transfer;
mod watch;
mod watchers;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use serde::Deserialize;
use serde_json::{Value, json};

use self::entry::Describer;
pub(crate) use self::transfer::{download, upload};
use self::watch::Watcher;
pub(crate) use self::watchers::Watchers;
use crate::accounts::Account;
use crate::body::{Request, Response};
use crate::connect::Timing;
use crate::error::{Code, Context, Result};
use crate::service::Service;
use crate::{blocking, body, connect};

const LARGEST_LISTING: usize = 32 << 20;

/// The fields of every request.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct FileRequest {
    path: String,
    source: String,
    destination: String,
    depth: u32,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

pub(crate) async fn call(
    service: Arc<Service>,
    watchers: &Watchers,
    method: &str,
    request: Request,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let order: FileRequest = match method {
        "WatchDir" => connect::only_message(body).await?,
        _ => body::parse(&body::collect(body).await?)?,
    };
    let account = service.caller(&head.headers)?;
    let path = service.resolve(&account, &order.path);
    let watch = |path: PathBuf| {
        acting_as(account.clone(), move |account| {
            require_directory(&path)
                .and_then(|()| Watcher::new(account.clone(), path, order.recursive, order.include_entry))
        })
    };
    let answer = match method {
        "Stat" => acting_as(account, move |_| stat(&path)).await?,
        "MakeDir" => acting_as(account, move |account| make_directory(account, &path)).await?,
        "Move" => {
            acting_as(account, move |account| rename(account, &order.source, &order.destination)).await?
        }
        "Remove" => acting_as(account, move |account| remove(&named(account, &order.path)?)).await?,
        "ListDir" => return acting_as(account, move |_| list(&path, order.depth)).await,
        "WatchDir" => return Ok(watchers::stream(watch(path).await?, Timing::of(&head.headers))),
        "CreateWatcher" => json!({"watcherId": watchers.insert(watch(path).await?)?}),
        "GetWatcherEvents" => json!({"events": watchers.get(&order.watcher_id)?.take().await?}),
        "RemoveWatcher" => watchers.remove(&order.watcher_id).map(|()| json!({}))?,
        _ => return Err(Code::NoRoute.because(format_args!("the Filesystem service has no method {method}"))),
    };
    Ok(body::json(&answer))
}

async fn acting_as<T: Send + 'static>(
    account: Account,
    work: impl FnOnce(&Account) -> Result<T> + Send + 'static,
) -> Result<T> {
    blocking(move || account.with_rights(|| work(&account))).await
}

/// Resolves a path that may not be left out, lest a slip remove the home directory.
fn named(account: &Account, path: &str) -> Result<PathBuf> {
    if path.is_empty() { Err(Code::Invalid.because("the path is empty")) } else { Ok(account.resolve(path)) }
}

fn require_directory(path: &Path) -> Result<()> {
    if path.metadata().cannot(format_args!("open '{}'", path.display()))?.is_dir() {
        return Ok(());
    }
    Err(Code::Invalid.because(format_args!("'{}' is not a directory", path.display())))
}

fn stat(path: &Path) -> Result<Value> {
    Ok(json!({"entry": Describer::new().describe(path).cannot(format_args!("stat '{}'", path.display()))?}))
}

fn make_directory(account: &Account, path: &Path) -> Result<Value> {
    if path.is_dir() {
        return Err(Code::Exists.because(format_args!("directory '{}' already exists", path.display())));
    }
    account.make_directories(path).cannot(format_args!("create '{}'", path.display()))?;
    stat(path)
}

fn rename(account: &Account, source: &str, destination: &str) -> Result<Value> {
    let (source, destination) = (named(account, source)?, named(account, destination)?);
    (source.symlink_metadata())
        .and_then(|_| {
            destination.parent().into_iter().try_for_each(|parent| account.make_directories(parent))
        })
        .and_then(|()| fs::rename(&source, &destination))
        .cannot(format_args!("move '{}' to '{}'", source.display(), destination.display()))?;
    stat(&destination)
}

fn remove(path: &Path) -> Result<Value> {
    let is_directory = path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
    match if is_directory { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
        outcome => outcome.cannot(format_args!("remove '{}'", path.display()))?,
    }
    Ok(json!({}))
}

/// Lists depth first, in order of name, and enters no link below `top`.
fn list(top: &Path, depth: u32) -> Result<Response> {
    require_directory(top)?;
    let describer = Describer::new();
    let mut pending = children(top, 1).cannot(format_args!("list '{}'", top.display()))?;
    // Text is a fraction of the size of a tree of values.
    let (mut text, mut separator) = (String::from(r#"{"entries":["#), "");
    while let Some((path, is_directory, level)) = pending.pop() {
        let Ok(entry) = describer.describe(&path) else { continue };
        text.extend([separator, &entry.to_string()]);
        separator = ",";
        if text.len() > LARGEST_LISTING {
            return Err(Code::Exhausted.because("the listing exceeds 32 MiB: ask for less depth"));
        }
        if is_directory && level < depth {
            pending.extend(children(&path, level + 1).unwrap_or_default());
        }
    }
    Ok(body::whole("application/json", text + "]}"))
}

/// Each child's path, whether it is a directory, and `level`, last name first.
fn children(directory: &Path, level: u32) -> io::Result<Vec<(PathBuf, bool, u32)>> {
    // So many entries already exceed the largest listing.
    let entries = directory.read_dir()?.flatten().take(LARGEST_LISTING / 128);
    let mut children: Vec<_> = entries
        .map(|child| (child.path(), child.file_type().is_ok_and(|kind| kind.is_dir()), level))
        .collect();
    children.sort_unstable_by(|a, b| b.0.as_os_str().cmp(a.0.as_os_str()));
    Ok(children)
}
