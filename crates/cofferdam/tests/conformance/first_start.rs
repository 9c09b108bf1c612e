//! The first microVM takes one command.

use std::fs;

use crate::images::make;
use crate::pulls::serve;
use crate::support::{Case, Finish, Suite, unused_address};

crate::cases![
    one_command_gets_a_kernel_and_an_image[Microvm, Shell],
    one_message_names_all_that_is_missing[Container, Privilege],
];

fn one_command_gets_a_kernel_and_an_image(case: &Case) {
    let address = unused_address();
    let _server = serve(case, address, "");
    let entries = "entry('bin/uname', open('/bin/busybox', 'rb').read(), mode=0o755), \
        entry('etc/passwd', b'app:x:7:7::/:/bin/sh')";
    make(case, &format!("push('http://{address}:5000', image([tar({entries})]))"));
    fs::copy(Suite::fixtures().join("kernel.deb"), case.top.join("kernel.deb")).unwrap();
    // These stand in for the distribution's archive.
    case.write("../apt/apt-cache", "#!/bin/sh\ncase $1 in pkgnames) echo linux-image-cloud-amd64 ;; *) echo Depends: linux-image-6.12.1-cloud-amd64 ;; esac");
    case.write("../apt/apt-get", &format!("#!/bin/sh\ncp {}/kernel.deb .", case.top.display()));
    case.host("chmod +x ../apt/*; rm -r ~/.local").succeeds();

    let flags = case.tier.flags().join(" ").replace("--image busybox", "");
    let run = || {
        let script = format!("PATH={}/apt:$PATH $CD run {flags} -- uname -r", case.top.display());
        case.command(&[], "sh")
            .args(["-c", &script])
            .env("COFFERDAM_IMAGE", format!("{address}:5000/app"))
            .finish()
    };
    let first = run().succeeds().says("as the guest kernel").says(&format!("pulled {address}:5000/app"));
    assert!(first.out.starts_with("6.12."), "{first:?}");
    run().prints(first.out.trim_end()).never_says("pull").never_says("kernel");
}

fn one_message_names_all_that_is_missing(case: &Case) {
    let hide = r#"for name in mke2fs qemu-system-x86_64; do mount --bind /dev/null $(command -v $name); done; exec "$@""#;
    let mut command = case.command(&["unshare", "--mount", "sh", "-ec", hide, "sh"], &case.binary);
    let ran = command
        .env("PATH", "/usr/sbin:/usr/bin")
        .args(["run", "--isolation", "microvm", "true"])
        .finish()
        .exits(125);
    ran.says("mke2fs").says("apt install qemu-system-x86 e2fsprogs").never_says("pull");
}
