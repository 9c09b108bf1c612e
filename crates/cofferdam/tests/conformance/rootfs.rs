//! Running an image: its private layer, its settings, and root inside it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::support::{Case, Finish, unused_address};

crate::cases![
    the_writable_layer_is_private[Image, Shell],
    egress_goes_through_the_proxy[Image, Shell],
    the_images_settings_apply[Image],
    root_is_confined[Image],
    root_can_add_a_user_and_become_it[Image, RootCaller],
    apt_installs_a_package[Image, RootCaller],
    a_missing_image_or_user_runs_nothing[Container],
];

fn the_writable_layer_is_private(case: &Case) {
    let script = "test ! -e /new; test -e /bin/sync; echo made > /new; rm /bin/sync; cat /new";
    for _ in 0..2 {
        case.sh("", script).prints("made");
    }
}

fn egress_goes_through_the_proxy(case: &Case) {
    let mock = crate::support::Mock::start(unused_address(), 80);
    let flags = format!("--allow a.test --resolve a.test={0} --resolve b.test={0}", mock.address);
    let script = r#"get() { if command -v curl > /dev/null; then curl -fs $1; else wget -qO- $1; fi; }
        get http://a.test/; if get http://b.test/; then exit 1; fi"#;
    case.sh(&flags, script).prints("mock").says("add --allow b.test");
    assert_eq!(mock.seen().len(), 1);
}

fn the_images_settings_apply(case: &Case) {
    case.host(include_str!("programs/configured-image.sh")).succeeds();
    let run = |flags: &str| {
        let run = case.tier.flags().join(" ").replace("--image debian", "--image configured");
        let script = "echo $GREETING $(id -un) $(id -u):$(id -g) $PWD $HOME; touch ~/new";
        case.host(&format!("{} run {run} --workspace-mode none {flags} sh -ec '{script}'", case.binary))
    };
    run("").prints("hello app 1234:4321 /srv/app /srv");
    run("--user 77 --env GREETING=bye").prints("bye sandbox 77:77 /srv/app /home/sandbox");
}

fn root_can_add_a_user_and_become_it(case: &Case) {
    case.sh("--user root", "useradd bob; su bob -c 'id -un'").prints("bob").never_says("alert");
}

fn root_is_confined(case: &Case) {
    case.write("../data/file", "old");
    let script = "id -u; grep CapEff /proc/self/status; touch made; mount -o remount,rw ../data || :; echo new > ../data/file || :";
    case.sh("--user root --read ../data", script).prints("0\nCapEff:\t00000000000000fb");
    case.host("cat ../data/file; stat -c :%u made").prints(&format!("old:{}", case.uid));
}

fn apt_installs_a_package(case: &Case) {
    let address = unused_address();
    case.host(include_str!("programs/repository.sh")).succeeds();
    let mut server = Command::new("python3");
    server
        .args(["-um", "http.server", "-b", &address.to_string(), "80"])
        .current_dir(case.top.join("repository"));
    let mut server = server.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();

    let script = "echo 'deb [trusted=yes] http://apt.test/ ./' > /etc/apt/sources.list; apt-get -qq update
        apt-get -qq install hello > /dev/null; hello; stat -c %U /var/lib/apt/lists/partial";
    let ran = case.sh(
        &format!("--user root --workspace-mode none --allow apt.test --resolve apt.test={address}"),
        script,
    );
    server.kill().unwrap();
    server.finish();
    ran.prints("installed\n_apt").never_says("unsandboxed");
}

fn a_missing_image_or_user_runs_nothing(case: &Case) {
    case.sh("--image 127.0.0.1:9/absent", "touch ran").exits(125).says("cofferdam image");
    case.sh("--user absent", "touch ran").exits(125).says("no such user");
    case.sh("--emulate", "touch ran").exits(125).says("only a microVM");

    assert!(!case.has("ran"));
}
