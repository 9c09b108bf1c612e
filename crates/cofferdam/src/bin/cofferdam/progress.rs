//! A progress bar. It is drawn on standard error, and only if that is a terminal.

use cofferdam_image::Progress;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub struct Bar(ProgressBar);

impl Bar {
    pub fn new() -> Self {
        Self(ProgressBar::no_length().with_finish(ProgressFinish::AndClear))
    }

    pub fn set(&self, bytes: u64) {
        self.0.set_position(bytes);
    }
}

impl Progress for Bar {
    fn begin(&self, label: &str, bytes: Option<u64>) {
        let template = match bytes {
            Some(_) => "{msg} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec}",
            None => "{msg} {bytes} {bytes_per_sec}",
        };
        if let Ok(style) = ProgressStyle::with_template(template) {
            self.0.set_style(style.progress_chars("=> "));
        }
        self.0.update(|state| {
            state.set_pos(0);
            state.set_len(bytes.unwrap_or(u64::MAX));
        });
        self.0.set_message(label.to_owned());
        self.0.reset();
    }

    fn advance(&self, bytes: u64) {
        self.0.inc(bytes);
    }

    fn note(&self, line: &str) {
        self.0.suspend(|| cofferdam_options::print::note(line));
    }
}
