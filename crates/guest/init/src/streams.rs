//! The command's standard streams. They are made here, so the command never holds a descriptor of the caller's.

use std::io;
use std::os::fd::OwnedFd;

use cofferdam_wire::init::{Stream, Streams, Terminal, WindowSize};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{InputModes, LocalModes, OptionalActions, OutputModes, Winsize, tcgetattr, tcsetattr};

pub(crate) struct Opened {
    /// Input, output and error.
    pub inside: [OwnedFd; 3],
    /// The host's ends, in the order that `Event::Ready` gives.
    pub outside: Vec<OwnedFd>,
    /// The inner side of the terminal.
    pub terminal: Option<OwnedFd>,
}

pub(crate) fn open(streams: &Streams) -> io::Result<Opened> {
    let (outer, terminal) =
        streams.terminal.map(|wanted| open_terminal(wanted, streams.input)).transpose()?.unzip();
    let mut outside: Vec<_> = outer.into_iter().collect();
    let mut connect = |stream, is_input| match stream {
        Stream::Terminal => terminal.as_ref().ok_or(io::ErrorKind::InvalidInput)?.try_clone(),
        Stream::Pipe => {
            let (reader, writer) = io::pipe()?;
            let (inner, outer) =
                if is_input { (reader.into(), writer.into()) } else { (writer.into(), reader.into()) };
            outside.push(outer);
            Ok(inner)
        }
    };
    let input = connect(streams.input, true)?;
    let output = connect(streams.output, false)?;
    let error = streams.error.map_or_else(|| output.try_clone(), |stream| connect(stream, false))?;
    Ok(Opened { inside: [input, output, error], outside, terminal })
}

fn open_terminal(wanted: Terminal, input: Stream) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let outer = openpt(flags)?;
    unlockpt(&outer)?;
    // By name, since gVisor has no TIOCGPTPEER.
    let inner = rustix::fs::open(ptsname(&outer, Vec::new())?, flags.into(), rustix::fs::Mode::empty())?;
    let mut modes = tcgetattr(&inner)?;
    modes.input_modes |= InputModes::IUTF8;
    if !wanted.interactive {
        // With other input no key comes until the command turns off the echo, as for a password, or the editing of lines.
        modes.local_modes.set(LocalModes::ECHO, input == Stream::Pipe);
        modes.output_modes -= OutputModes::OPOST;
    }
    tcsetattr(&inner, OptionalActions::Now, &modes)?;
    resize(&inner, wanted.size)?;
    Ok((outer, inner))
}

pub(crate) fn resize_running(terminal: &OwnedFd, size: WindowSize, leader: Pid) {
    let _ = resize(terminal, size);
    // Linux has sent this already, but gVisor has not. Only the terminal's own session may ask for its foreground.
    let _ = kill_process_group(rustix::termios::tcgetpgrp(terminal).unwrap_or(leader), Signal::WINCH);
}

fn resize(terminal: &OwnedFd, size: WindowSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}
