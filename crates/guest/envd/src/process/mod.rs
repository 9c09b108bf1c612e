//! The Process service.

mod launch;
mod running;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use cofferdam_sys::signal::Signal;
use serde::Deserialize;
use serde_json::{Value, json};

use self::launch::{Pty, Start};
use self::running::Process;
use crate::body::{Request, Response};
use crate::connect::{Messages, Timing};
use crate::error::{Code, Context, Result};
use crate::service::Service;
use crate::{body, connect, lock};

/// How long a kill waits for its effect, so that the caller's next command does not see the process.
const DYING: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

/// The fields of every request about a running process.
#[derive(Deserialize)]
struct ProcessRequest {
    process: Selector,
    input: Option<Input>,
    pty: Option<Pty>,
    #[serde(default)]
    signal: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

/// The processes that requests started, oldest first.
#[derive(Default)]
pub(crate) struct Processes(Mutex<Vec<Arc<Process>>>);

impl Processes {
    fn running(&self) -> std::sync::MutexGuard<'_, Vec<Arc<Process>>> {
        let mut processes = lock(&self.0);
        processes.retain(|process| process.child.is_running());
        processes
    }

    fn find(&self, selector: &Selector) -> Result<Arc<Process>> {
        let selected = |process: &&Arc<Process>| match selector {
            Selector::Pid(pid) => process.child.pid.as_raw_pid().unsigned_abs() == *pid,
            Selector::Tag(tag) => process.tag.as_ref() == Some(tag),
        };
        self.running().iter().find(selected).cloned().ok_or_else(|| match selector {
            Selector::Pid(pid) => Code::NotFound.because(format_args!("process with pid {pid} not found")),
            Selector::Tag(tag) => Code::NotFound.because(format_args!("process with tag {tag} not found")),
        })
    }

    fn list(&self) -> Value {
        let describe = |process: &Arc<Process>| {
            let mut entry = json!({"pid": process.child.pid.as_raw_pid(), "config": process.config});
            if let Some(tag) = &process.tag {
                entry["tag"] = tag.as_str().into();
            }
            entry
        };
        json!({"processes": self.running().iter().map(describe).collect::<Value>()})
    }
}

pub(crate) async fn call(
    service: Arc<Service>,
    processes: Arc<Processes>,
    method: &str,
    request: Request,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let timing = Timing::of(&head.headers);
    let follow = |process: &Process| timing.stream(process.subscribe(), &json!({"event": {"keepalive": {}}}));
    match method {
        "Start" => {
            let start: Start = connect::only_message(body).await?;
            let (child, ends) = launch::launch(&service, &service.caller(&head.headers)?, &start)?;
            let process = Process::supervise(child, ends, start, timing.deadline);
            processes.running().push(process.clone());
            let response = follow(&process);
            tokio::spawn(async move {
                process.child.ended().await;
                drop(processes.running());
            });
            Ok(response)
        }
        "Connect" => {
            let order: ProcessRequest = connect::only_message(body).await?;
            Ok(follow(&*processes.find(&order.process)?))
        }
        "List" => body::collect(body).await.map(|_| body::json(&processes.list())),
        "StreamInput" => {
            stream_input(&processes, Messages::new(body)).await.map(|()| connect::acknowledgement())
        }
        "SendInput" | "CloseStdin" | "SendSignal" | "Update" => {
            let order: ProcessRequest = body::parse(&body::collect(body).await?)?;
            let process = processes.find(&order.process)?;
            match method {
                "SendInput" => send_input(&process, order.input).await?,
                "CloseStdin" => close_stdin(&process)?,
                "SendSignal" => send_signal(&process, &order.signal).await?,
                _ => {
                    order.pty.iter().try_for_each(|pty| pty.resize(&terminal(&process)?).cannot("resize"))?
                }
            }
            Ok(body::json(&json!({})))
        }
        _ => Err(Code::NoRoute.because(format_args!("the Process service has no method {method}"))),
    }
}

fn terminal(process: &Process) -> Result<launch::End> {
    process.terminal.clone().ok_or_else(|| Code::Precondition.because("the process has no terminal"))
}

async fn send_input(process: &Process, input: Option<Input>) -> Result<()> {
    let closed =
        || Code::Precondition.because("the process's stdin is closed, or was not enabled at its start");
    let (end, text) = match input.ok_or_else(|| Code::Invalid.because("the request has no input"))? {
        Input::Stdin(text) => (lock(&process.stdin).clone().ok_or_else(closed)?, text),
        Input::Pty(text) => (terminal(process)?, text),
    };
    process.write(&end, &connect::decode(&text)?).await
}

async fn stream_input(processes: &Processes, mut messages: Messages) -> Result<()> {
    let mut target = None;
    while let Some(event) = messages.next().await? {
        match (event, &target) {
            (InputEvent::Start { process }, _) => target = Some(processes.find(&process)?),
            (InputEvent::Data { input }, Some(process)) => send_input(process, Some(input)).await?,
            (InputEvent::Data { .. }, None) => return Err(Code::Invalid.because("data comes before start")),
            (InputEvent::Keepalive {}, _) => {}
        }
    }
    Ok(())
}

fn close_stdin(process: &Process) -> Result<()> {
    if process.terminal.is_some() {
        return Err(Code::Precondition.because("a terminal's input cannot be closed: send Ctrl+D (0x04)"));
    }
    lock(&process.stdin).take();
    Ok(())
}

async fn send_signal(process: &Process, signal: &Value) -> Result<()> {
    if signal == "SIGNAL_SIGTERM" || signal == 15 {
        process.child.signal(Signal::TERM);
    } else if signal == "SIGNAL_SIGKILL" || signal == 9 {
        process.child.signal(Signal::KILL);
        let _ = tokio::time::timeout(DYING, process.child.ended()).await;
    } else {
        return Err(Code::Invalid.because("the signal must be SIGNAL_SIGTERM or SIGNAL_SIGKILL"));
    }
    Ok(())
}
