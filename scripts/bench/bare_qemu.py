"""QEMU with no Cofferdam: the least that it can do, and the least that a sandbox needs of it."""

import shutil
import subprocess
import time
from pathlib import Path

from measuring import can_use_kvm

# It waits until the last disk starts with a word, so that it can be saved before it has used the others.
INIT = """#!/bin/busybox sh
/bin/busybox mount -t proc none /proc
mount -t devtmpfs none /dev
for module in /modules/*; do case $module in *vsock*) ;; *) insmod $module ;; esac; done
while read word < /dev/vdd || exit; [ "$word" != go ]; do [ "$told" ] || echo waiting; told=yes; done
mkdir /image /work /shares /merged
mount -t ext4 -o ro /dev/vda /image && mount -t ext4 /dev/vdb /work && mount -t ext4 /dev/vdc /shares &&
  mkdir /work/upper /work/work && mount -t overlay -o lowerdir=/image,upperdir=/work/upper,workdir=/work/work none /merged &&
  chroot /merged /true && echo done
"""


def machine(kernel: Path, initramfs: str, init: str) -> list[str]:
    """The guest's kernel panics when its first process exits, and that ends the machine."""
    has_kvm = can_use_kvm()
    khz = float(Path("/proc/cpuinfo").read_text().split("bogomips")[1].split()[1]) * 500
    clocks = "" if has_kvm else f"tsc_early_khz={khz:.0f} tsc=reliable no_timer_check"
    words = [shutil.which("qemu-system-x86_64") or "qemu", "-nodefaults", "-no-user-config", "-display", "none"]
    words += ["-no-reboot", "-nic", "none", "-M", "microvm,rtc=on", "-m", "2208M", "-initrd", initramfs]
    words += ["-accel", "kvm", "-cpu", "host"] if has_kvm else ["-accel", "tcg", "-cpu", "max"]
    settings = f"quiet pci=off panic=-1 reboot=t cryptomgr.notests {clocks} {init}"
    return [*words, "-kernel", str(kernel), "-append", settings]


def empty(kernel: Path) -> list[str]:
    """It has no device. `bin/true` is in the current directory."""
    subprocess.run("find bin | cpio --quiet -o -H newc > empty.cpio", shell=True, check=True)
    return machine(kernel, "empty.cpio", "rdinit=/bin/true")


def with_disks(kernel: Path) -> tuple[list[str], list[str]]:
    """One boots, and one is restored. Each then mounts three disks and a layer, and runs a command."""
    Path("init").write_text(INIT)
    prepare = f"""chmod +x init; cp /bin/busybox bin/; mkdir image proc; cp bin/true image/
        (cat {kernel.with_name("initramfs")}; find init bin proc | cpio --quiet -o -H newc) > disks.cpio
        mke2fs -q -t ext4 -O ^has_journal -d image disk 16M; echo go > go; echo wait > wait; truncate -s 4096 go wait"""
    subprocess.run(prepare, shell=True, check=True, stdout=subprocess.DEVNULL)

    def command(last_disk: str, memory: str, console: str) -> list[str]:
        words = [*machine(kernel, "disks.cpio", "console=ttyS0 rdinit=/init"), "-serial", f"file:{console}"]
        for index, disk in enumerate(["disk", "disk", "disk", last_disk]):
            words += ["-drive", f"if=none,id=d{index},format=raw,snapshot=on,file={disk}"]
            words += ["-device", f"virtio-blk-device,drive=d{index}"]
        return [*words, "-object", f"memory-backend-{memory},id=ram,size=2208M", "-M", "memory-backend=ram"]

    shared = "migrate_set_capability x-ignore-shared on\n"
    saving = [*command("wait", "file,mem-path=memory,share=on", "saving"), "-monitor", "stdio"]
    with subprocess.Popen(saving, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as saver:
        while saver.poll() is None and not (Path("saving").exists() and b"waiting" in Path("saving").read_bytes()):
            time.sleep(0.1)
        saver.communicate(f'{shared}migrate "exec:cat > saved"\nquit\n')
    Path("orders.in").write_text(f'{shared}migrate_incoming "exec:cat saved"\n')
    Path("orders.out").touch()
    cold = command("go", "ram", "console")
    warm = [
        *command("go", "file,mem-path=memory,share=off", "console"),
        "-incoming",
        "defer",
        "-monitor",
        "pipe:orders",
    ]
    for words in cold, warm:
        subprocess.run(words, check=True, timeout=60)
        if b"done" not in Path("console").read_bytes():
            raise SystemExit(f"bare QEMU failed: {Path('console').read_text()}")
    return cold, warm
