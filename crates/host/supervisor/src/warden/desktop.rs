//! A question as a desktop notification.

use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use cofferdam_blueprint::Program;

use crate::protocol::Answer;

const CHOICES: [(Answer, &str); 4] = [
    (Answer::No, "No"),
    (Answer::Once, "Once"),
    (Answer::For(Duration::from_hours(1)), "For an hour"),
    (Answer::Workspace, "Always here"),
];

/// `notify-send`, if there is a desktop.
pub(super) fn find(untrusted: &[PathBuf]) -> Option<Program> {
    ["DISPLAY", "WAYLAND_DISPLAY"].iter().find_map(std::env::var_os)?;
    Program::find("notify-send", untrusted)
}

/// Dropping it takes it off the screen.
pub(super) struct Notification(Child);

impl Notification {
    pub fn show(program: &Program, text: &str, time: Duration) -> Option<Self> {
        let mut command = Command::new(&program.path);
        command.args(["--app-name=Cofferdam", "--wait", &format!("--expire-time={}", time.as_millis())]);
        command
            .args(CHOICES.iter().enumerate().map(|(index, (_, label))| format!("--action={index}={label}")));
        command
            .args(["--", text])
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        // It closes the notification on SIGINT, which the warden has blocked.
        cofferdam_sys::process::start_as_job(&mut command, None);
        command.spawn().ok().map(Self)
    }

    /// `None` while it is on the screen. An error means that this desktop cannot ask.
    pub fn poll(&mut self) -> Option<Result<Option<Answer>, ()>> {
        let (status, mut choice) = (self.0.try_wait().ok()??, String::new());
        let _ = self.0.stdout.take().map(|out| out.take(16).read_to_string(&mut choice));
        let answer =
            choice.trim().parse().ok().and_then(|index: usize| CHOICES.get(index)).map(|(answer, _)| *answer);
        Some(if status.success() { Ok(answer) } else { Err(()) })
    }
}

impl Drop for Notification {
    fn drop(&mut self) {
        if matches!(self.0.try_wait(), Ok(None)) {
            let _ = rustix::process::kill_process(
                rustix::process::Pid::from_child(&self.0),
                rustix::process::Signal::INT,
            );
            std::thread::sleep(Duration::from_millis(20));
            let _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }
}
