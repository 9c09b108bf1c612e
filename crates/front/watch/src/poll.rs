//! Asks the sandboxes for news, on threads, so that a slow one never holds up a key.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{Builder, sleep};
use std::time::{Duration, Instant};

use cofferdam_state::held::Held;
use cofferdam_state::{quoted, undo};
use cofferdam_supervisor::Handle;
use cofferdam_tree::{Form, Kind, Request};
use cofferdam_wire::Result;

use crate::model::{News, Sandbox};

const PAUSE: Duration = Duration::from_millis(400);
const MAX_FILES: usize = 200;

/// The id of the sandbox whose files are shown.
#[derive(Clone, Default)]
pub(crate) struct Selected(Arc<Mutex<Option<String>>>);

impl Selected {
    pub fn set(&self, id: Option<String>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = id;
    }

    fn get(&self) -> Option<String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// With `only`, just the one with that id.
pub fn living(only: Option<&str>) -> Result<Vec<Handle>> {
    let mut all = Handle::list()?.0;
    all.retain(|sandbox| only.is_none_or(|id| sandbox.id() == id) && sandbox.is_alive().unwrap_or(false));
    Ok(all)
}

pub(crate) fn start(only: Option<String>, sender: &Sender<News>) -> std::io::Result<Selected> {
    let selected = Selected::default();
    repeat(sender.clone(), move || match living(only.as_deref()) {
        Ok(all) => Some(News::Sandboxes(
            all.iter().flat_map(Handle::watch).map(|facts| Sandbox::from(&facts)).collect(),
        )),
        Err(failure) => Some(News::Message(failure.to_string())),
    })?;
    let chosen = selected.clone();
    repeat(sender.clone(), move || {
        let (id, start) = (chosen.get()?, Instant::now());
        let files = files(&id).unwrap_or_else(|failure| vec![failure.to_string()]);
        // Finding many changes takes a while, so this keeps to a tenth of a core.
        Some(News::Files(id, files)).inspect(|_| sleep((9 * start.elapsed()).min(Duration::from_secs(30))))
    })?;
    Ok(selected)
}

fn repeat(
    sender: Sender<News>,
    mut look: impl FnMut() -> Option<News> + Send + 'static,
) -> std::io::Result<()> {
    let run = move || {
        while look().is_none_or(|news| sender.send(news).is_ok()) {
            sleep(PAUSE);
        }
    };
    Builder::new().spawn(run).map(drop)
}

/// The held paths, and then the changed files. None of it counts as reviewed.
fn files(id: &str) -> Result<Vec<String>> {
    let (sandbox, request) =
        (Handle::find(id)?, Request { paths: Vec::new(), form: Form::List, shows_ignored: false });
    let (mut lines, mut changes) = (Vec::new(), Vec::new());
    if let Some(top) = sandbox.gated_workspace() {
        let held = Held::find(top)?.map(|held| held.roots()).unwrap_or_default();
        lines.extend(held.keys().map(|path| format!("held  {}", quoted(path))));
        for journal in undo::of_sandbox(id, top)? {
            changes.append(&mut journal.diff(request.clone())?.changes);
        }
    } else if sandbox.workspace().is_some() {
        changes = std::mem::take(&mut sandbox.diff(request, false)?.changes);
    }
    changes.retain(|change| !change.is_ignored && change.path.iter().all(|name| name != ".git"));
    lines.extend(changes.iter().take(MAX_FILES).map(|change| {
        let what = match (&change.held, &change.kind) {
            (Some(_), _) if sandbox.workspace().is_some() => "held ",
            (_, Kind::Added) => "new  ",
            (_, Kind::Modified) => "edit ",
            (_, Kind::Deleted) => "gone ",
            (_, Kind::Renamed { .. }) => "moved",
        };
        format!("{what} {}", quoted(&change.path))
    }));
    Ok(lines)
}
