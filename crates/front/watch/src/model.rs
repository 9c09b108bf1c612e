//! What is on the screen. Much of its text is a sandbox's, so all of it is escaped here.

use std::time::{Duration, Instant};

use cofferdam_policy::printable;
use indicatif::HumanBytes;
use serde_json::Value;

/// A question takes no answer until it has been on the screen this long, so a key that was meant for another does nothing.
const READING_TIME: Duration = Duration::from_secs(1);

pub(crate) enum News {
    Sandboxes(Vec<Sandbox>),
    /// Of the sandbox with this id.
    Files(String, Vec<String>),
    Message(String),
}

#[derive(Clone)]
pub(crate) struct Question {
    pub sandbox: String,
    pub title: String,
    pub id: u64,
    pub destination: String,
    pub seconds_left: u64,
}

#[derive(Clone)]
pub(crate) struct Sandbox {
    pub id: String,
    pub title: String,
    pub state: String,
    /// The rest of its row.
    pub cells: [String; 5],
    /// Newest first, each with whether it was refused.
    pub requests: Vec<(bool, String)>,
    pub alerts: Vec<String>,
    questions: Vec<Question>,
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => printable(text.as_bytes(), 200),
        other => other.to_string(),
    }
}

fn describe(event: &Value) -> String {
    let field = |name: &str| text(&event[name]);
    let place = if event["port"] == 0 || event["port"] == 443 {
        field("host")
    } else {
        format!("{}:{}", field("host"), field("port"))
    };
    let story = match event["kind"].as_str() {
        Some("alert") => format!("{} [{}] {}", field("severity"), field("rule"), field("detail")),
        Some("egress.request") => format!("{} {place}{}", field("method"), field("path")),
        Some("egress.deny") => format!("blocked {place} ({})", field("reason")),
        Some("egress.fail") => format!("failed {place}: {}", field("reason")),
        Some("egress.answer") => format!("answered {place}: {}", field("answer")),
        _ => format!("connected to {place}"),
    };
    format!("{} {story}", field("time").get(11..19).unwrap_or_default())
}

impl From<&Value> for Sandbox {
    fn from(facts: &Value) -> Self {
        let (id, usage) = (text(&facts["id"]), &facts["usage"]);
        let profile = facts["policy"]["profiles"][0]
            .as_str()
            .map(|name| format!("{id} {}", printable(name.as_bytes(), 64)));
        let title = facts["name"].as_str().map(Into::into).or(profile).unwrap_or(id.clone());
        let list = |name: &str| facts[name].as_array().into_iter().flatten();
        let (alerts, requests): (Vec<_>, Vec<_>) =
            list("recent").rev().partition(|event| event["kind"] == "alert");
        let question = |question: &Value| Question {
            sandbox: id.clone(),
            title: title.clone(),
            id: question["id"].as_u64().unwrap_or(0),
            destination: printable(question["destination"].as_str().unwrap_or_default().as_bytes(), 300),
            seconds_left: question["seconds_left"].as_u64().unwrap_or(0),
        };
        Self {
            questions: list("questions").map(question).collect(),
            state: text(&facts["state"]),
            cells: [
                text(&facts["isolation"]),
                text(&usage["processes"]),
                HumanBytes(usage["memory_bytes"].as_u64().unwrap_or(0)).to_string(),
                format!("{:.0} s", usage["cpu_seconds"].as_f64().unwrap_or(0.0)),
                text(&facts["workspace"]),
            ],
            requests: requests
                .into_iter()
                .map(|event| (event["kind"] == "egress.deny", describe(event)))
                .collect(),
            alerts: alerts.into_iter().map(describe).collect(),
            id,
            title,
        }
    }
}

#[derive(Default)]
pub(crate) struct Model {
    pub sandboxes: Vec<Sandbox>,
    selected: Option<String>,
    files: (String, Vec<String>),
    /// It stays until it is settled, whatever else is asked meanwhile.
    pub question: Option<(Question, Instant)>,
    pub message: String,
    /// The sandbox that a second `k` kills.
    pub doomed: Option<String>,
}

impl Model {
    pub fn hear(&mut self, news: News) {
        match news {
            News::Files(id, files) => self.files = (id, files),
            News::Message(message) => self.message = printable(message.as_bytes(), 300),
            News::Sandboxes(sandboxes) => {
                self.sandboxes = sandboxes;
                let shown = self.question.take().and_then(|(shown, since)| {
                    let same = self
                        .questions()
                        .find(|question| (&question.sandbox, question.id) == (&shown.sandbox, shown.id));
                    Some((same?.clone(), since))
                });
                let oldest = || {
                    Some((
                        self.questions().min_by_key(|question| question.seconds_left)?.clone(),
                        Instant::now(),
                    ))
                };
                self.question = shown.or_else(oldest);
                self.select(0);
            }
        }
    }

    pub fn questions(&self) -> impl Iterator<Item = &Question> {
        self.sandboxes.iter().flat_map(|sandbox| &sandbox.questions)
    }

    pub fn answerable(&self) -> Option<&Question> {
        self.question
            .as_ref()
            .filter(|(_, since)| since.elapsed() >= READING_TIME)
            .map(|(question, _)| question)
    }

    pub fn position(&self) -> Option<usize> {
        self.sandboxes.iter().position(|sandbox| Some(&sandbox.id) == self.selected.as_ref())
    }

    pub fn selected(&self) -> Option<&Sandbox> {
        self.sandboxes.get(self.position()?)
    }

    pub fn select(&mut self, step: isize) {
        let index = self.position().unwrap_or(0).saturating_add_signed(step);
        self.selected = self.sandboxes.get(index).or(self.sandboxes.last()).map(|sandbox| sandbox.id.clone());
    }

    pub fn files(&self) -> &[String] {
        if Some(&self.files.0) == self.selected.as_ref() { &self.files.1 } else { &[] }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn asking(sandboxes: &[(&str, &[u64])]) -> News {
        let question = |id: &u64| json!({ "id": id, "destination": "a.test:443", "seconds_left": id });
        let facts = |(id, ids): &(&str, &[u64])| json!({ "id": id, "questions": ids.iter().map(question).collect::<Value>() });
        News::Sandboxes(sandboxes.iter().map(|sandbox| Sandbox::from(&facts(sandbox))).collect())
    }

    #[test]
    fn a_question_stays_until_it_is_settled_and_the_next_takes_no_key_at_once() {
        let mut model = Model::default();
        model.hear(asking(&[("b", &[5])]));
        assert!(model.answerable().is_none());
        model.question.iter_mut().for_each(|(_, since)| *since -= READING_TIME);
        model.hear(asking(&[("a", &[1, 5]), ("b", &[2, 5])]));
        assert_eq!(
            model.answerable().map(|question| (question.sandbox.as_str(), question.id)),
            Some(("b", 5))
        );
        model.hear(asking(&[("a", &[1, 5]), ("b", &[2])]));
        assert!(model.question.is_some() && model.answerable().is_none());
    }

    #[test]
    fn a_sandboxs_text_stays_text() {
        let event = json!({ "kind": "egress.request", "method": "GET", "host": "a.test", "port": 443, "path": "/\u{1b}[2J\u{202e}" });
        assert!(describe(&event).ends_with(r"GET a.test/\u{1b}[2J\u{202e}"));
    }
}
