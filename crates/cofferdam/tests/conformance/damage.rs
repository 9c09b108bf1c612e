//! State files that are empty or hold rubbish, as after a crash or a bad disk.

use crate::released::in_released_state;
use crate::support::{Case, eventually};

crate::cases![
    each_damaged_file_is_named_with_a_way_out[Container, RootCaller],
    a_running_sandbox_mends_its_record[Container],
    a_sandbox_with_no_record_can_be_removed[Container],
    a_salvage_never_replaces_whole_work_in_silence[Shell],
];

fn each_damaged_file_is_named_with_a_way_out(case: &Case) {
    let rows = [
        ("sandboxes/e4*/record.json", "diff e410e8f27d29", "rm --force e410e8f27d29"),
        ("sandboxes/e4*/review/ledger.json", "diff box", "delete that file"),
        ("sandboxes/e4*/review/manifest.json", "apply box", "delete that file"),
        ("sandboxes/e4*/snapshots/first/manifest.json", "rollback box first", "--salvage"),
        ("images/format", "image ls", "delete that file"),
        ("images/names/*", "image ls", "delete that file"),
        ("images/trees/*/image.json", "image ls", "image rm tiny"),
        ("kernels/index.json", "kernel ls", "delete that directory"),
        ("advisories/list.json", "doctor", "--update"),
        ("taint/1.json", "doctor", "--clear-taint"),
        ("logs/.retention.json", "log keep", "--age"),
        ("server/server.db", "key ls", "move it aside"),
    ];
    for (file, words, way_out) in rows {
        for content in ["", r"\377{rubbish"] {
            // To SQLite, an empty file is a new database.
            if (file, content) != ("server/server.db", "") {
                let script = format!(
                    "rm /mnt/state/taint/*; printf '{content}' > $(echo /mnt/state/{file}); $CD {words} 2>&1 || true"
                );
                let ran = in_released_state(case, &script).succeeds();
                assert!(ran.out.contains(way_out), "{file}: {ran:#?}");
            }
        }
    }
}

fn a_running_sandbox_mends_its_record(case: &Case) {
    let id = case.create("--workspace-mode review");
    case.exec("box", "echo work > file").succeeds();
    case.host(&format!(": > {}/sandboxes/{id}/record.json", case.state().display())).succeeds();
    case.order(&format!("apply {id}")).prints("applied 1 change");
    case.order("rm box").succeeds();
}

fn a_sandbox_with_no_record_can_be_removed(case: &Case) {
    let id = case.create("--workspace-mode review");
    case.exec("box", "echo work > file").succeeds();
    let folder = case.state().join("sandboxes").join(&id);
    // So that it cannot mend the record.
    let warden = case.inspect("box")["pid"].take();
    case.host(&format!("kill -STOP {warden}; : > {}/record.json", folder.display())).succeeds();
    case.order("ls").says("record.json").says("rm --force");
    case.order(&format!("rm {id}")).exits(125).says("rm --force");
    case.order(&format!("rm --force {id}")).succeeds();
    eventually("the warden to end", || case.processes().is_empty().then_some(()));
    assert!(!folder.exists());
}

fn a_salvage_never_replaces_whole_work_in_silence(case: &Case) {
    let id = case.create("--workspace-mode review");
    case.exec("box", "for n in $(seq 100); do echo $n > file$n; done").succeeds();
    case.order("snapshot create box cut --files-only").succeeds();
    let files = case.state().join(format!("sandboxes/{id}/snapshots/cut/files"));
    case.host(&format!("truncate -s $(($(stat -c %s {0}) / 2)) {0}", files.display())).succeeds();
    case.order("rollback box cut --salvage").exits(125).says("unapplied changes").says("cofferdam fork");
    case.order("apply box").prints("applied 100 changes");
    // What the host would make of half a guest's disk cannot be told.
    if !case.tier.is_microvm() {
        case.exec("box", "echo private > ~/note").succeeds();
        case.order("rollback box cut --salvage").succeeds().says("before-salvage-1");
        case.host("$CD rollback box before-salvage-1; $CD exec box sh -c 'cat ~/note'").prints("private");
        case.host(&format!("truncate -s 3 {}", files.display())).succeeds();
        case.order("rollback box cut --salvage").exits(125);
        case.exec("box", "cat ~/note").prints("private");
    }
}
