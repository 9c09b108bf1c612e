//! `snapshot`, `rollback` and `fork`.

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::support::{Case, Finish, Site, eventually};

crate::cases![
    all_that_was_writable_comes_back[Shell],
    a_counter_in_memory_continues_and_diverges[Shell, Guest],
    a_damaged_snapshot_is_refused_and_its_files_recovered[Shell],
    an_alert_rolls_back[Shell],
    a_slow_vmm_holds_up_only_what_needs_it[Shell, Guest],
    forks_keep_their_trust_and_secrets[HostDirectories],
    a_full_disk_costs_only_the_snapshot[Container, Privilege],
    what_root_installed_comes_back[Image, HostKernel, RootCaller],
];

/// It adds what it is sent to a number that is only in its memory.
pub const COUNTER: &str = "n=0; trap 'read x < /tmp/add; n=$((n + x)); echo $n > /tmp/sum' USR1; echo $$ > /tmp/pid; while :; do sleep 999 & wait; done";

pub fn add(amount: u32) -> String {
    format!(
        "wait_for() {{ until [ -s $1 ]; do sleep 0.1; done; read got < $1; }}; : > /tmp/sum; echo {amount} > /tmp/add; wait_for /tmp/pid; kill -USR1 $got; wait_for /tmp/sum; echo $got"
    )
}

fn a_slow_vmm_holds_up_only_what_needs_it(case: &Case) {
    use rustix::process::Signal;
    case.create("--workspace-mode none");
    let vmm = case.inspect("box")["layers"]["pid"].to_string().parse().unwrap();
    let mut stopped = vec![vmm];
    for index in 0.. {
        let Some(&parent) = stopped.get(index) else { break };
        crate::support::kill(parent, Signal::STOP);
        stopped.extend(crate::support::children(parent));
    }
    let spawn = |words: &str| case.command(&[], &case.binary).args(words.split(' ')).spawn().unwrap();
    let snapshot = spawn("snapshot create box slow");
    eventually("the snapshot", || (case.inspect("box")["task"] == "snapshot").then_some(()));
    let command = case.exec_command("box", "echo ran").spawn().unwrap();
    for words in ["grant box example.com --for 1m", "revoke box example.com", "extend box --by 1m", "ls"] {
        case.order(words).succeeds();
    }
    assert_eq!(case.inspect("box")["task"], "snapshot");
    for pid in stopped {
        crate::support::kill(pid, Signal::CONT);
    }
    snapshot.finish().succeeds();
    command.finish().prints("ran");

    let mut rollback = spawn("rollback box slow");
    while case.inspect("box")["task"] != "rollback" {
        assert!(rollback.try_wait().unwrap().is_none(), "no answer came during the rollback");
    }
    rollback.finish().succeeds();
}

fn place(case: &Case, name: &str) -> PathBuf {
    case.state().join("sandboxes/@box/snapshots").join(name)
}

fn all_that_was_writable_comes_back(case: &Case) {
    case.host("mkdir dir; echo host | tee gone dir/old > edited").succeeds();
    case.create("--workspace-mode review");
    let look = "for f in ~/a /tmp/a /var/tmp/a /dev/shm/a edited gone dir/*; do cat $f || echo none; done 2>&- | xargs; stat -c %a%h /tmp/b";
    case.exec("box", "echo 1 | tee ~/a /tmp/a /var/tmp/a /dev/shm/a > edited; ln /tmp/a /tmp/b; chmod 604 /tmp/b; rm -r gone dir; mkdir dir; echo 1 > dir/new; mkdir -m 0 /tmp/closed")
        .succeeds();
    let (saved, told) = ("1 1 1 1 1 none 1\n6042", case.order("snapshot create box one").succeeds().err);
    assert_eq!(
        told.contains("keeps files, and not processes"),
        !case.tier.is_gvisor() && !case.tier.is_microvm()
    );
    case.order("snapshot create box one").exits(125).says("has that name");
    case.exec("box", "echo 2 | tee ~/a /tmp/a /var/tmp/a /dev/shm/a gone > edited").succeeds();
    assert!(case.order("diff box").succeeds().out.contains("+2"));

    let running = Case::await_line(&mut case.exec_command("box", "echo; sleep 300"));
    case.order("rollback box one").succeeds();
    running.finish().exits(122).says("rolled back to the snapshot one");
    case.exec("box", look).prints(saved);
    // What was reviewed before the rollback is not what the sandbox has.
    case.order("apply box").exits(1).says("no diff has shown");
    assert_eq!(case.host("cat gone edited dir/*").out, "host\nhost\nhost\n");

    case.host("$CD stop box; $CD exec box true").exits(125).says("it has stopped");
    case.order("rollback box one").succeeds();
    case.exec("box", look).prints(saved);
    assert!(case.order("snapshot ls box").out.contains("\none "));
    case.host("$CD snapshot rm box one; $CD snapshot ls box --json").prints("[]");
    case.order("rollback box one").exits(125).says("has none of that name");
    case.host("$CD diff box > /dev/null; $CD apply box > /dev/null; cat edited dir/*; ! test -e gone")
        .prints("1\n1");
}

fn a_counter_in_memory_continues_and_diverges(case: &Case) {
    let id = case.create("--workspace-mode read-only");
    case.cofferdam(&["exec", "--detach", "box", "sh", "-c", COUNTER]).succeeds();
    case.exec("box", &add(5)).prints("5");
    // A command that is under way is not disturbed.
    let waiting = Case::await_line(&mut case.exec_command("box", "echo; cat; echo still here"));
    case.order("snapshot create box five").succeeds();
    waiting.finish().prints("still here");
    case.exec("box", &add(100)).prints("105");
    let memory = || case.host(&format!("cat {}/[km]* | cksum", place(case, "five").display())).succeeds().out;
    let template = memory();

    case.order("rollback box five").succeeds();
    case.exec("box", &add(1)).prints("6");
    case.order("fork box --name twin --count 2").succeeds();
    case.order("fork box --name early --snapshot five").succeeds();
    let seen = [("twin-1", 10, "16"), ("twin-2", 20, "26"), ("early", 0, "5"), ("box", 1, "7")].map(
        |(name, amount, sum)| {
            let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
            let (before, ran) = (
                now(),
                case.exec(name, "head -c 16 /dev/urandom | md5sum; echo $COFFERDAM_SANDBOX; date +%s")
                    .succeeds(),
            );
            let (after, lines) = (now(), ran.out.lines().map(String::from).collect::<Vec<_>>());
            assert!((before - 1..=after + 1).contains(&lines[2].parse().unwrap()), "{ran:?} at {after}");
            case.exec(name, &add(amount)).prints(sum);
            [lines[0].clone(), lines[1].clone(), case.inspect(name)["layers"]["pid"].to_string()]
        },
    );
    for column in 0..3 {
        assert_eq!(
            seen.iter().map(|row| &row[column]).collect::<std::collections::BTreeSet<_>>().len(),
            4,
            "{seen:?}"
        );
    }
    assert_eq!((&case.inspect("twin-1")["parent"], memory()), (&id.into(), template));
    if case.tier.is_microvm() {
        let mapped = ["twin-1", "twin-2"].map(|name| {
            let maps = std::fs::read_to_string(format!("/proc/{}/maps", case.inspect(name)["layers"]["pid"]))
                .unwrap();
            let line = maps
                .lines()
                .find(|line| line.contains("/memory"))
                .unwrap()
                .split_whitespace()
                .collect::<Vec<_>>();
            format!("{} {}", line[1], line[4])
        });
        assert!(mapped[0] == mapped[1] && mapped[0].starts_with("rw-p"), "{mapped:?}");
        // All that a VMM has of its template: for QEMU a descriptor, and for Firecracker a mount.
        let read = |file| {
            std::fs::read_to_string(format!("/proc/{}/{file}", case.inspect("twin-1")["layers"]["pid"]))
                .unwrap()
        };
        match read("mountinfo").lines().find(|line| line.contains(" /guest/memory ")) {
            Some(line) => assert!(line.contains(" /guest/memory ro,"), "{line}"),
            None => assert!(
                read("fdinfo/0").lines().any(|line| line.starts_with("flags:") && line.ends_with("00"))
            ),
        }
    }
    case.order("rm box").succeeds();
    case.exec("early", &add(2)).prints("7");
}

fn a_damaged_snapshot_is_refused_and_its_files_recovered(case: &Case) {
    case.create("--workspace-mode none");
    case.host("$CD exec box sh -c 'echo old > ~/file'; $CD snapshot create box s; $CD exec box sh -c 'echo new > ~/file'").succeeds();
    let (place, file) = (place(case, "s"), || case.exec("box", "cat ~/file"));
    let in_place = |script: &str| case.host(&format!("cd {}; {script}", place.display())).succeeds();
    if case.tier.is_gvisor() || case.tier.is_microvm() {
        in_place(r#"cp manifest.json ../../kept; sed -i 's/"engine":"/&another /' manifest.json"#);
        case.order("rollback box s").exits(125).says("it is incompatible").says("--files-only");
        in_place(
            "mv ../../kept manifest.json; for f in memory kernel-pages.img; do [ ! -e $f ] || printf broken | dd of=$f bs=1 seek=70000 conv=notrunc; done",
        );
        case.order("rollback box s").exits(125).says("it is corrupt").says("--files-only");
        file().prints("new");
        case.order("fork box --snapshot s --files-only --name files").succeeds();
        case.exec("files", "cat ~/file").prints("old");
    }
    in_place(if case.tier.is_microvm() {
        "printf x | dd of=files conv=notrunc"
    } else {
        "truncate -s -3 files"
    });
    case.order("rollback box s --files-only").exits(125).says("`files` does not match").says("--salvage");
    in_place("echo > manifest.json");
    assert!(case.order("snapshot ls box").out.contains("its manifest is corrupt"));
    case.order("rollback box s").exits(125).says("--salvage");
    file().prints("new");
    case.order("rollback box s --salvage").succeeds();
    file().prints("old");
}

fn an_alert_rolls_back(case: &Case) {
    case.create("--workspace-mode review --on-alert rollback");
    case.host(
        "$CD snapshot create box first --files-only; $CD exec box touch good; $CD snapshot create box last",
    )
    .succeeds();
    let attack = || {
        case.exec("box", "touch bad ~/bad; cat /home/ci-deploy/.env; sleep 300")
            .exits(123)
            .says("high alert [decoy]")
    };
    attack().says("rolled back to the snapshot last");
    case.exec("box", "ls . ~ | grep -e good -e bad").prints("good");
    attack().says("rolled back");
    assert_eq!(
        case.records("sandbox.rollback").iter().map(|record| &record["cause"]).collect::<Vec<_>>(),
        ["alert"; 2]
    );
    case.order("snapshot rm box first last").succeeds();
    attack().says("the sandbox has no snapshot");
    eventually("its changes to be discarded", || case.order("ls -q").out.is_empty().then_some(()));
}

fn forks_keep_their_trust_and_secrets(case: &Case) {
    let (site, value) = (Site::start(case), "tok-51be07");
    case.host(&format!(
        "TOKEN={value} $CREATE --name box --workspace-mode none --allow a.test --secret TOKEN@a.test {}",
        site.flags
    ))
    .succeeds();
    case.exec("box", "cp $SSL_CERT_FILE ~/trust; echo $TOKEN > ~/token").succeeds();
    case.host("$CD snapshot create box s; $CD rollback box s; $CD fork box --name twin").succeeds();
    let fetch = |name| {
        case.exec(name, r#"curl -fsS --cacert ~/trust -H "Authorization: $(cat ~/token)" https://a.test"#)
            .succeeds()
    };
    fetch("box");
    fetch("twin");
    case.order(&format!("exec box echo {value}")).exits(125).says("value of a secret");
    case.host("$CD stop box; $CD rollback box s").exits(125).says("export TOKEN");
    case.host(&format!("TOKEN={value} $CD rollback box s; ! grep -r {value} ~")).succeeds();
    fetch("box");
    assert_eq!(
        site.seen().iter().map(|request| &request["headers"]["authorization"]).collect::<Vec<_>>(),
        [value; 3]
    );
}

fn a_full_disk_costs_only_the_snapshot(case: &Case) {
    let script = r#"trap '$CD rm -f box' EXIT; $CREATE --name box --workspace-mode none > /dev/null
        $CD exec box sh -c 'echo small > /tmp/file'; $CD snapshot create box small
        $CD exec box sh -c 'head -c 3000000 /dev/urandom > /tmp/file'; ! $CD snapshot create box large
        ls -A ~/.local/state/cofferdam/sandboxes/@box/snapshots; $CD exec box wc -c /tmp/file
        $CD rollback box small; $CD exec box cat /tmp/file"#;
    let arrange = format!(r#"mount -t tmpfs -o size=1m,mode=755,uid={} tmpfs ../home; exec "$@""#, case.uid);
    let mut command = case.command(&["unshare", "--mount", "sh", "-ec", &arrange, "sh"], "sh");
    command
        .args(["-ec", script])
        .finish()
        .prints("small\n3000000 /tmp/file\nsmall")
        .says("No space left")
        .says("free space");
}

fn what_root_installed_comes_back(case: &Case) {
    case.create("--workspace-mode none --user root");
    case.exec("box", "useradd new; install -o new -m 4755 /bin/true /opt/tool; rm /bin/tac; rm -r /usr/share/doc; mkdir /usr/share/doc").succeeds();
    case.order("fork box --name twin").succeeds();
    case.exec("twin", "stat -c '%U %a' /opt/tool; ls /usr/share/doc; ! test -e /bin/tac").prints("new 4755");
}
