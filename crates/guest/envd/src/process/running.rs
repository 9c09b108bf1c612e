//! A running process: its input, and its output on the way to subscribers.

use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::process::WaitStatus;
use serde_json::{Value, json};
use tokio::io::Interest;
use tokio::time::{Instant, sleep, timeout_at};

use super::launch::{Config, End, Ends, Start};
use crate::children::Child;
use crate::connect::{Receiver, Sender};
use crate::error::{Code, Context, Result};
use crate::{connect, lock};

const CHUNK: usize = 32 << 10;
/// How long the end event waits for descendants to let go of the output.
const GRACE: Duration = Duration::from_millis(100);
/// From SIGTERM to SIGKILL, as at a sandbox's own timeout.
const TERM_GRACE: Duration = Duration::from_secs(5);
const KILLED: &str = "signal: killed";
/// On the container tier the count of such kills is the host's, so it may be of another sandbox's.
const OUT_OF_MEMORY: &str = "the command was killed, most likely because the sandbox ran out of memory";
/// The most that a pipe holds, and so that an ended process can have left unread.
const LARGEST_PIPE: usize = 1 << 20;

pub(super) struct Process {
    pub child: Child,
    pub config: Config,
    pub tag: Option<String>,
    pub terminal: Option<End>,
    pub stdin: Mutex<Option<End>>,
    /// Held through a write, so that two never interleave.
    writing: tokio::sync::Mutex<()>,
    subscribers: Mutex<Vec<Sender>>,
}

impl Process {
    /// Relays the output of `child` until it ends, and ends it at `deadline`.
    pub fn supervise(child: Child, ends: Ends, start: Start, deadline: Option<Instant>) -> Arc<Self> {
        let Ends { stdin, stdout, stderr, terminal } = ends;
        let process = Arc::new(Self {
            child,
            config: start.process,
            tag: start.tag,
            terminal,
            stdin: Mutex::new(stdin),
            writing: Default::default(),
            subscribers: Default::default(),
        });
        let this = process.clone();
        let kills = out_of_memory_kills();
        tokio::spawn(async move {
            let (status, ..) = tokio::join!(
                this.wait(deadline),
                this.relay("stdout", stdout),
                this.relay("stderr", stderr),
                this.relay("pty", this.terminal.clone()),
            );
            let mut end = end_event(status);
            // A shell gives 137 for a child that was killed. The SDKs show stderr, and not the event's error.
            if (end["status"] == KILLED || end["exitCode"] == 137) && out_of_memory_kills() > kills {
                let (stream, line_end) =
                    if this.terminal.is_some() { ("pty", "\r\n") } else { ("stderr", "\n") };
                this.publish(data_event(stream, format!("cofferdam: {OUT_OF_MEMORY}{line_end}").as_bytes()))
                    .await;
                end["error"] = OUT_OF_MEMORY.into();
            }
            this.publish(connect::frame(&json!({"event": {"end": end}}))).await;
            lock(&this.subscribers).clear();
        });
        process
    }

    pub fn subscribe(&self) -> Receiver {
        let (sender, receiver) = connect::channel();
        let start = json!({"event": {"start": {"pid": self.child.pid.as_raw_pid()}}});
        let _ = sender.try_send(Ok(connect::frame(&start)));
        let mut subscribers = lock(&self.subscribers);
        subscribers.retain(|subscriber| !subscriber.is_closed());
        subscribers.push(sender);
        receiver
    }

    pub async fn write(&self, end: &End, mut bytes: &[u8]) -> Result<()> {
        let write = async {
            let _turn = self.writing.lock().await;
            while !bytes.is_empty() {
                let mut ready = end.writable().await?;
                // A terminal that has hung up stays ready, and may stay full.
                if ready.ready().is_write_closed() {
                    return Err(io::ErrorKind::BrokenPipe.into());
                }
                if let Ok(count) = ready.try_io(|end| Ok(rustix::io::write(end, bytes)?)) {
                    bytes = &bytes[count?..];
                }
            }
            io::Result::Ok(())
        };
        tokio::select! {
            biased;
            outcome = write => outcome.cannot("write to the process"),
            _ = self.child.ended() => Err(Code::NotFound.because("the process has ended")),
        }
    }

    async fn wait(&self, deadline: Option<Instant>) -> Option<WaitStatus> {
        if let Some(deadline) = deadline
            && timeout_at(deadline, self.child.ended()).await.is_err()
        {
            self.child.terminate(TERM_GRACE).await;
        }
        let status = self.child.ended().await;
        lock(&self.stdin).take();
        status
    }

    async fn relay(&self, name: &str, end: Option<End>) {
        let Some(end) = end else { return };
        let mut overdue = pin!(async {
            self.child.ended().await;
            sleep(GRACE).await;
        });
        loop {
            let chunk = tokio::select! {
                biased;
                () = &mut overdue => break,
                chunk = read(&end) => chunk,
            };
            let Some(chunk) = chunk else { return };
            self.publish(data_event(name, &chunk)).await;
        }
        let mut left = LARGEST_PIPE;
        while left > 0
            && let Ok(Some(chunk)) = read_now(&end)
        {
            left = left.saturating_sub(chunk.len());
            self.publish(data_event(name, &chunk)).await;
        }
        // A descendant in the background would die of a closed pipe. A terminal hangs up, as usual.
        if self.terminal.is_none() {
            tokio::spawn(async move { while read(&end).await.is_some() {} });
        }
    }

    /// Waits for room at every subscriber that is still connected, which is what slows a fast process down.
    async fn publish(&self, frame: Bytes) {
        let subscribers = lock(&self.subscribers).clone();
        for subscriber in subscribers {
            let _ = subscriber.send(Ok(frame.clone())).await;
        }
    }
}

/// gVisor has no such count. There the whole sandbox ends, and the server says why.
fn out_of_memory_kills() -> Option<u64> {
    let counters = std::fs::read_to_string("/proc/vmstat").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

fn read_now(end: &End) -> io::Result<Option<Vec<u8>>> {
    let mut chunk = Vec::with_capacity(CHUNK);
    Ok((rustix::io::read(end, spare_capacity(&mut chunk))? > 0).then_some(chunk))
}

/// The next output, if there is any more. A terminal ends with an error.
async fn read(end: &End) -> Option<Vec<u8>> {
    tokio::task::yield_now().await;
    end.async_io(Interest::READABLE, |_| read_now(end)).await.ok()?
}

fn data_event(name: &str, chunk: &[u8]) -> Bytes {
    connect::flagged(0, &format!(r#"{{"event":{{"data":{{"{name}":"{}"}}}}}}"#, STANDARD.encode(chunk)))
}

fn end_event(status: Option<WaitStatus>) -> Value {
    let code = status.and_then(WaitStatus::exit_status);
    let text = match (code, status.and_then(WaitStatus::terminating_signal)) {
        (Some(code), _) => format!("exit status {code}"),
        (_, Some(9)) => KILLED.into(),
        (_, Some(15)) => "signal: terminated".into(),
        (_, signal) => format!("signal: {}", signal.unwrap_or_default()),
    };
    let mut event = json!({"exitCode": code.unwrap_or(-1), "exited": code.is_some(), "status": text});
    if code != Some(0) {
        event["error"] = text.into();
    }
    event
}
