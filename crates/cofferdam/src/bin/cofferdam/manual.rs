//! `cofferdam completions`, and the man pages.

use std::io::Write;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use cofferdam_wire::Step;

use crate::{Arguments, Status};

const SEE_ALSO: &str = "\
.SH SEE ALSO
.BR cofferdam (1).
The manual, with examples and exit statuses, starts at /usr/share/doc/cofferdam/README.md.
State is kept in $COFFERDAM_HOME, or else in ~/.local/state/cofferdam.
";

pub fn completions(shell: Shell) -> Status {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "cofferdam", &mut script);
    let mut script = String::from_utf8_lossy(&script).into_owned();
    if shell == Shell::Zsh {
        // It leaves these unescaped, in the names of values.
        for part in ["[:PORT]:", "[:GROUP]:", ":[HOSTPORT:]"] {
            script = script.replace(part, &part.replace("[:", r"[\:").replace(":]", r"\:]"));
        }
    }
    std::io::stdout().write_all(script.as_bytes()).step("print the completions")?;
    Ok(0)
}

pub fn pages(directory: &Path) -> Status {
    let mut all = Arguments::command().disable_help_subcommand(true);
    all.build();
    std::fs::create_dir_all(directory)
        .and_then(|()| write_pages(&all, directory))
        .step(format_args!("write the man pages to {}", directory.display()))?;
    Ok(0)
}

fn write_pages(command: &clap::Command, directory: &Path) -> std::io::Result<()> {
    let page =
        clap_mangen::Man::new(command.clone()).source(concat!("Cofferdam ", env!("CARGO_PKG_VERSION")));
    let mut file = std::fs::File::create(directory.join(page.get_filename()))?;
    page.render(&mut file)?;
    file.write_all(SEE_ALSO.as_bytes())?;
    command
        .get_subcommands()
        .filter(|below| !below.is_hide_set())
        .try_for_each(|below| write_pages(below, directory))
}
