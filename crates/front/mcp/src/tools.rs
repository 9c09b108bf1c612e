//! The tools. Each is the type of its arguments, whose comments are what the agent reads.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use cofferdam_state::Depth;
use cofferdam_supervisor::{Exec, Handle, Output};
use cofferdam_tree::{Form, Request};
use cofferdam_wire::Failure;
use cofferdam_wire::Step;
use rmcp::model::ToolAnnotations;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::text::{MAX_BYTES, Start, harmless, shorten};

const USUAL_SECONDS: u32 = 120;
const MAX_SECONDS: u32 = 3600;
/// Of each stream, before it is shortened.
const MAX_CAPTURED_BYTES: usize = 4 << 20;
const MAX_SNAPSHOTS: usize = 32;

/// Why a call failed, for the agent.
pub(crate) struct Fault(pub String);

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self(failure.to_string())
    }
}

type Answer = Result<String, Fault>;

pub(crate) struct Tool {
    pub name: &'static str,
    pub describe: fn() -> rmcp::model::Tool,
    pub call: fn(&Handle, Value) -> Answer,
}

trait Arguments: DeserializeOwned + JsonSchema + 'static {
    const NAME: &'static str;
    const ONLY_READS: bool = false;

    fn call(self, sandbox: &Handle) -> Answer;
}

const fn tool<A: Arguments>() -> Tool {
    Tool {
        name: A::NAME,
        describe: || {
            let mut schema = schemars::schema_for!(A);
            let description = schema
                .remove("description")
                .and_then(|text| Some(text.as_str()?.to_owned()))
                .unwrap_or_default();
            schema.remove("title");
            schema.ensure_object().entry("properties").or_insert_with(|| serde_json::json!({}));
            rmcp::model::Tool::new(A::NAME, description, schema.ensure_object().clone())
                .annotate(ToolAnnotations::new().read_only(A::ONLY_READS))
        },
        call: |sandbox, arguments| {
            serde_json::from_value::<A>(arguments)
                .map_err(|error| {
                    Fault(format!("the arguments are not valid: {}", shorten(error.to_string().as_bytes())))
                })?
                .call(sandbox)
        },
    }
}

pub(crate) static ALL: [Tool; 7] = [
    tool::<RunCommand>(),
    tool::<ReadFile>(),
    tool::<WriteFile>(),
    tool::<Snapshot>(),
    tool::<ListSnapshots>(),
    tool::<Rollback>(),
    tool::<Diff>(),
];

/// A policy may also forbid a bash that is there.
const IN_BEST_SHELL: &str = r#"bash -c : 2> /dev/null && exec bash -c "$1"; exec sh -c "$1""#;

/// Files are read and written by commands, which so have the sandbox's rights and are in its log.
fn shell(script: &str, words: &[&str], seconds: u32) -> Exec {
    let arguments = ["sh", "-c", script, "sh"].iter().chain(words).map(Into::into).collect();
    Exec { arguments, timeout: Some(Duration::from_secs(seconds.into())), ..Exec::default() }
}

/// For a script whose `$1` is a path, which may start with `~`.
fn on_file(script: &str, words: &[&str]) -> Exec {
    shell(
        &format!(r#"case $1 in "~" | "~/"*) file=$HOME${{1#?}} ;; *) file=$1 ;; esac; {script}"#),
        words,
        USUAL_SECONDS,
    )
}

/// With what Cofferdam has to say, such as what it refused and why.
fn report(Output { finished, stdout, stderr, is_truncated }: &Output) -> String {
    let streams = [("stdout", stdout), ("stderr", stderr)].into_iter().filter(|(_, bytes)| !bytes.is_empty());
    let mut text = format!("exit status {}", finished.status);
    text.extend(finished.lines.iter().take(20).map(|line| format!("\ncofferdam: {line}")));
    text.extend(is_truncated.then_some("\ncofferdam: output past 4 MiB was dropped; send it to a file"));
    text.extend(streams.map(|(name, bytes)| format!("\n--- {name}\n{}", shorten(bytes))));
    text
}

fn succeeded(output: Output) -> Result<Output, Fault> {
    let lines = output.finished.lines.iter().take(20).map(|line| format!("cofferdam: {line}\n"));
    let causes: String = [shorten(&output.stderr)].into_iter().chain(lines).collect();
    if output.finished.status == 0 && output.stderr.is_empty() {
        Ok(output)
    } else {
        Err(Fault(format!("it failed: {causes}")))
    }
}

/// Run a shell command and wait for it. Long output loses its middle. What it starts with `&` goes on.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCommand {
    /// For `bash -c`, or `sh -c` where there is no bash.
    command: String,
    /// Where it starts. A `cd` does not outlast its call.
    directory: Option<String>,
    stdin: Option<String>,
    /// It is killed after this long: 120 by default, and at most 3600.
    timeout_seconds: Option<u32>,
}

impl Arguments for RunCommand {
    const NAME: &'static str = "run_command";

    fn call(self, sandbox: &Handle) -> Answer {
        let exec = shell(
            IN_BEST_SHELL,
            &[&self.command],
            self.timeout_seconds.unwrap_or(USUAL_SECONDS).clamp(1, MAX_SECONDS),
        );
        let exec = Exec { directory: self.directory.map(Into::into), ..exec };
        let output = sandbox.output(exec, self.stdin.unwrap_or_default().as_bytes(), MAX_CAPTURED_BYTES)?;
        if output.finished.status == 0 { Ok(report(&output)) } else { Err(Fault(report(&output))) }
    }
}

/// Read up to 32 KiB of a text file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    path: String,
    /// How many bytes to skip.
    #[serde(default)]
    offset: u32,
}

impl Arguments for ReadFile {
    const NAME: &'static str = "read_file";
    const ONLY_READS: bool = true;

    fn call(self, sandbox: &Handle) -> Answer {
        let (first, count) = ((u64::from(self.offset) + 1).to_string(), (MAX_BYTES + 1).to_string());
        let exec = on_file(r#"tail -c "+$2" < "$file" | head -c "$3""#, &[&self.path, &first, &count]);
        let mut bytes = succeeded(sandbox.output(exec, &[], MAX_BYTES + 1)?)?.stdout;
        let has_more = bytes.len() > MAX_BYTES;
        bytes.truncate(MAX_BYTES);
        let text = match str::from_utf8(&bytes) {
            Err(error) if has_more && error.error_len().is_none() => {
                str::from_utf8(&bytes[..error.valid_up_to()]).ok()
            }
            text => text.ok(),
        };
        // It is exact, since the agent may write it back.
        let text = text.filter(|text| !text.contains('\0')).ok_or_else(|| {
            Fault("it is not UTF-8 text from that offset on; use run_command, with `od` or `base64`".into())
        })?;
        let more =
            has_more.then(|| format!("\n[there is more from offset {}]", self.offset as usize + text.len()));
        Ok(format!("{text}{}", more.unwrap_or_default()))
    }
}

/// Create or replace a file, and make the directories above it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WriteFile {
    path: String,
    content: String,
}

impl Arguments for WriteFile {
    const NAME: &'static str = "write_file";

    fn call(self, sandbox: &Handle) -> Answer {
        // The file is touched only once all of its content has come.
        let script = r#"mkdir -p -- "$(dirname -- "$file")" && stage=$(mktemp) && trap 'rm -f "$stage"' EXIT &&
            cat > "$stage" && [ "$(wc -c < "$stage")" -eq "$2" ] && cat "$stage" > "$file""#;
        let exec = on_file(script, &[&self.path, &self.content.len().to_string()]);
        succeeded(sandbox.output(exec, self.content.as_bytes(), MAX_BYTES)?)
            .map(|_| format!("wrote {} bytes", self.content.len()))
    }
}

/// Save all that the sandbox can write, to roll back to later.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Snapshot {
    /// Letters, digits, `.`, `_` and `-`.
    name: String,
}

impl Arguments for Snapshot {
    const NAME: &'static str = "snapshot";

    fn call(self, sandbox: &Handle) -> Answer {
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = TURN.lock();
        if sandbox.snapshots().len() >= MAX_SNAPSHOTS {
            return Err(Fault(format!(
                "there may be {MAX_SNAPSHOTS} snapshots; the user can remove some with `cofferdam snapshot rm`"
            )));
        }
        sandbox.snapshot(&self.name, Depth::Whole)?;
        Ok(if sandbox.tier().has_own_kernel {
            "saved the files and the processes"
        } else {
            "saved the files, but no processes"
        }
        .into())
    }
}

/// List the snapshots, oldest first.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListSnapshots {}

impl Arguments for ListSnapshots {
    const NAME: &'static str = "list_snapshots";
    const ONLY_READS: bool = true;

    fn call(self, sandbox: &Handle) -> Answer {
        let names: Vec<_> = sandbox.snapshots().into_iter().map(|snapshot| snapshot.name).collect();
        Ok(if names.is_empty() { "there are none".into() } else { names.join("\n") })
    }
}

/// Return to a snapshot. All that came after it is lost, and running commands end.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Rollback {
    name: String,
}

impl Arguments for Rollback {
    const NAME: &'static str = "rollback";

    fn call(self, sandbox: &Handle) -> Answer {
        Ok(sandbox.roll_back_running(&self.name).map(|()| "rolled back".into())?)
    }
}

/// Show the changes to the workspace that the user has not applied, as a patch of up to 32 KiB.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Diff {
    /// Only these, relative to the workspace.
    #[serde(default)]
    paths: Vec<PathBuf>,
    /// A line for each file in place of the patch, which also says what will be held back.
    #[serde(default)]
    stat: bool,
}

impl Arguments for Diff {
    const NAME: &'static str = "diff";
    const ONLY_READS: bool = true;

    fn call(self, sandbox: &Handle) -> Answer {
        let mut start = Start::default();
        let form = if self.stat { Form::Stat } else { Form::Escaped };
        let mut diff = sandbox.diff(Request { paths: self.paths, form, shows_ignored: false }, false)?;
        diff.write(&mut start).step("show the changes")?;
        for (directory, counts) in diff.ignored.iter().filter(|_| !self.stat) {
            writeln!(start, "[not shown, since git ignores them: {counts} in {directory:?}]")
                .step("show the changes")?;
        }
        Ok(match start {
            Start { kept, .. } if kept.is_empty() => "there is nothing to show".into(),
            Start { kept, dropped: 0 } => harmless(&kept),
            Start { kept, dropped } => {
                format!("{}\n[{dropped} more bytes; name paths, or ask for stat]", harmless(&kept))
            }
        })
    }
}
