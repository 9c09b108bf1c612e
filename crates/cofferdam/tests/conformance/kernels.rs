//! The store of guest kernels, filled from a real Debian package.

use std::fs;

use serde_json::Value;

use crate::support::{Case, Finish, Ran, Suite};

crate::cases![
    a_package_is_added_listed_and_removed [Container, UserCaller],
    a_kernel_file_is_added_with_its_modules [Container, UserCaller],
    every_payload_format_gives_the_same_kernel [Container, UserCaller],
    damaged_input_leaves_the_store_as_it_was [Container, UserCaller],
    without_a_path_apt_supplies_another_branch [Container, UserCaller],
];

/// Puts the package in the workspace, unpacks it into `root`, and returns its kernel's version.
fn unpack(case: &Case) -> String {
    fs::copy(Suite::fixtures().join("kernel.deb"), case.workspace.join("kernel.deb")).unwrap();
    let script = "dpkg-deb -x kernel.deb root; [ -d root/lib ] || mv root/usr/lib root; ls root/lib/modules";
    case.host(script).succeeds().out.trim().to_owned()
}

fn add(case: &Case, arguments: &str) -> Ran {
    case.command(&[], &case.binary).args(["kernel", "add"]).args(arguments.split_whitespace()).finish()
}

fn list(case: &Case) -> Value {
    let report = case.cofferdam(&["kernel", "ls", "--json"]).succeeds().out;
    serde_json::from_str::<Value>(&report).unwrap()["kernels"].take()
}

fn stored(case: &Case, file: &str) -> String {
    list(case)[0][file].as_str().unwrap().to_owned()
}

fn a_package_is_added_listed_and_removed(case: &Case) {
    let version = unpack(case);
    case.cofferdam(&["kernel", "ls"]).prints("").says("cofferdam kernel add");
    case.host("umask 077; ../cofferdam kernel add kernel.deb & ../cofferdam kernel add kernel.deb; wait $!")
        .prints(&format!("{version}\n{version}"));
    case.cofferdam(&["kernel", "ls"]).prints(&format!("{version} (current)"));

    let (image, initramfs) = (stored(case, "image"), stored(case, "initramfs"));
    case.host(&format!("stat -c %a {image}; head -c 4 {image}")).prints("644\n\x7fELF");
    assert_eq!(fs::metadata(&initramfs).unwrap().len() % 4, 0);
    let by_modprobe = case.host(&format!(
        r#"depmod -b root {version}; echo modules
           modprobe -C /dev/null -d root -S {version} --show-depends -a \
             virtio_mmio virtio_blk virtio_console overlay vmw_vsock_virtio_transport virtio_rng |
           sed -n 's|^insmod .*/\(.*\.ko\).*|\1|p' | tr - _ |
           awk '!seen[$0]++ {{ printf "modules/%02d-%s\n", count++, $0 }}'"#
    ));
    case.host(&format!("cpio --quiet -t < {initramfs}")).prints(by_modprobe.succeeds().out.trim_end());
    case.host(&format!(
        "cpio -i < {initramfs}; xz -dc $(find root -name overlay.ko.xz) | cmp - modules/*overlay.ko"
    ))
    .succeeds();

    case.cofferdam(&["kernel", "rm", "../kernels"]).exits(125).says("none of that version");
    case.cofferdam(&["kernel", "rm", &version]).succeeds();
    assert!(list(case)[0].is_null() && !case.has(&image));
}

fn a_kernel_file_is_added_with_its_modules(case: &Case) {
    let version = unpack(case);
    add(case, &format!("root/boot/vmlinuz-{version}")).prints(&version);
    let first = list(case);
    case.host(&format!("cp {} elf", stored(case, "image"))).succeeds();
    add(case, "elf").exits(125).says("--modules");
    add(case, "elf --modules root/boot").exits(125).says("no modules.builtin");
    add(case, &format!("elf --modules root/lib/modules/{version}")).prints(&version);

    // Ubuntu has the kernel in one package and its modules in another.
    case.host(&format!(
        "tar -C root -c boot | zstd -1 > data.tar.zst; ar rc image.deb data.tar.zst
         tar -C root -cf data.tar lib; ar rc linux-modules-{version}_1_amd64.deb data.tar"
    ))
    .succeeds();
    add(case, "image.deb").prints(&version);
    assert_eq!(list(case), first);
}

fn every_payload_format_gives_the_same_kernel(case: &Case) {
    let version = unpack(case);
    add(case, &format!("root/boot/vmlinuz-{version}")).succeeds();
    let (first, image) = (list(case), stored(case, "image"));
    let size = u32::try_from(fs::metadata(&image).unwrap().len()).unwrap().to_le_bytes();
    for tool in ["gzip -1", "xz --check=crc32 --x86 --lzma2=preset=0", "lz4 -l", "zstd -1 --long=27"] {
        case.host(&format!("cat {image} | {tool} > payload")).succeeds();
        let mut payload = fs::read(case.workspace.join("payload")).unwrap();
        if !tool.starts_with("gzip") {
            payload.extend(size);
        }
        let mut header = vec![0; 5 * 512];
        header[0x202..0x206].copy_from_slice(b"HdrS");
        header[0x24c..0x250].copy_from_slice(&u32::try_from(payload.len()).unwrap().to_le_bytes());
        fs::write(case.workspace.join("bzImage"), [header, payload].concat()).unwrap();
        add(case, "bzImage --modules root").prints(&version);
        assert_eq!(list(case), first, "{tool}");
    }
}

fn damaged_input_leaves_the_store_as_it_was(case: &Case) {
    let kernel = format!("root/boot/vmlinuz-{}", unpack(case));
    add(case, &kernel).succeeds();
    let image = stored(case, "image");
    let survey = || case.host("find ~ -printf '%p %s %T@\n' | sort").succeeds().out;
    let before = survey();
    for (make, complaint) in [
        ("true", "No such file"),
        (": > bad", "not a bzImage"),
        ("mkfifo bad", "not a regular file"),
        ("truncate -s 1G bad", "over the limit"),
        ("cp /bin/true bad", "not an x86-64 kernel"),
        ("head -c 100 kernel.deb > bad", "truncated"),
        ("head -c 9000000 kernel.deb > bad", "truncated"),
        (
            "cp kernel.deb bad; echo damage | dd of=bad bs=1 seek=2000000 conv=notrunc",
            "cannot read the kernel",
        ),
        ("tar -cf data.tar root/usr/share; ar rc bad data.tar", "holds no kernel"),
        (&format!("head -c 3000000 {kernel} > bad"), "truncated"),
        (&format!("head -c 30000000 {image} > bad"), "truncated"),
    ] {
        case.host(&format!("rm -f bad; {make}")).succeeds();
        add(case, "bad --modules root").exits(125).says(complaint);
    }
    for (damage, complaint) in [
        ("truncate -s 999 $(find root -name 'overlay.ko*')", "cannot read the module overlay"),
        ("find root -name 'overlay.ko*' -delete", "it lacks overlay"),
    ] {
        case.host(damage).succeeds();
        add(case, &format!("{image} --modules root")).exits(125).says(complaint);
    }
    assert_eq!(survey(), before);
}

fn without_a_path_apt_supplies_another_branch(case: &Case) {
    fs::copy(Suite::fixtures().join("kernel.deb"), case.workspace.join("kernel.deb")).unwrap();
    let run =
        || case.host("mkdir -p tmp; TMPDIR=$PWD/tmp PATH=$PWD/planted:${PWD%/*}/bin ../cofferdam kernel add");
    let stand_in = |name: &str, script: &str| {
        case.write(&format!("planted/{name}"), "#!/bin/sh\nexit 1\n");
        case.write(&format!("../bin/{name}"), &format!("#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n"));
        case.host("chmod +x ../bin/* planted/*").succeeds();
    };
    run().exits(125).says("has no apt-cache").says("pass a Debian or Ubuntu kernel package");
    stand_in("apt-cache", "");
    run().exits(125).says("apt knows no cloud kernel");

    // The newest kernel on offer is of the host's branch.
    stand_in(
        "apt-cache",
        r#"case "$*" in
           pkgnames*) printf 'linux-image-%s\n' cloud-amd64 3.2-cloud-amd64 99.0.1-cloud-amd64 ;;
           *linux-image-cloud-amd64*)
             printf 'Depends: linux-image-%s-cloud-amd64 (= 1)\n' 3.2.1 3.16.1 "$(uname -r | cut -d. -f1,2).9" ;;
           *) echo 'Depends: kmod, linux-modules-3.16.1-cloud-amd64' ;;
           esac"#,
    );
    stand_in("apt-get", "echo 'E: Failed to fetch' >&2; exit 100");
    run().exits(125).says("Failed to fetch").says("apt-get update");
    assert!(list(case)[0].is_null());

    stand_in("apt-get", &format!("echo \"$*\" > {0}/asked; cp {0}/kernel.deb .", case.workspace.display()));
    assert!(run().succeeds().out.starts_with("6.12."));
    assert_eq!(
        case.read("asked"),
        "-qq download linux-image-3.16.1-cloud-amd64 linux-modules-3.16.1-cloud-amd64\n"
    );
    assert_eq!(list(case)[0]["current"], true);
    case.host("ls -A tmp").prints("");
}
