//! Each toolchain's own tools, with a private registry that only the caller's settings name.

use std::path::Path;

use crate::agents::installed;
use crate::support::{Case, Site, Suite};

crate::cases![
    node[HostDirectories],
    pnpm_works_in_turn_inside_and_outside[Container],
    python[Container],
    rust[Container, RootCaller],
    go[Container],
    java[Container],
    github_is_fetched_from_and_not_pushed_to[Container],
];

/// Runs `script` as an agent's, twice. The second time it has only its cache.
#[track_caller]
fn installs(case: &Case, name: &str, before: &str, script: &str, offline: &str) -> Site {
    let site = Site::services(case, &[]);
    case.write(
        "../home/.config/cofferdam/profiles/shell.toml",
        "version = 1\nprofile.command = ['sh', '-ec']",
    );
    let agent = |script: &str| {
        case.write("../script", script);
        let tier = case.tier.flags().join(" ");
        case.host(&format!("{before} $CD agent shell {tier} {} -- \"$(cat ../script)\"", site.flags))
    };
    agent(script).succeeds().says(&format!("toolchains for this project: {name}\n")).never_says("blocked");
    let count = site.seen().len();
    let home = case.home.display();
    agent(&format!(
        "{offline}\nenv > ~/variables; ! grep -rs 'made-up[-]key' ~/ {home} || exit 9
        curl -sS -X PUT https://a.test/new | grep -q 'Cofferdam blocked'; ! curl -fsS https://b.test/page"
    ))
    .succeeds();
    assert!(count > 0 && site.seen().len() == count && case.alerts().is_empty());
    case.host("! grep -r made-up-key ~/.local/state").succeeds();
    site
}

fn npm_registry(case: &Case) {
    let packument = r#"{"name": "is-number", "dist-tags": {"latest": "7.0.0"},
        "versions": {"7.0.0": {"name": "is-number", "version": "7.0.0", "dist": {"tarball": "https://a.test/npm/7.tgz"}}}}"#;
    case.write("../registry/npm/is-number", packument);
    case.write("../home/.npmrc", "registry=https://a.test/npm/\r\n//a.test/npm/:_authToken=made-up-key\r\n");
    case.write("package.json", "{}");
    std::fs::copy(Suite::fixtures().join("is-number-7.0.0.tgz"), case.top.join("registry/npm/7.tgz"))
        .unwrap();
}

fn node(case: &Case) {
    npm_registry(case);
    case.write(".npmrc", "@other:registry=https://b.test/");
    case.host("mkdir -p ~/.nvm/versions/node/v1/bin ~/.nvm/versions/node/v1/lib; cp $(which node) ~/.nvm/versions/node/v1/bin").succeeds();
    let script =
        "node -p process.execPath | grep .nvm; ! touch $(which node) || exit 9; npm install is-number";
    let offline = r#"rm -r node_modules; npm ci --offline; node -e 'require("is-number")'"#;
    installs(case, "node", "PATH=~/.nvm/versions/node/v1/bin:$PATH", script, offline);
    assert!(!case.has("../home/.npm/_cacache"));
}

fn pnpm_works_in_turn_inside_and_outside(case: &Case) {
    npm_registry(case);
    case.host("mkdir ../one; echo '{\"name\": \"one\", \"version\": \"1.0.0\"}' > ../one/package.json; tar -czf one.tgz -C .. one").succeeds();
    let outside = |words: &str| {
        case.host(&format!("{} pnpm --config.update-notifier=false {words}", installed(case))).succeeds()
    };
    outside("add ./one.tgz");
    let script = "pnpm add is-number; echo poison > $(pnpm store path)/poison";
    installs(case, "node", &installed(case), script, "rm -r node_modules; pnpm install --offline");
    case.host(r#"node -e 'require("is-number")'"#).succeeds();
    outside("remove is-number");
    case.host(
        "test -d node_modules/one; test ! -e node_modules/is-number; find ~/.local/share/pnpm -name poison",
    )
    .prints("");
}

fn python(case: &Case) {
    let wheel = "six-1.16.0-py2.py3-none-any.whl";
    case.write("../registry/simple/six/index.html", &format!("<!DOCTYPE html><a href='{wheel}'>{wheel}</a>"));
    case.write(
        "../home/.config/pip/pip.conf",
        "[global]\nindex-url = https://me:made-up-key@a.test/simple/\n",
    );
    case.write("requirements.txt", "six");
    std::fs::copy(Suite::fixtures().join(wheel), case.top.join("registry/simple/six").join(wheel)).unwrap();
    case.host("python3 -m venv ~/.venv").succeeds();
    let script = "python3 -m pip install --target ~/packages -r requirements.txt";
    installs(case, "python", "PATH=~/.venv/bin:$PATH", script, "test -f ~/packages/six.py");
}

fn rust(case: &Case) {
    case.write("../tiny-1.0.0/Cargo.toml", "[package]\nname = 'tiny'\nversion = '1.0.0'");
    case.write("../tiny-1.0.0/src/lib.rs", "pub const N: u8 = 42;");
    case.write(
        "../registry/config.json",
        r#"{"dl": "https://a.test/tiny.crate?{crate}", "auth-required": true}"#,
    );
    case.host(r#"cd ../registry; tar -czf 'tiny.crate?tiny' -C .. tiny-1.0.0; mkdir -p ti/ny
        printf '{"name":"tiny","vers":"1.0.0","deps":[],"features":{},"cksum":"%.64s"}' "$(sha256sum tiny.crate*)" > ti/ny/tiny"#).succeeds();
    let settings =
        "[source.crates-io]\nreplace-with = 'ours'\n[registries.ours]\nindex = \"sparse+https://a.test/\"\n";
    case.write("../home/.cargo/config.toml", settings);
    case.write("../home/.cargo/credentials.toml", "[registries.ours]\ntoken = \"made-up-key\"\n");
    case.write("Cargo.toml", "[package]\nname = 'app'\nedition = '2021'\n[dependencies]\ntiny = '1'");
    case.write("src/main.rs", "fn main() { assert_eq!(tiny::N, 42) }");
    let before = format!("PATH={}:$PATH", Path::new(env!("CARGO")).parent().unwrap().display());
    installs(case, "rust", &before, "cargo fetch", "cargo run --offline");
    assert!(!case.has("../home/.cargo/registry"));
}

fn go(case: &Case) {
    case.write("../example.com/tiny@v1.0.0/tiny.go", "package tiny");
    case.write("../registry/example.com/tiny/@v/v1.0.0.mod", "module example.com/tiny");
    case.write("../registry/example.com/tiny/@v/v1.0.0.info", r#"{"Version": "v1.0.0"}"#);
    let pack = "import zipfile; zipfile.ZipFile('registry/example.com/tiny/@v/v1.0.0.zip', 'w').write('example.com/tiny@v1.0.0/tiny.go')";
    case.host(&format!("cd ..; python3 -c \"{pack}\"; go env -w GOPROXY=https://a.test GOSUMDB=off"))
        .succeeds();
    case.write("../home/.netrc", "machine a.test login me password made-up-key\n");
    case.write("go.mod", "module app\ngo 1.19\nrequire example.com/tiny v1.0.0\n");
    installs(case, "go", "", "go mod download example.com/tiny", "GOPROXY=off go build example.com/tiny");
    case.host("$CD home rm $($CD home ls | awk 'NR > 1 { print $1 }')").succeeds();
}

fn java(case: &Case) {
    let (model, names) = (
        "<modelVersion>4.0.0</modelVersion>",
        "<groupId>a</groupId><artifactId>b</artifactId><version>1</version>",
    );
    case.write(
        "../registry/a/b/1/b-1.pom",
        &format!("<project>{model}{names}<packaging>pom</packaging></project>"),
    );
    case.write(
        "pom.xml",
        &format!("<project>{model}<parent>{names}</parent><artifactId>c</artifactId></project>"),
    );
    let settings = "<settings><mirrors><!-- <mirror><id>old</id><url>https://b.test/</url></mirror> -->
        <mirror><id>ours</id><url>https://a.test/</url><mirrorOf>*</mirrorOf></mirror></mirrors>
        <servers><server><id>ours</id><username>me</username><password>made-up-key</password></server></servers></settings>";
    case.write("../home/.m2/settings.xml", settings);
    installs(case, "java", "", "mvn -B validate", "mvn -B --offline validate");
}

fn github_is_fetched_from_and_not_pushed_to(case: &Case) {
    let site = Site::services(case, &["github.com", "api.github.com"]);
    case.host("git init -q; $RUN git commit -q --allow-empty -m one; git clone -q --bare . ../registry/me/app
        cd ../registry/me/app; git update-server-info; cd info; for kind in upload receive; do cp refs \"refs?service=git-$kind-pack\"; done").succeeds();
    let run = |script: &str| {
        case.host(&format!("GITHUB_TOKEN=made-up-key $RUN --profile github {} -- {script}", site.flags))
    };
    run("git clone -q https://github.com/me/app copy").succeeds();
    run("curl -fsS -d x https://github.com/me/app/git-receive-pack").fails().says("blocked");
    run("curl -fsS -d x https://api.github.com/repos/me/app/issues").fails().says("blocked");
    assert!(site.seen().iter().all(|request| request["method"] == "GET"));
}
