//! What an operator does with a server. `programs/operator_cases.py` has the cases that need the SDK.

use crate::serve::drive_with;
use crate::support::Case;

crate::cases![
    the_log_says_who_ran_what[Container, RootCaller],
    trouble_is_logged_and_counted[Container, Cgroups, RootCaller],
    a_hangup_reloads_certificates_and_tenants[Container, RootCaller],
    a_timeout_needs_no_server[Shell, RootCaller],
    a_removed_tenant_leaves_nothing_to_its_name[Shell, RootCaller],
    a_pause_and_a_drain_outlast_a_reboot[Shell, RootCaller],
    a_backup_of_a_busy_server_is_restored_elsewhere[Shell, RootCaller],
    the_manuals_commands_run_as_they_stand[Container, RootCaller, Disposable],
];

macro_rules! driven {
    ($($name:ident)*) => {
        $(fn $name(case: &Case) {
            case.write("alerts.yaml", include_str!("../../../../deploy/prometheus/alerts.yaml"));
            drive_with(case, include_str!("programs/operator_cases.py"), stringify!($name));
        })*
    };
}

driven! {
    the_log_says_who_ran_what trouble_is_logged_and_counted a_hangup_reloads_certificates_and_tenants
    a_timeout_needs_no_server a_removed_tenant_leaves_nothing_to_its_name a_pause_and_a_drain_outlast_a_reboot
    a_backup_of_a_busy_server_is_restored_elsewhere
}

/// Every shell block of the page, in order, under the real unit. A drop-in picks the container tier.
fn the_manuals_commands_run_as_they_stand(case: &Case) {
    case.write("cofferdam.service", include_str!("../../../../deploy/systemd/cofferdam.service"));
    let blocks = include_str!("../../../../docs/serve.md").split("```sh\n").skip(1);
    let manual: String = blocks.map(|block| block.split_once("```").unwrap().0).collect();
    let script = format!(
        r#"install $CD $CD-server /usr/local/bin/; cp cofferdam.service /run/systemd/system/
        mkdir /run/systemd/system/cofferdam.service.d; export PATH=/usr/local/bin:$PATH
        printf '[Service]\nExecStart=\nExecStart=cofferdam serve --isolation container --allow-unpatched-host $FLAGS\n' \
            > /run/systemd/system/cofferdam.service.d/tier.conf
        trap 'systemctl stop cofferdam; $CD ls -q | xargs -r $CD rm --force' EXIT
        set -e
        {manual}"#
    );
    let ran = case.host(&script).succeeds();
    for wanted in [
        r#""event":"reload""#,
        "backed up 1 key, 1 sandbox",
        r#""state":"running""#,
        "restored 1 key, 1 sandbox",
        "sandbox.start",
        "cgroup-v2",
        "removed acme, with 0 keys, 1 sandbox",
    ] {
        assert!(ran.out.contains(wanted), "{wanted}: {ran:#?}");
    }
}
