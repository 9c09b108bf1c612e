//! Several commands on one sandbox at once.

use crate::support::{Case, Finish, eventually};

crate::cases![rm_waits_for_an_apply[Shell], removals_may_race[Container], rm_says_what_it_loses[Shell]];

fn rm_waits_for_an_apply(case: &Case) {
    case.create("--workspace-mode review");
    case.exec("box", "for n in $(seq 1000); do echo $n > file$n; done").succeeds();
    let apply = case.command(&[], &case.binary).args(["apply", "box"]).spawn().unwrap();
    eventually("the first file", || case.has("file1").then_some(()));
    case.order("rm box").succeeds();
    assert_eq!(case.workspace.read_dir().unwrap().count(), 1000);
    apply.finish().prints("applied 1000 changes");
}

fn removals_may_race(case: &Case) {
    for _ in 0..12 {
        case.create("--workspace-mode none");
        let start = |words: &str| case.command(&[], &case.binary).args(words.split(' ')).spawn().unwrap();
        let [exec, first, second] = ["exec box true", "rm box", "rm box"].map(start).map(Finish::finish);
        assert!(first.status == 0 || second.status == 0, "{first:?} {second:?}");
        for ran in [first, second].into_iter().filter(|ran| ran.status != 0) {
            ran.says("there is none");
        }
        exec.never_says("older release");
        case.order("ls -q").prints("");
    }
}

fn rm_says_what_it_loses(case: &Case) {
    case.create("--workspace-mode review");
    case.host("$CD exec box touch lost; $CD rm --force box").succeeds().says("changes that were not applied");
    // Only its guest could tell what a microVM's disk has.
    if case.tier.is_microvm() {
        return;
    }
    case.create("--workspace-mode review");
    case.host("$CD exec box touch kept; $CD apply box; $CD rm --force box")
        .succeeds()
        .never_says("not applied");
}
