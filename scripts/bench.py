#!/usr/bin/env python3
"""Measures start-up and idle memory beside bubblewrap, interleaved, and prints a Markdown table.

As root, it measures both root and an ordinary user.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ORDINARY_UID = 54321


def contenders(binary: Path, workspace: Path) -> dict[str, list[str]]:
    """Each sees the system read-only, its own /proc, /dev and /tmp, and a writable workspace."""
    bwrap = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--ro-bind", "/", "/"]
    bwrap += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--bind", str(workspace), str(workspace)]
    return {"cofferdam": [str(binary), "run", "--quiet", "--allow", "example.com", "--"], "peer": bwrap}


def start_up_ms(command: list[str], environment: dict[str, str]) -> float:
    # Lets the kernel finish tearing down the last run's namespaces, which would be charged to this one.
    time.sleep(0.03)
    null = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    started = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(command[0], command, environment, file_actions=null), 0)
    elapsed = time.perf_counter() - started
    if status != 0:
        raise SystemExit(f"{command[0]} failed")
    return elapsed * 1000


def medians(commands: dict[str, list[str]], environment: dict[str, str], runs: int) -> dict[str, float]:
    rounds = [{key: start_up_ms(words, environment) for key, words in commands.items()} for _ in range(runs)]
    return {key: statistics.median(each[key] for each in rounds) for key in commands}


def family(pid: int) -> Iterator[int]:
    yield pid
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            is_child = f"\nPPid:\t{pid}\n" in status.read_text()
        except OSError:
            continue
        if is_child:
            yield from family(int(status.parent.name))


def pss_mib(pids: list[int]) -> float:
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def idle_mib(command: list[str], environment: dict[str, str], uid: int) -> float:
    """The PSS of one sandbox's processes, less the workload's. Reading the agent's needs root."""
    with subprocess.Popen([*command, "cat"], stdin=subprocess.PIPE, env=environment, user=uid, group=uid) as sandbox:
        time.sleep(1)
        return pss_mib([pid for pid in family(sandbox.pid) if Path(f"/proc/{pid}/comm").read_text() != "cat\n"])


def row(measure: str, caller: str, figures: dict[str, float]) -> None:
    ours, theirs = figures["cofferdam"], figures["peer"]
    print(f"| {measure} | {caller} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |", flush=True)


def fill(workspace: Path, files: int) -> None:
    for index in range(files):
        directory = workspace / f"{index // 1000}/{index // 10}"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / str(index)).touch()


def measure(binary: Path, uid: int, runs: int, files: int) -> None:
    caller = "root" if uid == 0 else "ordinary user"
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        workspace = top / "project"
        subprocess.run(["git", "init", "-q", workspace], check=True)
        fill(workspace, files)
        shutil.copy(binary, top / "cofferdam")
        if uid != os.getuid():
            subprocess.run(["chown", "-R", f"{uid}:{uid}", top], check=True)
        os.chdir(workspace)
        commands = contenders(top / "cofferdam", workspace)
        environment = {"PATH": os.defpath, "HOME": str(top / "home")}
        time.sleep(2)

        if (child := os.fork()) == 0:
            if uid != os.getuid():
                os.setgroups([])
                os.setgid(uid)
                os.setuid(uid)
            trivial = {key: [*words, "/bin/true"] for key, words in commands.items()}
            row("Start-up, ms", caller, medians(trivial, environment, runs))
            os._exit(0)
        if os.waitpid(child, 0)[1] != 0:
            raise SystemExit(1)
        if os.getuid() == 0:
            row("Idle PSS, MiB", caller, {key: idle_mib(words, environment, uid) for key, words in commands.items()})
        os.chdir("/")


def can_use_kvm() -> bool:
    return not {"vmx", "svm"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def long_lived(binary: Path, store: Path, runs: int) -> None:
    """`exec` beside runc's, review mode in two sizes of workspace, and forks beside cold boots. It needs root."""
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        environment = {"PATH": os.environ["PATH"], "COFFERDAM_HOME": str(store), "HOME": "/nonexistent"}

        def ours(words: str) -> str:
            return subprocess.check_output(
                [binary, *words.split()], env=environment, text=True, stderr=subprocess.DEVNULL
            )

        print("| Measure | Beside | Cofferdam | The other | Ratio |\n|---|---|---|---|---|", flush=True)
        runc = [shutil.which("runc") or "runc", "--root", "state"]
        subprocess.run([*runc, "spec", "--rootless"], check=True)
        Path("rootfs/bin").mkdir(parents=True)
        for applet in "true", "sleep":
            shutil.copy("/bin/busybox", f"rootfs/bin/{applet}")
        bundle = json.loads(Path("config.json").read_text())
        bundle["process"] |= {"terminal": False, "args": ["sleep", "600"]}
        bundle["linux"]["cgroupsPath"] = f"cofferdam-bench-{os.getpid()}"
        Path("config.json").write_text(json.dumps(bundle))
        subprocess.run(
            [*runc, "run", "--detach", "peer"], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        box = ours("create --image busybox --workspace-mode none --timeout 10m").strip()
        try:
            commands = {"cofferdam": [str(binary), "exec", box, "true"], "peer": [*runc, "exec", "peer", "true"]}
            row("`exec true`, ms", "`runc exec`", medians(commands, environment, runs))
        finally:
            subprocess.run([*runc, "delete", "--force", "peer"], check=True)
            ours(f"rm {box}")

        for key, files in ("cofferdam", 100_000), ("peer", 1000):
            fill(Path(key), files)
            commands[key] = [str(binary), "run", "--workspace-mode", "review", "--workspace", key, "true"]
        os.sync()
        row("Start in review mode with 100,000 files, ms", "1,000 files", medians(commands, environment, runs))

        def weigh(sandboxes: list[str]) -> float:
            for sandbox in sandboxes:
                ours(f"exec {sandbox} true")
            total = pss_mib(
                [pid for each in sandboxes for pid in family(json.loads(ours(f"inspect {each} --json"))["pid"])]
            )
            ours(f"rm {' '.join(sandboxes)}")
            return total

        create = (
            "create --isolation microvm --vmm qemu --image busybox --workspace-mode none --memory 512m --timeout 20m"
        )
        create += "" if can_use_kvm() else " --emulate"
        box = ours(create).strip()
        forks = ours(f"fork {box} --count 20").split()
        ours(f"rm {box}")
        memory = {"cofferdam": weigh(forks), "peer": weigh([ours(f"{create} --cold").strip() for _ in range(20)])}
        row("PSS of 20 forks, MiB" + ("" if can_use_kvm() else ", emulated"), "20 cold boots", memory)
        os.chdir("/")


def guests(binary: Path, store: Path, runs: int) -> None:
    """Starts of the other tiers, beside the bare runtime doing the least that it can."""
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        environment = {"PATH": os.environ["PATH"], "COFFERDAM_HOME": str(store), "HOME": "/nonexistent"}
        ours = [str(binary), "run", "--quiet", "--image", "busybox", "--isolation"]
        Path("bin").mkdir()
        shutil.copy("/bin/busybox", "bin/true")
        runsc = [shutil.which("runsc") or "runsc", "--rootless", "--network=none", "--ignore-cgroups", "--root=state"]
        process = {"cwd": "/", "args": ["/bin/true"]}
        Path("config.json").write_text(json.dumps({"root": {"path": "."}, "process": process, "linux": {}}))

        # The bare guest's first process exits at once, and the kernel's panic ends the machine.
        subprocess.run("find bin | cpio --quiet -o -H newc > initramfs", shell=True, check=True)
        cpu = Path("/proc/cpuinfo").read_text()
        has_kvm = can_use_kvm()
        khz = float(cpu.split("bogomips")[1].split()[1]) * 500
        clocks = "" if has_kvm else f"tsc_early_khz={khz:.0f} tsc=reliable no_timer_check"
        qemu = [shutil.which("qemu-system-x86_64") or "qemu", "-nodefaults", "-no-user-config", "-display", "none"]
        qemu += ["-no-reboot", "-nic", "none", "-M", "microvm,rtc=on", "-m", "2208M", "-initrd", "initramfs"]
        qemu += ["-accel", "kvm", "-cpu", "host"] if has_kvm else ["-accel", "tcg", "-cpu", "max"]
        qemu += ["-kernel", str(next(store.glob("kernels/**/vmlinux"))), "-append"]
        qemu += [f"quiet pci=off panic=-1 reboot=t cryptomgr.notests {clocks} rdinit=/bin/true"]
        microvm = [*ours, "microvm", "--vmm", "qemu", *([] if has_kvm else ["--emulate"])]

        print("| Start, ms | Caller | Cofferdam | Bare | Ratio |\n|---|---|---|---|---|", flush=True)
        pairs = {"gVisor": ([*ours, "gvisor", "true"], [*runsc, "run", "bare"])}
        name = "QEMU with KVM" if has_kvm else "QEMU, emulated"
        pairs[f"{name}, cold"] = ([*microvm, "--cold", "true"], qemu)
        pairs[f"{name}, warm"] = ([*microvm, "true"], qemu)
        start_up_ms([*microvm, "true"], environment)
        for tier, (first, second) in pairs.items():
            commands = {"cofferdam": first, "peer": second}
            row(tier, "root" if os.getuid() == 0 else "ordinary user", medians(commands, environment, runs))
        os.chdir("/")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of cofferdam")
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--files", type=int, default=0, help="files in the workspace, ten to a directory")
    parser.add_argument("--guests", type=Path, metavar="STORE", help="measure the other tiers; see scripts/make-store")
    parser.add_argument("--long-lived", type=Path, metavar="STORE", help="measure exec, review mode and forks")
    arguments = parser.parse_args()
    binary = arguments.binary.resolve()
    if arguments.long_lived:
        long_lived(binary, arguments.long_lived.resolve(), arguments.runs)
        return
    if arguments.guests:
        guests(binary, arguments.guests.resolve(), arguments.runs)
        return
    print("| Measure | Caller | Cofferdam | bubblewrap | Ratio |\n|---|---|---|---|---|", flush=True)
    for uid in [ORDINARY_UID, 0] if os.getuid() == 0 else [os.getuid()]:
        measure(binary, uid, arguments.runs, arguments.files)


if __name__ == "__main__":
    main()
