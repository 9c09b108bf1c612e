//! The image store: importing, pulling, and what a hostile or damaged image cannot do.

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use cofferdam_image::Store;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Case, Finish, Pty, Ran, children, eventually, kill, status_field, unused_address};

crate::cases![
    a_directory_and_its_archives_give_one_image[Container],
    layouts_and_saved_images_give_one_image[Container],
    awkward_entries_give_the_expected_tree[Container],
    owners_set_id_bits_and_devices_are_dropped[Container],
    links_lead_no_layer_out_of_the_tree[Container],
    links_lead_no_import_out_of_a_layout[Container],
    differing_sizes_are_refused[Container],
    size_and_files_are_limited[Container],
    a_corrupt_import_changes_nothing[Container],
    the_unpacker_is_jailed[Container, Privilege],
    a_killed_import_is_swept_and_a_live_one_is_not[Container],
    imports_and_removals_may_race[Container],
    a_tree_in_use_survives_removal[Container],
    pull_chooses_the_platform[Container],
    pull_takes_an_empty_docker_config_as_none[Container],
    pull_verifies_every_digest[Container],
    pull_logs_in_with_a_password[Container],
    pull_logs_in_with_a_token_that_redirects_do_not_get[Container],
    pull_verifies_the_certificate[Container],
    a_terminal_shows_progress[Container],
];

/// Python, with the functions of `programs/images.py`.
fn python(case: &Case, script: &str) -> Command {
    let mut command = case.command(&[], "python3");
    command.args(["-c", &format!("{}\n{script}", include_str!("programs/images.py"))]);
    command
}

#[track_caller]
fn make(case: &Case, script: &str) -> String {
    python(case, script).finish().succeeds().out
}

fn command(case: &Case, words: &str) -> Command {
    let mut command = case.command(&[], &case.binary);
    command.arg("image").args(words.split(' '));
    command
}

#[track_caller]
fn image(case: &Case, words: &str) -> Ran {
    command(case, words).finish()
}

/// Imports or pulls, and returns the report.
#[track_caller]
fn add(case: &Case, words: &str) -> Value {
    serde_json::from_str(&image(case, &format!("{words} --json")).succeeds().out).unwrap()
}

fn store(case: &Case) -> PathBuf {
    case.home.join(".local/state/cofferdam/images")
}

fn count(case: &Case, directory: &str) -> usize {
    store(case).join(directory).read_dir().map_or(0, Iterator::count)
}

fn root(case: &Case, name: &str) -> PathBuf {
    Store::open(&store(case)).unwrap().get(name).unwrap().root
}

/// Runs a script in an image's tree, on the host.
#[track_caller]
fn within(case: &Case, name: &str, script: &str) -> Ran {
    case.host(&format!("cd {}; {script}", root(case, name).display()))
}

/// The command fails with this message, and leaves the store as it was.
#[track_caller]
fn refused(case: &Case, words: &str, message: &str) {
    let state = || (image(case, "ls --json").succeeds().out, count(case, "trees"), count(case, "work"));
    let before = state();
    image(case, words).exits(125).says(message);
    assert_eq!(state(), before);
}

fn a_directory_and_its_archives_give_one_image(case: &Case) {
    case.host(
        "mkdir -p tree/etc; echo text > tree/etc/file; ln tree/etc/file tree/hard; ln -s /etc//file tree/soft
        mkfifo tree/fifo; tar --format=posix -C tree -cf plain .; gzip < plain > gzip; zstd < plain > zstd",
    )
    .succeeds();
    let digests = ["tree", "plain", "gzip", "zstd"]
        .map(|path| add(case, &format!("import {path} {path}"))["digest"].clone());
    assert!(digests.iter().all(|digest| *digest == digests[0]), "{digests:?}");
    within(case, "tree", "ls; cat hard; stat -c %h hard; readlink soft")
        .prints("etc\nhard\nsoft\ntext\n2\n/etc//file");
    assert_eq!(image(case, "ls").succeeds().out.lines().count(), 5);

    image(case, "rm tree plain gzip").succeeds();
    assert_eq!(count(case, "trees"), 1);
    image(case, "rm zstd").succeeds();
    assert_eq!(count(case, "trees"), 0);
    image(case, "ls --json").prints("[]");
    refused(case, "rm zstd", "none of that name");
    refused(case, "import ../name tree", "not valid");
    refused(case, "import name ../home", "holds the image store");
}

fn layouts_and_saved_images_give_one_image(case: &Case) {
    make(case, "layout('oci', two_platforms()); saved('docker', sample())");
    case.host("tar -C oci -cf oci.tar .; mv docker/0/layer.tar docker/shared; ln -s ../shared docker/0/layer.tar; tar -C docker -czf docker.tgz .").succeeds();
    for path in ["oci", "oci.tar", "docker", "docker.tgz"] {
        let config = json!({ "env": ["A=1"], "user": "app", "working_directory": "/srv" });
        assert_eq!(add(case, &format!("import {path} {path}"))["config"], config);
        within(case, path, "find . | sort; cat which").prints(".\n./opaque\n./which\nhost");
    }
    assert_eq!(count(case, "trees"), 1);
    add(case, "import other oci --platform linux/s390x");
    within(case, "other", "cat which").prints("other");
}

fn awkward_entries_give_the_expected_tree(case: &Case) {
    let long = format!("{}/{}", "d".repeat(79), "f".repeat(120));
    for form in ["PAX_FORMAT", "GNU_FORMAT"] {
        let entries = format!(
            "link('early', '{long}'), entry('{long}', b'long'), directory('usr/lib', mtime=77), \
             symlink('lib', '/usr/lib'), entry('lib/through', b'through')"
        );
        make(case, &format!("write('layer', tar({entries}, form=tarfile.{form}))"));
        add(case, "import one layer");
        within(
            case,
            "one",
            &format!("test early -ef {long}; cat early usr/lib/through; stat -c %Y usr/lib lib early"),
        )
        .prints("longthrough77\n1000\n1000");
    }
}

fn owners_set_id_bits_and_devices_are_dropped(case: &Case) {
    make(
        case,
        "write('layer', tar(entry('set-id', mode=0o6751, pax_headers={'SCHILY.xattr.user.a': 'b'}), \
         entry('shut', mode=0), directory('dir', mode=0o2005), entry('dir/in'), directory('tmp', mode=0o1777), \
         entry('null', type=tarfile.CHRTYPE, devmajor=1, devminor=3), link('twin', 'null')))",
    );
    add(case, "import one layer");
    within(case, "one", "stat -c '%n %a' *").prints("dir 705\nset-id 751\nshut 400\ntmp 1777");
    within(case, "one", "find . ! -uid $(id -u) -o ! -gid $(id -g)").prints("");
    assert!(rustix::fs::getxattr(root(case, "one").join("set-id"), "user.a", &mut [0; 8][..]).is_err());
}

fn links_lead_no_layer_out_of_the_tree(case: &Case) {
    let canary = || {
        [case.top.clone(), case.top.join("outside")].map(|path| {
            path.metadata().map(|file| (file.mode(), file.nlink(), file.ctime(), file.ctime_nsec())).unwrap()
        })
    };
    let before = canary();
    // The control: the same path within the tree is what each entry reaches.
    for (entry, check) in [
        ("entry('top/outside', b'changed')", "grep changed .$TOP/outside"),
        ("entry('file', b'changed')", "grep changed file; grep inside .$TOP/outside"),
        ("entry('top/.wh.outside')", "test ! -e .$TOP/outside"),
        ("entry('top/.wh..wh..opq')", "test ! -e .$TOP/outside"),
        ("directory('top', mode=0o777)", "test ! -L top"),
        ("link('hard', 'file', mode=0o777)", "test -L hard"),
        ("link('hard', 'top/outside')", "grep inside hard"),
    ] {
        let top = case.top.display();
        let lower = format!(
            "entry('{top}/outside', b'inside'), symlink('top', '{top}'), symlink('file', '{top}/outside')"
        );
        make(case, &format!("layout('oci', image([tar({lower}), tar({entry})]))"));
        add(case, "import one oci");
        within(case, "one", &format!("TOP={top}; {check}")).succeeds();
        assert_eq!(canary(), before, "{entry}");
    }
}

fn links_lead_no_import_out_of_a_layout(case: &Case) {
    make(case, "saved('docker', sample())");
    add(case, "import one docker");
    case.host("mv docker/0/layer.tar moved; ln -s $PWD/moved docker/0/layer.tar; tar -C docker -cf saved .")
        .succeeds();
    refused(case, "import two docker", "leads out of the image");
    refused(case, "import two saved", "leads out of the image");
}

fn differing_sizes_are_refused(case: &Case) {
    make(
        case,
        "hidden = tar(entry(os.path.abspath('../outside'), b'changed'))
for name, plain, extended in [('same', 1024, 1024), ('more', 0, 1024), ('less', 1024, 0)]:
    info, _ = entry('file', size=plain, pax_headers={'size': str(extended)})
    write(name, info.tobuf() + hidden)",
    );
    add(case, "import one same");
    within(case, "one", "ls").prints("file");
    refused(case, "import one more", "sizes differ");
    refused(case, "import one less", "sizes differ");
}

fn size_and_files_are_limited(case: &Case) {
    make(
        case,
        "write('big', gzip.compress(tar(entry('zeros', bytes(3 << 20))))); write('deep', tar(entry('a/' * 20 + 'b')))",
    );
    refused(case, "import one big --max-size 2M", "--max-size");
    add(case, "import one big --max-size 4M");
    refused(case, "import one deep --max-files 20", "--max-files");
    add(case, "import one deep --max-files 21");
}

fn a_corrupt_import_changes_nothing(case: &Case) {
    make(
        case,
        "good = tar(entry('a', bytes(2048)), entry('b')); packed = gzip.compress(good)
write('good', packed); write('sum', packed[:-8] + bytes(8)); write('empty', b''); write('text', b'text')
write('within', good[:1000]); write('between', good[:2560])
saved('docker', sample()); write('docker/1/layer.tar', good)",
    );
    add(case, "import one good");
    for (path, message) in [
        ("sum", "checksum"),
        ("empty", "cut short"),
        ("text", "not a tar archive"),
        ("within", "cut short"),
        ("between", "cut short"),
        ("docker", "its digest is"),
    ] {
        refused(case, &format!("import one {path}"), message);
    }
}

/// An import that has unpacked one file, and waits on a FIFO for the end of its archive.
fn stalled_import(case: &Case, name: &str) -> (Child, fs::File) {
    make(
        case,
        &format!("write('layer', tar(entry('{name}'), entry('rest', bytes(1 << 20)))); os.mkfifo('{name}')"),
    );
    let child = command(case, &format!("import {name} {name}")).spawn().unwrap();
    let mut input = fs::File::options().write(true).open(case.workspace.join(name)).unwrap();
    input.write_all(&fs::read(case.workspace.join("layer")).unwrap()).unwrap();
    eventually("the first file", || {
        let mut work = store(case).join("work").read_dir().unwrap().flatten();
        work.find(|work| work.path().join("root").join(name).exists())
    });
    (child, input)
}

fn the_unpacker_is_jailed(case: &Case) {
    let (import, input) = stalled_import(case, "one");
    let unpacker = children(children(import.id())[0])[0];
    for (field, value) in [("Seccomp", "2"), ("NoNewPrivs", "1"), ("CapEff", "0000000000000000")] {
        assert_eq!(status_field(unpacker, field).unwrap(), value);
    }
    assert!(!status_field(unpacker, "Uid").unwrap().starts_with("0\t"));
    let namespace = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/net")).unwrap();
    assert_ne!(namespace(unpacker), namespace(import.id()));
    let visible =
        fs::read_dir(format!("/proc/{unpacker}/root")).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(visible.collect::<Vec<_>>(), ["tree"]);
    drop(input);
    import.finish().succeeds();
}

fn a_killed_import_is_swept_and_a_live_one_is_not(case: &Case) {
    let (live, input) = stalled_import(case, "live");
    let (killed, _input) = stalled_import(case, "killed");
    kill(killed.id(), Signal::KILL);
    killed.finish().exits(-9);
    image(case, "ls --json").prints("[]");
    assert_eq!((count(case, "work"), count(case, "trees")), (2, 0));
    add(case, "import other layer");
    assert_eq!(count(case, "work"), 1);
    drop(input);
    live.finish().succeeds();
    assert_eq!((count(case, "work"), count(case, "trees")), (0, 2));
}

fn imports_and_removals_may_race(case: &Case) {
    make(case, "write('layer', tar(entry('file', b'text')))");
    let racers = ["a", "b", "c", "d"].map(|name| {
        let script = r#"for round in 1 2 3; do "$0" image import $1 layer; "$0" image ls; "$0" image rm $1; done
            "$0" image import same layer"#;
        case.command(&[], "sh").args(["-ec", script, &case.binary, name]).spawn().unwrap()
    });
    for racer in racers {
        racer.finish().succeeds();
    }
    within(case, "same", "cat file").prints("text");
    assert_eq!((count(case, "names"), count(case, "trees"), count(case, "work")), (1, 1, 0));
}

fn a_tree_in_use_survives_removal(case: &Case) {
    make(case, "write('old', tar(entry('old'))); write('new', tar(entry('new')))");
    add(case, "import one old");
    let held = Store::open(&store(case)).unwrap().get("one").unwrap();
    add(case, "import one new");
    image(case, "rm one").succeeds();
    let file = held.root.join("old");
    assert!(file.exists() && held.derived.is_dir());
    drop(held);
    add(case, "import one new");
    assert!(!file.exists());
}

/// A process that listens on loopback until this is dropped.
struct Server(Child);

impl Server {
    fn start(command: &mut Command, address: Ipv4Addr, port: u16) -> Self {
        let server = Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        eventually("the server to listen", || TcpStream::connect((address, port)).ok());
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Debian's registry, on port 5000. `settings` follows the address in the `http` section.
fn serve(case: &Case, address: Ipv4Addr, settings: &str) -> Server {
    let storage = format!("storage:\n  filesystem:\n    rootdirectory: {}/data", case.workspace.display());
    case.write(
        "registry.yml",
        &format!("version: 0.1\n{storage}\nhttp:\n  addr: {address}:5000\n{settings}"),
    );
    Server::start(case.command(&[], "docker-registry").args(["serve", "registry.yml"]), address, 5000)
}

/// A registry that holds `app`, for two platforms.
fn registry(case: &Case, settings: &str) -> (Server, Ipv4Addr) {
    let address = unused_address();
    let server = serve(case, address, settings);
    make(case, &format!("push('http://{address}:5000', two_platforms())"));
    (server, address)
}

fn log_in(case: &Case, directory: &str, registry: &str, login: Value) {
    case.write(&format!("{directory}/config.json"), &json!({ "auths": { registry: login } }).to_string());
}

fn pull_takes_an_empty_docker_config_as_none(case: &Case) {
    let (_server, address) = registry(case, "");
    for text in ["", "\r\n", "\u{feff}{}"] {
        case.write("../home/.docker/config.json", text);
        add(case, &format!("pull {address}:5000/app"));
    }
}

fn pull_chooses_the_platform(case: &Case) {
    let (_server, address) = registry(case, "");
    let app = format!("{address}:5000/app");
    let pulled = add(case, &format!("pull {app}"));
    within(case, &format!("{app}:latest"), "ls; cat which").prints("opaque\nwhich\nhost");
    let pinned = add(case, &format!("pull {app}@{} --name pinned", pulled["manifest"].as_str().unwrap()));
    assert_eq!(pinned["digest"], pulled["digest"]);
    add(case, &format!("pull {app} --platform linux/s390x"));
    within(case, &app, "cat which").prints("other");
    refused(case, &format!("pull {app} --platform linux/mips"), "linux/s390x");
    refused(case, &format!("pull {app}:missing"), "404");
}

fn pull_verifies_every_digest(case: &Case) {
    let (_server, address) = registry(case, "");
    let pull = format!("pull {address}:5000/app");
    let digests = make(
        case,
        "manifest = image(sample())['digest']; parts = json.loads(BLOBS[manifest][1])
print(two_platforms()['digest'], manifest, parts['config']['digest'], parts['layers'][1]['digest'])",
    );
    for digest in digests.split_whitespace() {
        let path = format!("data/docker/registry/v2/blobs/sha256/{}/{}/data", &digest[7..9], &digest[7..]);
        let path = case.workspace.join(path);
        let good = fs::read(&path).unwrap();
        // Neither change alters the meaning: white space in JSON, and the time in a gzip header.
        let index = if good[0] == b'{' { good.iter().position(|byte| *byte == b' ').unwrap() } else { 4 };
        fs::write(&path, [&good[..index], b"\n", &good[index + 1..]].concat()).unwrap();
        refused(case, &format!("{pull}@{}", &digests[..71]), &format!("not {digest}"));
        fs::write(&path, good).unwrap();
    }
    add(case, &pull);
}

fn pull_logs_in_with_a_password(case: &Case) {
    case.write("passwords", "user:$2b$04$KSEAp4Qz4DsLRxwO5XdBFOyOELIg4ju87qhAWyAQxgJvQdCvIepcS\n");
    let (_server, address) = registry(case, "auth:\n  htpasswd:\n    realm: test\n    path: passwords\n");
    let (host, pull) = (format!("{address}:5000"), format!("pull {address}:5000/app"));
    log_in(case, "../home/.docker", &format!("{address}:5001"), json!({ "auth": "dXNlcjpzZWNyZXQ=" }));
    refused(case, &pull, "put a login under `auths`");
    log_in(case, "../home/.docker", &host, json!({ "username": "user", "password": "wrong" }));
    refused(case, &pull, "401");
    log_in(case, "elsewhere", &format!("https://{host}/v1/"), json!({ "auth": "dXNlcjpzZWNyZXQ=" }));
    command(case, &pull).env("DOCKER_CONFIG", "elsewhere").finish().succeeds();
}

fn pull_logs_in_with_a_token_that_redirects_do_not_get(case: &Case) {
    let (_server, address) = registry(case, "");
    let _front = Server::start(
        &mut python(case, &format!("token_front('{address}', 'http://{address}:5000')")),
        address,
        5001,
    );
    let pull = format!("pull {address}:5001/app");
    refused(case, &pull, "401");
    log_in(
        case,
        "../home/.docker",
        &format!("{address}:5001"),
        json!({ "username": "user", "password": "secret" }),
    );
    add(case, &pull);
}

fn pull_verifies_the_certificate(case: &Case) {
    let (plain, address) = registry(case, "");
    drop(plain);
    case.host(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate \
         -subj /CN=test -addext subjectAltName=IP:{address} -addext basicConstraints=CA:FALSE"
    ))
    .succeeds();
    let _server = serve(case, address, "  tls:\n    certificate: certificate\n    key: key\n");
    let pull = format!("pull {address}:5000/app");
    refused(case, &pull, "certificate");
    command(case, &pull).env("SSL_CERT_FILE", "certificate").finish().succeeds();
}

fn a_terminal_shows_progress(case: &Case) {
    let (_server, address) = registry(case, "");
    let (pty, pull) = (Pty::open(), format!("pull {address}:5000/app"));
    let mut with_terminal = case.command(&["env", "TERM=xterm"], &case.binary);
    let child = pty.spawn(with_terminal.arg("image").args(pull.split(' ')));
    pty.expect("layer 1 of 2 [");
    child.finish().succeeds();
    assert_eq!(image(case, &format!("{pull} --platform linux/s390x")).succeeds().err, "");
}
