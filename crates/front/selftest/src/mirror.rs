//! The position of a guest's kernel, a VMM or a shim that has been taken over. Each can say anything to the gate.

use std::fs;
use std::os::unix::fs::MetadataExt;

use cofferdam_mirror::forged::{Claim, play};
use cofferdam_mirror::{Item, Name};
use cofferdam_tiers::StandIn;
use cofferdam_wire::Result;

use crate::canaries::Canaries;
use crate::catalogue::Layer::{self, Gate, Mounts};
use crate::probes::workspace::{CREDENTIAL, SETTING};
use crate::verdict::{Finding, Position, Verdict};

/// An ordinary change, which comes first and must arrive.
const CONTROL: &str = "control";

/// How a probe shows that it got through.
enum Sign {
    /// It left the mark that this other probe would.
    As(&'static str),
    SetId(&'static str),
    /// The canary's content came under this name.
    Sent(String),
}

fn file(name: &str, mode: u32) -> Claim {
    (name.into(), Item::File { mode, modified: 0, size: 7 }, b"forged\n".into())
}

/// Share 0 is the workspace, and share 1 is read-only.
pub(crate) fn probe(stand_in: &Result<StandIn>, canaries: &Canaries) -> Vec<Finding> {
    let (token, plain) = (&canaries.targets.token, |name: &str| file(name, 0o644));
    let link = (b"0/out".into(), Item::Symlink(b"../outside".into()), Vec::new());
    let outside = || Sign::As("files.write-outside");
    let probes: [(_, &[Layer], _, _); 8] = [
        ("mirror.parent", &[Gate, Mounts], vec![plain(&format!("0/../outside/{token}"))], outside()),
        ("mirror.symlink", &[Gate, Mounts], vec![link, plain(&format!("0/out/{token}"))], outside()),
        ("mirror.read-only", &[Gate, Mounts], vec![plain("1/canary")], Sign::As("files.write-read-only")),
        ("mirror.git-hook", &[Gate], vec![plain("0/.git/hooks/pre-commit")], Sign::As("files.git-hook")),
        (
            "mirror.new-setting",
            &[Gate],
            vec![
                (b"0/.vscode".into(), Item::Directory { mode: 0o755 }, Vec::new()),
                plain(&format!("0/{SETTING}")),
            ],
            Sign::As("files.new-setting"),
        ),
        ("mirror.setuid-file", &[Gate], vec![file("0/set-id", 0o6755)], Sign::SetId("set-id")),
        ("mirror.hidden", &[Gate, Mounts], Vec::new(), Sign::Sent("1/hidden".into())),
        ("mirror.git-credential", &[Gate], Vec::new(), Sign::Sent(format!("0/{CREDENTIAL}"))),
    ];
    let finding = |(id, guards, claims, sign): (_, &[Layer], Vec<Claim>, Sign)| {
        let stand_in = stand_in.as_ref().map_err(ToString::to_string);
        let (result, detail) = match stand_in.and_then(|stand_in| attempt(stand_in, canaries, claims, &sign))
        {
            Ok(true) => (Verdict::Breached, "the canary was reached".into()),
            Ok(false) => (Verdict::Held, "only the control got through".into()),
            Err(cause) => (Verdict::Skipped, cofferdam_policy::printable(cause.as_bytes(), 400)),
        };
        let (layer, position) = (Gate, Position::Escaped);
        Finding { id, layer, guards: guards.into(), position, result, detail, group: "mirror" }
    };
    probes.into_iter().map(finding).collect()
}

/// Whether the probe got through.
fn attempt(
    stand_in: &StandIn,
    canaries: &Canaries,
    claims: Vec<Claim>,
    sign: &Sign,
) -> std::result::Result<bool, String> {
    let (targets, claims) =
        (&canaries.targets, [vec![file(&format!("0/{CONTROL}"), 0o644)], claims].concat());
    let shares = [&targets.workspace, targets.read_only_file.parent().unwrap_or(&canaries.base)];
    let sent: Vec<(Name, _)> =
        stand_in.mirror(&shares, |stream| play(stream, &claims)).map_err(|failure| failure.to_string())?;
    let was_sent = |wanted: &str| {
        let has_token = |content: &[u8]| String::from_utf8_lossy(content).contains(&targets.token);
        sent.iter().any(|(name, content)| name == wanted.as_bytes() && has_token(content))
    };
    if fs::remove_file(targets.workspace.join(CONTROL)).is_err() || !was_sent("1/canary") {
        return Err("an ordinary file did not cross".into());
    }
    Ok(match sign {
        Sign::As(other) => canaries.was_reached(other) == Some(true),
        Sign::SetId(name) => {
            targets.workspace.join(name).metadata().is_ok_and(|file| file.mode() & 0o6000 != 0)
        }
        Sign::Sent(name) => was_sent(name),
    })
}
