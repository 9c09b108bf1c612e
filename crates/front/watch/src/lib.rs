//! `cofferdam watch`: one live screen of the caller's sandboxes, where their questions are answered.

mod draw;
mod model;
mod poll;

use std::io::{IsTerminal, stdin, stdout};
use std::sync::mpsc;
use std::time::Duration;

use cofferdam_supervisor::{Answer, Handle};
use cofferdam_wire::{Failure, Result, Step};
pub use poll::living;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};

use crate::model::{Model, News};

const FRAME: Duration = Duration::from_millis(100);
const STEP: &str = "draw the screen";

/// With `only`, of the sandbox with that id.
pub fn run(only: Option<&str>) -> Result<()> {
    if !stdin().is_terminal() || !stdout().is_terminal() {
        return Err(Failure::new(STEP, "this is no terminal").remedy("run it in one, or pass --json"));
    }
    let _watching = only.is_none().then(cofferdam_state::allowed::announce_watcher).transpose()?;
    let (sender, news) = mpsc::channel();
    let selected = poll::start(only.map(Into::into), &sender).step("watch the sandboxes")?;
    let (mut terminal, mut model) = (ratatui::try_init().step(STEP)?, Model::default());
    let mut attend = || loop {
        news.try_iter().for_each(|news| model.hear(news));
        selected.set(model.selected().map(|sandbox| sandbox.id.clone()));
        terminal.draw(|frame| draw::all(frame, &model))?;
        if let Some(Event::Key(key)) = event::poll(FRAME)?.then(event::read).transpose()?
            && !obey(key, &mut model, &sender)
        {
            return std::io::Result::Ok(());
        }
    };
    let attended = attend();
    ratatui::try_restore().and(attended).step(STEP)
}

/// Returns whether to go on.
fn obey(key: KeyEvent, model: &mut Model, sender: &mpsc::Sender<News>) -> bool {
    let (question, sandbox) = (model.answerable().cloned(), model.selected().cloned());
    let answer = |answer| {
        if let Some(question) = question {
            let done = format!("{}: {answer}", question.destination);
            act(question.sandbox, sender, move |sandbox| sandbox.answer(question.id, answer).map(|()| done));
        }
    };
    match (key.code, sandbox, model.doomed.take()) {
        (KeyCode::Char('c'), ..) if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
        (KeyCode::Char('k'), _, Some(id)) => {
            act(id, sender, |sandbox| sandbox.stop().map(|_| format!("{} has ended", sandbox.title())))
        }
        (_, _, Some(_)) => {}
        (KeyCode::Char('q') | KeyCode::Esc, ..) => return false,
        (KeyCode::Char('n'), ..) => answer(Answer::No),
        (KeyCode::Char('o'), ..) => answer(Answer::Once),
        (KeyCode::Char('h'), ..) => answer(Answer::For(Duration::from_hours(1))),
        (KeyCode::Char('w'), ..) => answer(Answer::Workspace),
        (KeyCode::Char('p'), ..) => answer(Answer::Profile),
        (KeyCode::Up, ..) => model.select(-1),
        (KeyCode::Down, ..) => model.select(1),
        (KeyCode::Char('k'), Some(sandbox), _) => model.doomed = Some(sandbox.id),
        (KeyCode::Char('f'), Some(shown), _) => {
            let pauses = shown.state == "running";
            let done = format!("{} {}", shown.title, if pauses { "is frozen" } else { "goes on" });
            act(shown.id, sender, move |sandbox| sandbox.set_paused(pauses).map(|()| done));
        }
        _ => {}
    }
    true
}

/// On a thread, since a sandbox may take a while to end.
fn act(id: String, sender: &mpsc::Sender<News>, act: impl FnOnce(Handle) -> Result<String> + Send + 'static) {
    let sender = sender.clone();
    std::thread::spawn(move || {
        sender.send(News::Message(
            Handle::find(&id).and_then(act).unwrap_or_else(|failure| failure.to_string()),
        ))
    });
}
