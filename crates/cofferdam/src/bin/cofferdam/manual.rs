//! `cofferdam completions`, and the man pages.

use std::io::Write;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use cofferdam_runtime::Step;

use crate::{Arguments, Status};

pub fn completions(shell: Shell) -> Status {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "cofferdam", &mut script);
    std::io::stdout().write_all(&script).step("print the completions")?;
    Ok(0)
}

pub fn pages(directory: &Path) -> Status {
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), directory))
        .step(format_args!("write the man pages to {}", directory.display()))?;
    Ok(0)
}
