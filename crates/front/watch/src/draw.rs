//! The screen's layout.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Paragraph, Row, Table, TableState, Wrap};

use crate::model::Model;

const MAX_ROWS: usize = 8;
const ANSWERS: &str =
    "[n] no   [o] once   [h] for an hour   always: [w] in this workspace   [p] with this profile";
const KEYS: &str = "[↑↓] choose   [f] freeze or resume   [k] kill   [q] quit";

pub(crate) fn all(frame: &mut Frame<'_>, model: &Model) {
    let rows = u16::try_from(model.sandboxes.len().clamp(1, MAX_ROWS)).unwrap_or(1);
    let question = question(model);
    // No part of a long name may be cut off, since its end says whose it is.
    let width = usize::from(frame.area().width.saturating_sub(2).max(1));
    let lines: usize =
        question.iter().map(|line| line.width().div_ceil(width) + usize::from(line.width() > width)).sum();
    let height = if lines == 0 { 0 } else { u16::try_from(lines + 2).unwrap_or(u16::MAX) };
    let [asked, top, middle, bottom] =
        Layout::vertical([Length(height), Length(rows + 3), Fill(1), Length(1)]).areas(frame.area());
    let [left, right] = Layout::horizontal([Fill(3), Fill(2)]).areas(middle);
    let [files, alerts] = Layout::vertical([Fill(3), Fill(2)]).areas(right);

    let block = Block::bordered().title(" Question ").border_style(Style::new().yellow());
    frame.render_widget(Paragraph::new(question).wrap(Wrap { trim: true }).block(block), asked);
    sandboxes(frame, model, top);
    let requests = model.selected().into_iter().flat_map(|sandbox| &sandbox.requests);
    pane(
        frame,
        " Egress ",
        requests.map(|(is_refused, text)| if *is_refused { Line::raw(text).red() } else { Line::raw(text) }),
        left,
    );
    let file = |text| if str::starts_with(text, "held") { Line::raw(text).yellow() } else { Line::raw(text) };
    pane(frame, " Files ", model.files().iter().map(String::as_str).map(file), files);
    let raised =
        model.selected().into_iter().flat_map(|sandbox| &sandbox.alerts).map(|text| Line::raw(text).red());
    let raised = Paragraph::new(raised.collect::<Vec<_>>()).wrap(Wrap { trim: true });
    frame.render_widget(raised.block(Block::bordered().title(" Alerts ")), alerts);
    let keys =
        match model.doomed.as_ref().and_then(|id| model.sandboxes.iter().find(|sandbox| sandbox.id == *id)) {
            Some(sandbox) => {
                Line::raw(format!("Press k again to kill {}, or another key to spare it", sandbox.title))
                    .red()
                    .bold()
            }
            None => Line::raw(format!("{KEYS}   {}", model.message)),
        };
    frame.render_widget(keys, bottom);
}

fn question(model: &Model) -> Vec<Line<'static>> {
    let Some((question, _)) = &model.question else { return Vec::new() };
    let others = model.questions().count().saturating_sub(1);
    let queue = if others > 0 { format!(", {others} more to come") } else { String::new() };
    let text = format!(
        "May {} connect to {}? ({} s left{queue})",
        question.title, question.destination, question.seconds_left
    );
    vec![Line::raw(text).bold(), Line::raw(if model.answerable().is_some() { ANSWERS } else { " " })]
}

fn sandboxes(frame: &mut Frame<'_>, model: &Model, area: Rect) {
    let rows = model.sandboxes.iter().map(|sandbox| {
        Row::new([&sandbox.title, &sandbox.state].into_iter().chain(&sandbox.cells).map(String::as_str))
    });
    let widths = [Length(22), Length(8), Length(9), Length(5), Length(11), Length(7), Fill(1)];
    let heading = Row::new(["SANDBOX", "STATE", "TIER", "PROCS", "MEMORY", "CPU", "WORKSPACE"]).bold();
    let title = if model.sandboxes.is_empty() { " No sandbox is running " } else { " Sandboxes " };
    let table = Table::new(rows, widths)
        .header(heading)
        .row_highlight_style(Style::new().reversed())
        .block(Block::bordered().title(title));
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(model.position()));
}

fn pane<'a>(frame: &mut Frame<'_>, title: &str, lines: impl Iterator<Item = Line<'a>>, area: Rect) {
    frame
        .render_widget(Paragraph::new(lines.collect::<Vec<_>>()).block(Block::bordered().title(title)), area);
}
