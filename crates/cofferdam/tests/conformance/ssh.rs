//! `--ssh`, with OpenSSH's own client, agent and server.

use std::process::Command;

use crate::support::{Case, Servers, unused_address};

crate::cases![the_agent_signs_only_logins_to_its_host[HostDirectories, RootCaller], what_is_missing_is_named[Container]];

fn the_agent_signs_only_logins_to_its_host(case: &Case) {
    let (address, directory) = (unused_address(), case.top.join("sshd"));
    std::fs::create_dir(&directory).unwrap();
    let mut sshd = Command::new("unshare");
    sshd.args(["--mount", "--pid", "--fork", "--kill-child", "sh", "-c", include_str!("programs/sshd.sh")]);
    let _sshd = Servers::start(sshd.arg(address.to_string()).current_dir(&directory));
    case.host("mkdir ~/.ssh; cp ../sshd/known_hosts ~/.ssh; cp ../sshd/client.pub .; git init -q; $RUN git commit -q --allow-empty -m one")
        .succeeds();
    let run = |flags: &str, script: &str| {
        let pins = format!("--resolve a.test={address} --resolve b.test={address}");
        case.host(&format!("SSH_AUTH_SOCK=../sshd/agent $RUN {pins} {flags} -- sh -c '{script}'"))
    };
    run("--ssh a.test", "git push -q root@a.test:r HEAD:refs/heads/first").succeeds().never_says("blocked");
    assert_eq!(case.records("ssh.sign")[0]["host"], "a.test");
    let other = r#"git -c core.sshCommand="ssh -o StrictHostKeyChecking=no" push -q ssh://root@b.test:2222/r HEAD:refs/heads/second"#;
    for script in [other, "ssh-keygen -Y sign -n git -f client.pub client.pub", "ssh-add -L"] {
        let ran = run("--ssh a.test --allow b.test:2222", script).says("blocked a use of the SSH agent");
        assert_ne!(ran.status, 0, "{ran:#?}");
    }
    run("--ssh a.test", "ssh-add -D").fails();
    case.host("git -C ../sshd/repository branch").prints("  first");
    run("--ssh b.test:2222", other).succeeds();
}

fn what_is_missing_is_named(case: &Case) {
    case.sh("--ssh a.test", "true").exits(125).says("SSH_AUTH_SOCK is not set");
    case.host("SSH_AUTH_SOCK=agent $RUN --ssh a.test true").exits(125).says("known_hosts has no key for it");
    case.host("git init -q; git config --global commit.gpgsign true; $RUN --profile github git commit -q --allow-empty -m one")
        .succeeds()
        .says("your git signs commits");
}
