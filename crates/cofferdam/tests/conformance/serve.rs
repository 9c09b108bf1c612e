//! `cofferdam serve`, driven by E2B's own SDKs. `programs/e2b_cases.py` has the cases.

use crate::support::{Case, Finish, Suite, unused_address};

crate::cases![
    the_python_sdk_works[Shell, RootCaller],
    the_rest_of_the_python_sdk_works[Container, RootCaller],
    the_js_sdk_works[Container, RootCaller],
    tenants_are_kept_apart_on_every_route[Container, RootCaller],
    the_policy_is_a_ceiling[Container, RootCaller],
    quotas_hold[Container, RootCaller],
    nothing_ends_a_freeze_or_puts_off_the_end[Container, RootCaller],
    a_pause_answers_the_requests_that_wait[Shell, RootCaller],
    a_sandbox_is_paused_or_warned_at_its_timeout[Shell, RootCaller],
    an_auto_pause_waits_for_a_busy_warden[Container, RootCaller],
    a_lost_database_loses_no_sandbox[Container, RootCaller],
    an_old_copy_of_the_database_loses_no_sandbox[Container, RootCaller],
    what_a_drain_cannot_save_is_kept[Container, RootCaller],
    a_cut_upload_leaves_the_old_file[Shell, RootCaller],
    running_out_of_memory_is_named[Shell, Cgroups, RootCaller],
    a_revoked_key_takes_its_tokens_and_streams_along[Container, RootCaller],
    each_tenant_has_its_own_logs[Container, RootCaller],
    code_that_is_cut_short_raises[Container, RootCaller],
    sandboxes_outlive_the_server[Shell, RootCaller],
    ports_are_reached_by_name_over_tls[Container, RootCaller],
    a_client_that_stops_reading_stalls_only_itself[Container, RootCaller],
    what_is_unsafe_is_refused_at_the_start[Container],
    file_calls_have_their_users_rights_and_take_ranges[Container, RootCaller],
    a_repeated_request_is_done_once[Container, RootCaller],
    templates_are_listed_tagged_and_cached[Container, RootCaller],
    a_dockerfiles_command_is_waited_for_only_in_the_build[Container, RootCaller],
    templates_are_built_in_a_sandbox[Shell, Live, RootCaller],
    an_image_with_postgres_is_a_template[Linux, Image, RootCaller],
    the_code_interpreter_works[HostKernel, Image, RootCaller],
    an_old_host_is_drained_and_asks_for_a_reboot[Shell, RootCaller],
    a_pod_gives_its_sandboxes_cgroups_and_restarts_the_server[Container, RootCaller, Disposable],
];

fn drive(case: &Case, name: &str) {
    drive_with(case, include_str!("programs/e2b_cases.py"), name);
}

pub fn drive_with(case: &Case, program: &str, name: &str) {
    let (fixtures, address) = (Suite::fixtures(), unused_address().to_string());
    case.write("cases.py", program);
    case.write("serving.py", include_str!("programs/serving.py"));
    case.write("cases.cjs", include_str!("programs/e2b-cases.cjs"));
    let mut python = case.command(&[], fixtures.join("venv/bin/python").to_str().unwrap());
    python.env("NODE_PATH", fixtures.join("sdk/node_modules")).env("NODE", node());
    python.env("PROMTOOL", fixtures.join("prometheus/usr/bin/promtool"));
    python.args(["cases.py", name, &address]).args(case.tier.flags()).finish().succeeds();
}

fn node() -> std::path::PathBuf {
    std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .map(|path| path.join("node"))
        .find(|path| path.exists())
        .unwrap()
}

macro_rules! driven {
    ($($name:ident)*) => {
        $(fn $name(case: &Case) {
            drive(case, stringify!($name));
        })*
    };
}

driven! {
    the_python_sdk_works the_rest_of_the_python_sdk_works the_js_sdk_works tenants_are_kept_apart_on_every_route
    the_policy_is_a_ceiling quotas_hold sandboxes_outlive_the_server ports_are_reached_by_name_over_tls
    a_client_that_stops_reading_stalls_only_itself templates_are_built_in_a_sandbox the_code_interpreter_works
    nothing_ends_a_freeze_or_puts_off_the_end an_old_host_is_drained_and_asks_for_a_reboot
    a_pause_answers_the_requests_that_wait a_sandbox_is_paused_or_warned_at_its_timeout
    an_auto_pause_waits_for_a_busy_warden a_lost_database_loses_no_sandbox a_cut_upload_leaves_the_old_file
    running_out_of_memory_is_named a_revoked_key_takes_its_tokens_and_streams_along each_tenant_has_its_own_logs
    code_that_is_cut_short_raises an_old_copy_of_the_database_loses_no_sandbox what_a_drain_cannot_save_is_kept
    file_calls_have_their_users_rights_and_take_ranges a_repeated_request_is_done_once
    templates_are_listed_tagged_and_cached a_dockerfiles_command_is_waited_for_only_in_the_build
}

fn an_image_with_postgres_is_a_template(case: &Case) {
    case.give_image("servers");
    drive(case, "an_image_with_postgres_is_a_template");
}

fn what_is_unsafe_is_refused_at_the_start(case: &Case) {
    let serve = |flags: &str| case.order(&format!("serve --isolation container {flags}")).exits(125);
    // Nothing is bound: the address is judged first.
    serve("--listen 192.0.2.1:3000").says("--tls-cert");
    serve("--write .").says("tenants would share");
    serve("--read absent").says("absent: No such file");
    if case.uid != 0 {
        serve("").says("run it as root");
    }
    if case.sh("--isolation microvm --image none", "true").err.contains("KVM") {
        case.order("serve").exits(125).says("`serve --isolation gvisor` and `serve --isolation container`");
    }
    let key = case.order("key create acme").succeeds().out;
    assert!(
        key.starts_with("e2b_") && key.trim().len() == 44 && !case.order("key ls").out.contains(&key[4..12])
    );
    case.host(&format!("! grep -ra {} ~", &key[4..44])).succeeds();
}

/// In what a container runtime would make: namespaces, a masked /proc, read-only cgroups, and the chart's capabilities.
fn a_pod_gives_its_sandboxes_cgroups_and_restarts_the_server(case: &Case) {
    case.write("entry", include_str!("../../../../deploy/container/cofferdam-node"));
    case.write("node.yaml", include_str!("../../../../deploy/helm/cofferdam/templates/node.yaml"));
    let runtime = r#"
        umount -l /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; mount -o remount,bind,ro /sys/fs/cgroup
        mount --bind /dev/null /proc/keys; mount -t tmpfs none /run; mount -o remount,bind,ro /
        kept=$(sed -n 's/^ *- \([A-Z_]\{4,\}\).*/,+\L\1/p' node.yaml | tr -d '\n')
        exec setpriv --bounding-set=-all$kept bash entry --isolation container --allow-unpatched-host --listen 127.0.0.9:3000"#;
    case.write("runtime", runtime);
    let scope = r#"
        cd /sys/fs/cgroup$(cut -c 4- /proc/self/cgroup); mkdir outer pod
        echo $$ > outer/cgroup.procs; echo +memory +pids +cpu > cgroup.subtree_control
        exec unshare -pf --mount-proc --kill-child sh -ec "echo 0 > pod/cgroup.procs; cd $OLDPWD; exec unshare -C sh -e runtime""#;
    case.write("scope", scope);
    let script = r#"
        export PATH=${CD%/*}:$PATH COFFERDAM_HOME=/dev/shm/pod
        call="curl -fs --retry 30 --retry-delay 1 --retry-connrefused -H X-API-Key:$($CD key create acme) 127.0.0.9:3000/sandboxes"
        systemd-run -q --scope -p Delegate=yes sh -e scope &
        $call -d {} > /dev/null
        read entry < /proc/$!/task/$!/children || true
        trap 'kill $entry; wait $!' EXIT
        for child in $(cat /proc/$entry/task/$entry/children); do ! grep -qa serve /proc/$child/cmdline || kill -9 $child; done
        sleep 1; $call; nsenter -p -m -t $entry $CD inspect --json $($CD ls -q)"#;
    let ran = case.host(script).succeeds().says("status 137, and starts again");
    assert!(ran.out.contains(r#""state":"running""#) && ran.out.contains("cgroup-v2"), "{ran:#?}");
}
