//! What the last release stored, as `scripts/make-released-state` had it write it. Every build must open it.

use crate::support::{Case, Finish, Ran, unused_address};

crate::cases![
    the_policy_logs_image_kernel_advisories_and_taint_open[Container, RootCaller],
    the_review_applies_as_it_was_shown[Container, RootCaller],
    the_snapshot_is_rolled_back_to[Container, RootCaller],
    the_server_has_its_key_sandbox_tokens_and_snapshot[Container, RootCaller],
];

/// Runs a script in a copy of that state, in the workspace of its sandbox `box`. `serve` starts a server, and `call`
/// calls it with the key.
#[track_caller]
pub fn in_released_state(case: &Case, script: &str) -> Ran {
    std::fs::write(case.top.join("state.tar.gz"), include_bytes!("../released/0.1.0.tar.gz")).unwrap();
    let address = unused_address();
    // The logs and the stored sandbox are made young, or their time would one day be up.
    let start = format!(
        r#"top=$(mktemp -d -p {top}); chmod 755 $top; mount --bind $top /mnt
        tar -C /mnt --xattrs --xattrs-include='user.*' -xzf {top}/state.tar.gz; touch /mnt/state/logs/*
        python3 -c "import sqlite3, time; database = sqlite3.connect('/mnt/state/server/server.db')
database.execute('''update sandboxes set facts = json_set(facts, '$.expires.secs_since_epoch', ?)''', [int(time.time()) + 9999])
database.commit(); database.close()"
        export COFFERDAM_HOME=/mnt/state; cd /mnt/project; url={address}:3000; server=
        trap 'set +e; [ -z "$server" ] || kill $server; wait; $CD rm --force $(ls /mnt/state/sandboxes) 2>&-; exit $status' EXIT
        status=1
        call() {{ path=$1; shift; curl -fsS -H "X-API-Key: $(cat /mnt/key)" $url$path "$@"; }}
        serve() {{
            $CD serve --isolation container --allow-unpatched-host --tenants /mnt/tenants.toml --listen $url & server=$!
            until curl -s $url/health > /dev/null; do kill -0 $server; sleep 0.05; done
        }}"#,
        top = case.top.display()
    );
    case.command(&["unshare", "--mount"], "sh")
        .args(["-ec", &format!("{start}\n{script}\nstatus=0")])
        .finish()
}

fn the_policy_logs_image_kernel_advisories_and_taint_open(case: &Case) {
    let script = r#"
        $CD doctor --json | grep -o -e 'the proxy broke its filter' -e CVE-2027-1 | sort -u; rm /mnt/state/taint/*
        $CD log verify box | cut -d : -f 1; $CD log show box | grep -c blocked.test
        $CD image ls | grep -c tiny; $CD kernel ls | grep -c 6.12.200-tiny
        $CD run -q --policy /mnt/policy.toml sh -c 'echo $RELEASED; cat .env'"#;
    in_released_state(case, script).prints("CVE-2027-1\nthe proxy broke its filter\nintact\n2\n1\n1\nyes");
}

fn the_review_applies_as_it_was_shown(case: &Case) {
    // To the review, a file that was unpacked just now is one that the host has edited.
    let script = "$CD apply box --overwrite added edited removed emptied; ls | xargs; cat added edited early
        $CD diff box | grep '^+[a-z]'";
    in_released_state(case, script)
        .prints("applied 4 changes\nadded early edited emptied\nnew\nsandbox\napplied\n+unseen");
}

fn the_snapshot_is_rolled_back_to(case: &Case) {
    let script = "rm /mnt/state/taint/*; $CD rollback box first; $CD exec box sh -c 'cat ~/note added; ! test -e later'";
    in_released_state(case, script).prints("saved\nnew");
}

fn the_server_has_its_key_sandbox_tokens_and_snapshot(case: &Case) {
    let script = r#"
        field() { python3 -c "import json, sys; print(json.load(sys.stdin)$1)"; }
        id=$(field "['sandboxID']" < /mnt/sandbox.json); token=$(field "['envdAccessToken']" < /mnt/sandbox.json)
        note() { curl -sS -H "E2b-Sandbox-Id: $id" -H "X-Access-Token: $token" "$url/files?path=note"; }
        rm /mnt/state/taint/*; serve
        call /sandboxes | field "[0]['metadata']['from']"; call /cofferdam/v1/sandboxes/$id/log | field "[0]['kind']"
        call /sandboxes/$id/connect -d {} > /dev/null; note
        $CD exec $(call /sandboxes -d '{"templateID": "kept"}' | field "['sandboxID']") cat /home/user/note
        $CD key revoke $(cat /mnt/key); note | field "['code']""#;
    in_released_state(case, script)
        .prints("released\nsandbox.start\nserved\nserved\n401")
        .never_says("no row");
}
