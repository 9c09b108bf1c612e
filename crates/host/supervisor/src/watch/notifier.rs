//! Takes alerts to standard error and the webhook, on threads, so that neither can delay an alert's action.

use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, SystemTime};

use cofferdam_policy::{Severity, Webhook, printable};
use cofferdam_stdio::Notes;
use serde_json::json;

use super::Alert;

/// The pause before each try.
const TRIES: [Duration; 3] = [Duration::ZERO, Duration::from_millis(500), Duration::from_secs(2)];
const TRY_TIME: Duration = Duration::from_secs(5);
/// How long a finished sandbox waits for the webhook.
const LAST_WAIT: Duration = Duration::from_secs(10);

type Letter = (Severity, String);

/// Its queues are as bounded as alerts are.
pub(crate) struct Notifier {
    sandbox: String,
    name: Option<String>,
    webhook: Option<Webhook>,
    pub notes: Notes,
    /// The second closes when the thread has ended.
    poster: Option<(Sender<Letter>, Receiver<()>)>,
    /// How many alerts the webhook has yet to accept, and the last reason.
    undelivered: Arc<Mutex<(u64, String)>>,
}

impl Notifier {
    pub fn new(sandbox: &str, name: Option<String>, webhook: Option<Webhook>) -> Self {
        let undelivered = Arc::new(Mutex::new((0, "it did not answer in time".into())));
        Self { sandbox: sandbox.into(), name, webhook, notes: Notes::default(), poster: None, undelivered }
    }

    pub fn deliver(&mut self, alert: &Alert) {
        let text = alert.line();
        if let Some(webhook) = &self.webhook {
            let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
            let mut body = json!(alert);
            (body["version"], body["kind"], body["time"]) = (json!(1), json!("alert"), json!(time));
            (body["sandbox"], body["name"]) = (json!(self.sandbox), json!(self.name));
            body["host"] = json!(rustix::system::uname().nodename().to_string_lossy());
            // Chat services show this field, and read what is in angle brackets as links and mentions.
            body["text"] =
                json!(format!("Cofferdam sandbox {}: {}", self.sandbox, text.replace(['<', '>'], "?")));
            self.undelivered.lock().unwrap_or_else(PoisonError::into_inner).0 += 1;
            self.poster =
                self.poster.take().or_else(|| start_poster(webhook.clone(), Arc::clone(&self.undelivered)));
            let _ = self.poster.as_ref().map(|(queue, _)| queue.send((alert.severity, body.to_string())));
        }
        if alert.severity >= Severity::High { self.notes.alarm(text) } else { self.notes.say(text) }
    }

    /// Returns how many alerts the webhook did not take, if any, and why.
    pub fn finish(&mut self) -> Option<(u64, String)> {
        self.notes.flush();
        if let Some((queue, ended)) = self.poster.take() {
            drop(queue);
            let _ = ended.recv_timeout(LAST_WAIT);
        }
        Some(self.undelivered.lock().unwrap_or_else(PoisonError::into_inner).clone())
            .filter(|(count, _)| *count > 0)
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Option<JoinHandle<()>> {
    Builder::new().spawn(work).ok()
}

/// So that a flood of lesser alerts cannot use up the time.
fn most_severe(queue: &Receiver<Letter>, waiting: &mut Vec<Letter>) -> Option<String> {
    if waiting.is_empty() {
        waiting.push(queue.recv().ok()?);
    }
    waiting.extend(queue.try_iter());
    waiting.sort_by_key(|(severity, _)| std::cmp::Reverse(*severity));
    Some(waiting.remove(0).1)
}

fn start_poster(
    webhook: Webhook,
    undelivered: Arc<Mutex<(u64, String)>>,
) -> Option<(Sender<Letter>, Receiver<()>)> {
    let ((queue, bodies), (running, ended)) = (mpsc::channel::<Letter>(), mpsc::channel());
    spawn(move || {
        let (_running, client) = (running, cofferdam_https::agent(webhook.is_local(), TRY_TIME));
        let mut waiting = Vec::new();
        while let Some(body) = most_severe(&bodies, &mut waiting) {
            for pause in TRIES {
                std::thread::sleep(pause);
                let request =
                    client.post(webhook.to_string()).config().timeout_global(Some(TRY_TIME)).build();
                let answer =
                    request.content_type("application/json").send(&body).map(|answer| answer.status());
                let mut undelivered = undelivered.lock().unwrap_or_else(PoisonError::into_inner);
                match answer {
                    Ok(status) if status.is_success() => {
                        undelivered.0 -= 1;
                        break;
                    }
                    Ok(status) => undelivered.1 = format!("it answered {status}"),
                    Err(error) => undelivered.1 = printable(error.to_string().as_bytes(), 200),
                }
            }
        }
    })?;
    Some((queue, ended))
}
