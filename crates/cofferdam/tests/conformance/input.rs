//! Paths as people type them, and files as their editors save them.

use crate::support::Case;

crate::cases![
    a_tilde_works_in_every_path[Container],
    a_pattern_to_hide_is_refused[Container],
    a_tenants_file_is_read_as_a_policy_is[Container, RootCaller],
];

fn a_tilde_works_in_every_path(case: &Case) {
    case.write("../home/policy.toml", "version = 1\n[env]\nset = ['FROM=policy']");
    case.write("../home/work/file", "seen");
    case.sh("--workspace=~/work --policy=~/policy.toml --log=~/log", "echo $FROM; cat file")
        .prints("policy\nseen");
    case.order("log verify ~/log").succeeds();
    case.create("");
    case.host("$CD cp '~/work/file' 'box:~/file'; $CD exec --workdir=~ box cat file").prints("seen");
    case.host("COFFERDAM_HOME='~/state' $RUN true; ls -A; ls -d ../home/state").prints("../home/state");
}

fn a_pattern_to_hide_is_refused(case: &Case) {
    case.host("echo secret | tee a.env > '[id].env'").succeeds();
    case.write("../policy.toml", "version = 1\n[files]\nhide = ['project/*.env']");
    for flags in ["--hide *.env", "--hide ?.env", "--hide {a,b}.env", "--policy ../policy.toml"] {
        assert_eq!(case.sh(flags, "cat a.env").exits(125).says("pattern").out, "");
    }
    case.write("../protect.toml", "version = 1\n[workspace]\nprotect = ['{a,b}.env']");
    case.sh("--policy ../protect.toml", "true").exits(125).says("pattern");
    case.sh("--hide [id].env", "cat '[id].env' a.env").prints("secret");
}

fn a_tenants_file_is_read_as_a_policy_is(case: &Case) {
    // The address is judged after the files are read, and nothing is bound.
    let serve = "$CD serve --isolation container --listen 192.0.2.1:3000 --policy policy --tenants tenants";
    for save in ["iconv -t utf-16", r"sed '1s/^/\xef\xbb\xbf/; s/$/\r/'", r"sed 's/ = /\xc2\xa0= /'"] {
        let write = format!("printf 'version = 1\\n' | {save} | tee policy > tenants");
        let is_read = case.host(&format!("{write}; $CD policy check policy")).status == 0;
        let ran = case.host(serve).exits(125);
        assert_eq!(ran.err.contains("--tls-cert"), is_read, "{save}: {ran:#?}");
    }
}
