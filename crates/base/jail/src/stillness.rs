//! Tells cheaply that no process of a jail has run, and so that none can have grown or started another.

use std::time::Duration;

use cofferdam_sys::process::cpu_time;
use rustix::process::Pid;

use crate::family::family_ids;

/// The CPU time of each process, which the kernel keeps to the nanosecond.
pub(crate) struct Stillness(Vec<(Pid, Duration)>);

impl Stillness {
    /// It can miss a process that starts or ends meanwhile, so check it with [`Self::covers`].
    pub fn note(first: Pid) -> Option<Self> {
        family_ids(first)
            .into_iter()
            .map(|pid| Some((pid, cpu_time(pid).ok()?)))
            .collect::<Option<_>>()
            .map(Self)
    }

    /// `processes` is how many the jail had at some time after [`Self::note`].
    pub fn covers(&self, processes: usize) -> bool {
        self.0.len() == processes
    }

    pub fn holds(&self) -> bool {
        self.0.iter().all(|(pid, time)| cpu_time(*pid).is_ok_and(|now| now == *time))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn the_briefest_run_of_any_descendant_ends_it() {
        let mut shell = Command::new("sh");
        shell.args(["-c", "cat; :"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = shell.spawn().unwrap();
        let (mut input, mut output) = (shell.stdin.take().unwrap(), shell.stdout.take().unwrap());
        let mut echo = move || input.write_all(b".").and_then(|()| output.read_exact(&mut [0])).unwrap();
        let pause = || std::thread::sleep(Duration::from_millis(20));
        echo();
        let mut notes =
            (0..500).filter_map(|_| Stillness::note(Pid::from_child(&shell))).inspect(|_| pause());
        let still = notes.find(Stillness::holds).unwrap();
        assert!(still.covers(2) && !still.covers(3));
        echo();
        assert!((0..500).inspect(|_| pause()).any(|_| !still.holds()));
        drop(echo);
        shell.wait().unwrap();
    }
}
