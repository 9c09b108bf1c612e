//! `cofferdam agent`: `run`, with an agent's profile, the project's toolchains and a lasting home.

use std::ffi::OsString;
use std::io::{IsTerminal, stderr, stdin};
use std::path::Path;

use clap::Args;
use cofferdam_blueprint::Spec;
use cofferdam_blueprint::installation::trusted_path;
use cofferdam_blueprint::transplant::for_image;
use cofferdam_options::print;
use cofferdam_options::profiles::Written;
use cofferdam_policy::{OnDeny, Policy, PolicyPath, UpstreamProxy, Variable};
use cofferdam_state::digest;
use cofferdam_state::homes::Home;
use cofferdam_state::logins::LoginFile;
use cofferdam_supervisor::{Outcome, Oversight};
use cofferdam_tree::{Form, Request};
use cofferdam_wire::{Failure, Result, Step};

use crate::Status;
use crate::run::{LaunchOptions, supervise};

const MAX_NAMES: usize = 5;

#[derive(Args)]
#[command(mut_arg("home", |argument| argument.help("Keep the sandbox's home under this name [default: one for each agent and workspace]")))]
#[command(mut_arg("on_deny", |argument| argument.help("What a connection that no rule allows gets: refuse, or ask in `cofferdam watch` [default: ask on a terminal]")))]
pub struct Arguments {
    /// The agent's profile, such as claude, codex, gemini or opencode
    #[arg(value_name = "NAME")]
    agent: String,
    /// For the agent
    #[arg(value_name = "ARGS", trailing_var_arg = true)]
    arguments: Vec<OsString>,
    /// Add no toolchain for the project's files
    #[arg(long)]
    no_toolchains: bool,
    #[command(flatten)]
    launch: LaunchOptions,
}

/// The project's name is there for people, and the digest tells it from others of that name.
fn home_name(agent: &str, workspace: &Path) -> String {
    let project = workspace
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    format!("{agent:.20}-{project:.24}-{}", digest(format!("{agent} {workspace:?}").as_bytes(), 8))
}

/// An image may have an agent that the host does not.
fn program(agent: &Written, name: &str, spec: &Spec) -> Result<OsString> {
    let found = agent.find(name, &cofferdam_blueprint::untrusted(&spec.policy, spec.workspace.as_deref()));
    let cause = format!("`{name}` is not on your PATH, outside the directories that sandboxes have written");
    let missing = || {
        Failure::new(format_args!("start {}", agent.about.description), cause)
            .remedy("install it as its makers say")
    };
    found.map(Into::into).or_else(|| spec.policy.image.as_ref().map(|_| name.into())).ok_or_else(missing)
}

/// Shows an agent that is installed with the host's system, which an image does not have.
fn bring_into(image: &cofferdam_image::Image, program: &Path, Spec { policy, workspace, .. }: &mut Spec) {
    let path = trusted_path(&cofferdam_blueprint::untrusted(policy, workspace.as_deref()));
    let needed = for_image(program, &path, image);
    // Debian's loader does not look where Fedora and SUSE have their libraries.
    if needed.iter().any(|path| path.parent() == Some("/usr/lib64".as_ref())) {
        policy
            .env
            .set
            .insert(0, Variable { name: "LD_LIBRARY_PATH".into(), value: Some("/usr/lib64".into()) });
    }
    policy.files.read.extend(needed.into_iter().map(PolicyPath));
}

fn has_credential(agent: &Written, Policy { network, home, .. }: &Policy) -> bool {
    let has_key =
        agent.about.keys.iter().any(|key| network.secrets.iter().any(|secret| secret.name == key.name));
    has_key || {
        let home = Home::list().into_iter().flatten().find(|known| Some(&known.name) == home.name.as_ref());
        network.logins.iter().any(|login| LoginFile::new(login, home.as_ref()).access_token().is_some())
    }
}

pub fn run(Arguments { agent, arguments, no_toolchains, mut launch }: Arguments) -> Status {
    let agent = Written::read(&agent)?;
    let Some((name, fixed)) = agent.about.command.split_first() else {
        let failure = Failure::new(format_args!("start {}", agent.name), "that profile is no agent's");
        return Err(failure.remedy("add it with --profile; `cofferdam profile ls` lists the agents").into());
    };
    let workspace =
        launch.workspace.as_deref().unwrap_or(".".as_ref()).canonicalize().step("find the workspace")?;
    let is_used = |profile: &Written| profile.about.markers.iter().any(|name| workspace.join(name).exists());
    let toolchains: Vec<_> = crate::profile::all()
        .into_iter()
        .filter(|profile| !no_toolchains && is_used(profile))
        .map(|profile| profile.name)
        .collect();
    launch.options.profile.insert(0, agent.name.clone());
    launch.options.profile.extend(toolchains.iter().cloned());
    let is_attended = stdin().is_terminal() && stderr().is_terminal();
    launch.options.on_deny = launch.options.on_deny.or(is_attended.then_some(OnDeny::Ask));

    let quiet = launch.quiet;
    let mut spec = launch.into_spec(Vec::new())?;
    let program = program(&agent, name, &spec)?;
    if let Some(image) = crate::provide::image(&spec.policy)?.filter(|_| Path::new(&program).is_absolute()) {
        bring_into(&image, program.as_ref(), &mut spec);
    }
    spec.command = [program].into_iter().chain(fixed.iter().map(Into::into)).chain(arguments).collect();
    spec.policy.home.name.get_or_insert_with(|| home_name(&agent.name, &workspace));
    // The agent would have used it outside.
    let has_proxy = ["https_proxy", "HTTPS_PROXY"]
        .iter()
        .any(|name| std::env::var_os(name).is_some_and(|url| !url.is_empty()));
    spec.policy.network.upstream_proxy =
        spec.policy.network.upstream_proxy.or(has_proxy.then_some(UpstreamProxy::FromEnvironment));
    if !quiet && !toolchains.is_empty() {
        print::note(format_args!("toolchains for this project: {}", toolchains.join(", ")));
    }
    if let Some(key) = agent.about.keys.first().filter(|_| !quiet && !has_credential(&agent, &spec.policy)) {
        print::note(format_args!(
            "{} has no key and no login; set {}, or log in as it asks",
            agent.about.description, key.name
        ));
    }
    let last_word = |outcome: &Outcome| {
        changes(&outcome.id, &workspace).unwrap_or_else(|failure| Some(failure.to_string()))
    };
    Ok(supervise(spec, Oversight::default(), quiet, last_word)?.status)
}

/// A line about what the sandbox did to the directories that it wrote, if anything.
fn changes(id: &str, workspace: &Path) -> Result<Option<String>> {
    let (mut names, mut has_others) = (Vec::new(), false);
    for journal in cofferdam_state::undo::of_sandbox(id, workspace)? {
        let shown = journal.diff(Request { paths: Vec::new(), form: Form::List, shows_ignored: false })?;
        has_others |= !shown.changes.is_empty() || !shown.ignored.is_empty();
        let files = shown
            .changes
            .iter()
            .filter(|change| !change.is_ignored && change.path.iter().all(|name| name != ".git"));
        names.extend(
            files
                .filter(|change| !journal.held.top.join(&change.path).is_dir())
                .map(|change| crate::review::shown(&change.path)),
        );
    }
    let what = match names.len() {
        0 if !has_others => return Ok(None),
        0 => "only what git keeps or ignores".into(),
        1..=MAX_NAMES => names.join(", "),
        count => format!("{} and {} more", names[..MAX_NAMES].join(", "), count - MAX_NAMES),
    };
    Ok(Some(format!("changed {what}; `cofferdam diff` shows that, and `cofferdam undo` takes it back")))
}
