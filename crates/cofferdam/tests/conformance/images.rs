//! The image store: importing, and what a hostile or damaged image cannot do.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use cofferdam_image::Store;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Case, Finish, Ran, children, eventually, kill, status_field};

crate::cases![
    a_directory_and_its_archives_give_one_image[Container],
    layouts_and_saved_images_give_one_image[Container],
    awkward_entries_give_the_expected_tree[Container],
    the_host_gets_no_owner_set_id_bit_or_device[Container],
    links_lead_no_layer_out_of_the_tree[Container],
    links_lead_no_import_out_of_a_layout[Container],
    differing_sizes_are_refused[Container],
    size_and_files_are_limited[Container],
    a_corrupt_import_changes_nothing[Container],
    the_unpacker_is_jailed[Container, Privilege],
    a_killed_import_is_swept_and_a_live_one_is_not[Container],
    imports_and_removals_may_race[Container],
    a_tree_in_use_survives_removal[Container],
];

/// Python, with the functions of `programs/images.py`.
pub fn python(case: &Case, script: &str) -> Command {
    let mut command = case.command(&[], "python3");
    command.args(["-c", &format!("{}\n{script}", include_str!("programs/images.py"))]);
    command
}

#[track_caller]
pub fn make(case: &Case, script: &str) -> String {
    python(case, script).finish().succeeds().out
}

pub fn command(case: &Case, words: &str) -> Command {
    let mut command = case.command(&[], &case.binary);
    command.arg("image").args(words.split(' '));
    command
}

#[track_caller]
pub fn image(case: &Case, words: &str) -> Ran {
    command(case, words).finish()
}

/// Imports or pulls, and returns the report.
#[track_caller]
pub fn add(case: &Case, words: &str) -> Value {
    serde_json::from_str(&image(case, &format!("{words} --json")).succeeds().out).unwrap()
}

fn store(case: &Case) -> PathBuf {
    case.home.join(".local/state/cofferdam/images")
}

pub fn count(case: &Case, directory: &str) -> usize {
    store(case).join(directory).read_dir().map_or(0, Iterator::count)
}

pub fn root(case: &Case, name: &str) -> PathBuf {
    Store::open(&store(case)).unwrap().get(name).unwrap().root
}

/// Runs a script in an image's tree, on the host.
#[track_caller]
pub fn within(case: &Case, name: &str, script: &str) -> Ran {
    case.host(&format!("cd {}; {script}", root(case, name).display()))
}

/// The command fails with this message, and leaves the store as it was.
#[track_caller]
pub fn refused(case: &Case, words: &str, message: &str) {
    let state = || (image(case, "ls --json").succeeds().out, count(case, "trees"), count(case, "work"));
    let before = state();
    image(case, words).exits(125).says(message);
    assert_eq!(state(), before);
}

fn a_directory_and_its_archives_give_one_image(case: &Case) {
    case.host(
        "mkdir -p tree/etc; echo text > tree/etc/file; ln tree/etc/file tree/hard; ln -s /etc//file tree/soft
        mkfifo tree/fifo; tar --owner 0 --group 0 --format=posix -C tree -cf plain .; gzip < plain > gzip; zstd < plain > zstd",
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

fn the_host_gets_no_owner_set_id_bit_or_device(case: &Case) {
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
