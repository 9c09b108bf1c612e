//! Hands `serve`, `key`, `gateway` and `controller` over to the binary `cofferdam-server`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use cofferdam_wire::Failure;

use crate::Status;

pub fn hand_over() -> Status {
    let server = cofferdam_blueprint::Program::own()?.server();
    let error = Command::new(&server).args(std::env::args_os().skip(1)).exec();
    let remedy = "in Cofferdam's source, run `cargo install --locked --path crates/server/server`";
    Err(Failure::new(format_args!("start {}, which has this command", server.display()), error)
        .remedy(remedy)
        .into())
}
