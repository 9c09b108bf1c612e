//! Hands `serve`, `key`, `gateway` and `controller` over to the binary `cofferdam-server`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use cofferdam_blueprint::Program;

use crate::Status;

pub fn hand_over() -> Status {
    let server = Program::own()?.server();
    let error = Command::new(&server).args(std::env::args_os().skip(1)).exec();
    Err(Program::no_server(&server, &error).into())
}
