//! What a sandbox sees of the host's files, and what it can change.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;

use crate::support::{Case, Finish};

crate::cases![
    the_workspace_is_writable_at_its_own_path[Shell],
    a_read_only_workspace_cannot_change[Live],
    without_a_workspace_nothing_is_shared,
    home_and_root_are_shared_only_by_name[Container],
    other_paths_need_read_or_write,
    the_system_is_read_only_and_curated [Container],
    private_directories_start_empty,
    a_shared_path_in_the_callers_home_is_in_the_sandboxs_too,
    hidden_paths_are_empty_and_stay_put[Live],
    a_link_in_the_workspace_leads_nowhere,
    a_planted_link_cannot_widen_a_share[Container],
    bad_paths_stop_the_launch[Container],
    odd_names_work[Linux],
    a_missing_command_names_the_flag [Container],
    the_hosts_sockets_are_out_of_reach [Container],
    roots_sandbox_leaves_no_set_id_file [Container, RootCaller],
    roots_sandbox_writes_as_the_directorys_owner [RootCaller],
    roots_sandbox_reads_the_system_as_nobody_special [Container, RootCaller],
];

fn the_workspace_is_writable_at_its_own_path(case: &Case) {
    case.host("echo old > kept; echo old > gone; mkdir sub; chmod 600 kept").succeeds();
    case.sh("", "pwd; echo new >> kept; rm gone; echo made > sub/made; ln -s kept link")
        .prints(case.workspace.to_str().unwrap());
    case.host("cat link sub/made; ls").prints("old\nnew\nmade\nkept\nlink\nsub");
    assert_eq!(case.workspace.join("sub/made").metadata().unwrap().uid(), case.uid);
    case.host("cd sub; $RUN --workspace .. cat made").prints("made");
    case.host("cd ..; $RUN --workspace project cat sub/made").prints("made");
}

fn a_read_only_workspace_cannot_change(case: &Case) {
    case.write("file", "old");
    case.sh("--workspace-mode read-only", "cat file").prints("old");
    for change in ["touch new", "echo new > file", "chmod 777 file", "mv file moved"] {
        case.sh("--workspace-mode read-only", change).fails().says("Read-only file system");
        case.sh("", change).succeeds();
    }
}

fn without_a_workspace_nothing_is_shared(case: &Case) {
    let script = format!("test -e {}", case.workspace.display());
    case.sh("--workspace-mode none", &script).exits(1);
    case.sh("", &script).succeeds();
    case.sh("--workspace-mode none", r#"test "$PWD" = "$HOME"; touch here"#).succeeds();
    assert!(!case.has("here"));
}

fn home_and_root_are_shared_only_by_name(case: &Case) {
    for directory in ["~", "/", "..", "/etc"] {
        case.host(&format!("cd {directory}; $RUN true")).exits(125).says("--workspace");
    }
    case.host("cd; $RUN --workspace ~ touch made; ls made").prints("made");
    case.host("cd /; $RUN --workspace-mode none true").succeeds();
}

fn other_paths_need_read_or_write(case: &Case) {
    case.write("../data/file", "data");
    case.sh("", "cat ../data/file").fails().says("No such file");
    case.sh("--read ../data", "cat ../data/file; test ! -e ../outside").prints("data");
    case.sh("--read ../data/file", "cat ../data/file").prints("data");
    for change in ["echo new > ../data/file", "chmod 600 ../data/file", "touch ../data/new"] {
        case.sh("--read ../data", change).fails().says("Read-only file system");
        case.sh("--write ../data", change).succeeds();
    }
    case.host("cat ../data/file; ls ../data").prints("new\nfile\nnew");
    case.write("vendor/lib/file", "");
    case.sh("--read vendor/lib", "touch vendor/new; touch vendor/lib/new").fails();
    case.host("ls vendor vendor/lib").prints("vendor:\nlib\nnew\n\nvendor/lib:\nfile");
}

fn the_system_is_read_only_and_curated(case: &Case) {
    for path in ["/usr/new", "/etc/new", "/new", "/dev/new"] {
        case.sh("", &format!("touch {path}")).fails().says("Read-only file system");
    }
    for path in ["/etc/shadow", "/etc/ssl/private", "/etc/machine-id", "/root", "/var/log"] {
        case.sh("", &format!("test ! -e {path}")).succeeds();
    }
    case.sh("", "cut -d: -f1 /etc/passwd; cat /proc/keys /proc/cmdline").prints("root\nsandbox\nnobody");
    case.sh("", "echo $(ls /dev)")
        .prints("fd full null ptmx pts random shm stderr stdin stdout tty urandom zero");
    case.sh("", "echo > /dev/null; chmod 666 /dev/null").fails();
}

fn private_directories_start_empty(case: &Case) {
    let script =
        r#"for d in /tmp /var/tmp /dev/shm "$HOME"; do ls -A $d; cp /bin/true $d/true; $d/true; done"#;
    for _ in 0..2 {
        case.sh("--workspace-mode none", script).prints("");
    }
}

fn a_shared_path_in_the_callers_home_is_in_the_sandboxs_too(case: &Case) {
    case.write("../home/.tool/real/version", "1.2");
    case.write("../home/.secret", "");
    case.host("ln -s .tool/real ~/.alias").succeeds();
    case.sh("--read ~/.tool", "cat ~/.tool/real/version; test ! -e ~/.secret").prints("1.2");
    case.sh("--read ~/.alias", "cat ~/.alias/version ../home/.alias/version").prints("1.21.2");
}

fn hidden_paths_are_empty_and_stay_put(case: &Case) {
    case.write(".env", "secret");
    case.write("config/keys/key", "secret");
    let (flags, look) = ("--hide .env --hide config/keys --hide absent", "cat .env; ls config/keys");
    case.sh("", look).prints("secretkey");
    case.sh(flags, look).prints("").says("--hide absent hides nothing");
    case.sh(flags, "grep -rs secret . /.pins || :").prints("");
    for change in ["echo x > .env", "rm .env", "touch config/keys/new", "mv config moved"] {
        case.sh(flags, change).fails();
    }
    case.host("cat .env; ls -A . config/keys").prints("secret.:\n.env\nconfig\n\nconfig/keys:\nkey");
}

fn a_link_in_the_workspace_leads_nowhere(case: &Case) {
    case.host(r#"ln -s "$PWD/../outside" link"#).succeeds();
    case.sh("", "cat link").fails();
    case.sh("", "echo changed > link || :").succeeds();
    case.sh("--read ../outside", "cat link").prints("canary");
}

fn a_planted_link_cannot_widen_a_share(case: &Case) {
    case.sh("", "ln -s ../outside cache; ln -s ../outside audit.jsonl; ln -s ../home up; mkdir real; ln -s real inner")
        .succeeds();
    for flags in [
        "--write cache",
        "--read cache",
        "--log audit.jsonl",
        "--workspace up",
        "--workspace-mode none --read cache",
        "--workspace-mode read-only --write inner",
    ] {
        case.sh(flags, "touch ran").exits(125).says("symbolic link");
    }
    assert!(!case.has("ran"));
    case.sh("--read inner", "touch ran").succeeds();
}

fn bad_paths_stop_the_launch(case: &Case) {
    let cases = [
        ("--read ../absent", "No such file"),
        ("--workspace ../outside", "not a directory"),
        ("--read /proc", "controls the host's kernel"),
        ("--write /dev/null", "controls the host's kernel"),
        ("--hide ..", "which is shared"),
    ];
    for (flags, message) in cases {
        case.sh(flags, "touch ran").exits(125).says(message);
    }
    assert!(!case.has("ran"));
}

fn odd_names_work(case: &Case) {
    let script = r#"name="$(printf 'a b,c:\377\n\\d')"; mkdir "$name"; cd "$name"; git init -q; $RUN touch "$name"; test -f "$name""#;
    case.host(script).succeeds();
}

fn a_missing_command_names_the_flag(case: &Case) {
    case.write("../tools/kit/bin/tool", "#!/bin/sh\ncat ${0%/bin/*}/lib/answer");
    case.write("../tools/kit/lib/answer", "42");
    case.host("chmod +x ../tools/kit/bin/tool").succeeds();
    let kit = format!("{}/tools/kit", case.top.display());
    let run = |flags: &str, words: &[&str]| {
        case.sandbox(flags, words).env("PATH", format!("{kit}/bin:/usr/bin")).finish()
    };
    let flag = format!("--read {kit}");
    for words in [&["tool"][..], &["sh", "-c", "tool"], &["bash", "-c", "true && tool"], &["env", "tool"]] {
        run("", words).exits(127).says(&format!("add {flag}\n"));
        run(&flag, words).prints("42");
    }
    run("", &["no-such-tool"]).exits(127).never_says("--read");
}

fn the_hosts_sockets_are_out_of_reach(case: &Case) {
    let path = case.workspace.join("socket");
    let _listener = UnixListener::bind(&path).unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o777)).unwrap();
    let script = "import socket; socket.socket(socket.AF_UNIX).connect('socket')";
    case.command(&[], "python3").args(["-c", script]).finish().succeeds();
    for flags in ["", "--workspace-mode read-only"] {
        case.python(flags, script).fails().says("PermissionError");
    }
}

fn roots_sandbox_leaves_no_set_id_file(case: &Case) {
    let calls = [
        "os.chmod('file', MODE)",
        "os.fchmod(os.open('file', 0), MODE)",
        "os.open('new', os.O_CREAT, MODE)",
        "os.mknod('node', MODE)",
        "os.open('.', os.O_TMPFILE | os.O_RDWR, MODE)",
    ];
    case.write("file", "");
    for call in calls {
        for mode in ["0o4755", "0o2755"] {
            case.python("", &format!("import os; MODE = {mode}; {call}"))
                .fails()
                .says("Operation not permitted");
        }
        case.python("", &format!("import os; MODE = 0o755; {call}")).succeeds();
    }
    case.host("find . -perm /6000").prints("");
}

fn roots_sandbox_writes_as_the_directorys_owner(case: &Case) {
    case.host("echo old > shared; chmod 664 shared; chown 4321:99 shared; chown 4321:4322 .; chmod 700 .")
        .succeeds();
    case.sh("", "touch made; echo new > shared").succeeds();
    case.host("stat -c %u:%g made shared; cat shared").prints("4321:4322\n4321:99\nnew");
}

fn roots_sandbox_reads_the_system_as_nobody_special(case: &Case) {
    case.host("test -r /etc/shadow").succeeds();
    case.sh("--read /etc", "test -e /etc/shadow; test -r /etc/passwd; test ! -r /etc/shadow").succeeds();
    case.sh("--read /", "test -e /etc/shadow; test ! -r /etc/shadow; touch ~/x made").succeeds();
}
