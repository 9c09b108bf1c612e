//! Images as Docker runs them: owners, file capabilities and the entry point, with Debian's Postgres and nginx.

use crate::support::{Case, Finish, Ran};

crate::cases![
    postgres_runs_as_its_own_user_and_cannot_change_the_system[Image, RootCaller],
    postgres_runs_for_an_ordinary_caller[Image, UserCaller],
    root_starts_postgres_and_nginx_as_debian_does[Image, RootCaller],
    with_no_command_the_entry_point_runs[Image],
    a_stopped_sandbox_keeps_its_image_when_the_name_moves[HostKernel, Image, Shell],
    an_images_directory_can_be_removed_and_made_again[Image, Shell],
];

/// Runs a script in the image `servers`.
#[track_caller]
pub fn in_servers(case: &Case, flags: &str, script: &str) -> Ran {
    case.give_image("servers");
    case.sandbox(&format!("--image servers {flags}"), &["sh", "-ec", script]).finish()
}

const AS_POSTGRES: &str = "/usr/lib/postgresql/15/bin/pg_ctl start -sD /etc/postgresql/15/main -l /tmp/log -o \"-k /tmp -c ssl=$SSL\"
    psql -h /tmp -Atc 'select 6 * 7'
    for file in /etc/passwd /usr/bin/new /var/lib/postgresql/new; do if (: >> $file); then echo $file; fi; done";

fn as_postgres(case: &Case) {
    // Where there is one id, Postgres finds its key to be its own, and so too open.
    let has_ids = case.tier.is_microvm() || case.uid == 0 && !case.tier.is_gvisor();
    in_servers(case, &format!("--user postgres --env SSL={has_ids}"), AS_POSTGRES)
        .prints("42\n/var/lib/postgresql/new");
}

fn postgres_runs_as_its_own_user_and_cannot_change_the_system(case: &Case) {
    as_postgres(case);
    // On the host, that is data.
    case.host(
        "find ~/.local/state/cofferdam/images -type f -perm /6000; getcap -r ~/.local/state/cofferdam/images",
    )
    .prints("");
}

fn postgres_runs_for_an_ordinary_caller(case: &Case) {
    as_postgres(case);
}

fn root_starts_postgres_and_nginx_as_debian_does(case: &Case) {
    let script =
        "stat -c '%U:%G %a' /var/lib/postgresql/15/main /etc/shadow /usr/bin/passwd; getcap /bin/ping
        pg_ctlcluster 15 main start; su postgres -c 'cd; psql -Atc \"select 6 * 7\"'
        nginx; curl -s --noproxy '*' localhost | grep -o '<h1>.*!'";
    let capability = if case.tier.is_gvisor() { "" } else { "/bin/ping cap_net_raw=ep\n" };
    in_servers(case, "--user root", script).prints(&format!(
        "postgres:postgres 700\nroot:shadow 640\nroot:root 4755\n{capability}42\n<h1>Welcome to nginx!"
    ));
}

fn with_no_command_the_entry_point_runs(case: &Case) {
    case.host(include_str!("programs/configured-image.sh")).succeeds();
    case.host("$RUN --image configured").prints("entered as app in /srv/app with default");
    case.host("$RUN --image configured sh -c 'echo own'").prints("own");
    case.host("$RUN --image busybox").exits(125).says("command");
}

fn a_stopped_sandbox_keeps_its_image_when_the_name_moves(case: &Case) {
    let trees = "ls ~/.local/state/cofferdam/images/trees | wc -l";
    case.create("--workspace-mode review");
    let replace = "mkdir ../other; $CD exec box touch made; $CD stop box; $CD image import busybox ../other";
    let before = case.host(&format!("({replace}) >&2; {trees}")).succeeds().out;
    case.host("$CD start box >&2; $CD exec box ls").prints("made");
    case.host("$CD rm --force box; $CD image import busybox ../other").succeeds();
    assert!(case.host(trees).out < before);
}

fn an_images_directory_can_be_removed_and_made_again(case: &Case) {
    let script =
        "cp /bin/busybox /tmp; rm -rf /bin; /tmp/busybox mkdir /bin; /tmp/busybox ls -A /bin; echo done";
    case.sh("", script).prints("done");
}
