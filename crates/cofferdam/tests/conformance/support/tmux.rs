//! Programs that draw a whole screen, each in a tmux session.

use std::time::{Duration, Instant};

use super::{Case, Finish, PATIENCE, Ran};

pub struct Tmux<'a> {
    case: &'a Case,
    name: &'a str,
}

impl<'a> Tmux<'a> {
    /// The screen stays when the script has ended.
    pub fn start(case: &'a Case, name: &'a str, script: &str) -> Self {
        let (session, script) = (Self { case, name }, format!("{script}; echo status $?; read line"));
        session.order(&["new-session", "-d", "-x", "110", "-y", "30", "sh", "-c", &script]).succeeds();
        session
    }

    fn order(&self, words: &[&str]) -> Ran {
        self.case.command(&[], "tmux").arg("-uS").arg(self.case.top.join(self.name)).args(words).finish()
    }

    /// Text, or a key's name such as `Enter`.
    pub fn press(&self, keys: &str) {
        self.order(&["send-keys", keys]).succeeds();
    }

    /// Waits for `text`, and returns the screen.
    #[track_caller]
    pub fn expect(&self, text: &str) -> String {
        let deadline = Instant::now() + PATIENCE / 3;
        loop {
            let screen = self.order(&["capture-pane", "-pJ"]).succeeds().out;
            if screen.contains(text) {
                return screen;
            }
            assert!(Instant::now() < deadline, "expected {text:?} on the screen:\n{screen}");
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.order(&["kill-server"]);
    }
}
