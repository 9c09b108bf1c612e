//! A state directory on a small disk of its own, which the cases fill.

use crate::support::{Case, Finish, Ran};

crate::cases![
    work_gets_out_of_a_running_sandbox[Shell, Privilege],
    work_gets_out_of_a_stopped_sandbox[Shell, Privilege],
    what_changed_since_the_diff_stays_behind[Container, Privilege],
    what_cannot_be_done_names_the_disk[Shell, Privilege],
];

/// In the script, `fill` takes all the room that is left.
#[track_caller]
fn on_small_disk(case: &Case, script: &str) -> Ran {
    let arrange = format!(
        r#"mkdir ../disk; mount -t tmpfs -o size=64m tmpfs ../disk
        for part in sandboxes logs; do install -d -m 700 -o {0} -g {0} ../disk/$part; mount --bind ../disk/$part {1}/$part; done
        exec "$@""#,
        case.uid,
        case.state().display()
    );
    case.host("umask 077; mkdir -p ~/.local/state/cofferdam/sandboxes ~/.local/state/cofferdam/logs")
        .succeeds();
    let start =
        "trap '$CD rm --force box 2>&-' EXIT; fill() { ! head -c 70000000 /dev/zero >> ../disk/filler 2>&-; }
        $CREATE --name box --workspace-mode review --disk 32m > /dev/null";
    let mut command = case.command(&["unshare", "--mount", "sh", "-ec", &arrange, "sh"], "sh");
    command.args(["-ec", &format!("{start}\n{script}")]).finish()
}

const WORK: &str =
    "$CD exec box sh -c 'echo work > small; head -c 3000000 /dev/urandom > large; md5sum large > sum; sync'";
const GET_OUT: &str =
    "$CD diff box --stat | tail -n 1; $CD diff box | grep -x +work; $CD apply box; cat small; md5sum -c sum";
const GOT_OUT: &str =
    " 3 files changed, 2 insertions(+), 0 deletions(-)\n+work\napplied 3 changes\nwork\nlarge: OK";

fn work_gets_out_of_a_running_sandbox(case: &Case) {
    on_small_disk(case, &format!("{WORK}; fill; $CD cp box:small ../copied; {GET_OUT}")).prints(GOT_OUT);
    assert_eq!(case.read("../copied"), "work\n");
}

fn work_gets_out_of_a_stopped_sandbox(case: &Case) {
    on_small_disk(case, &format!("{WORK}; $CD stop box; fill; export TMPDIR=$PWD/../disk; {GET_OUT}"))
        .prints(GOT_OUT);
}

fn what_changed_since_the_diff_stays_behind(case: &Case) {
    let script = "$CD exec box sh -c 'echo seen > file'; fill; $CD diff box > /dev/null
        $CD exec box sh -c 'echo swap 1<> file'; $CD diff box --stat > /dev/null; ! $CD apply box; ls
        $CD diff box > /dev/null; $CD diff box file > /dev/null; $CD apply box; cat file";
    on_small_disk(case, script).prints("applied 1 change\nswap").says("the state directory was full");
}

fn what_cannot_be_done_names_the_disk(case: &Case) {
    let script = "$CD exec box sh -c 'head -c 3000000 /dev/urandom > large'; $CD snapshot create box first --files-only; fill
        for words in 'snapshot create box second' 'rollback box first' 'fork box --snapshot first'; do
            $CD $words 2>&1 | grep 'free space on the disk of the state directory' | grep -vc kernel || $CD $words
        done
        $CD apply box; wc -c < large";
    on_small_disk(case, script).prints("1\n1\n1\napplied 1 change\n3000000");
}
