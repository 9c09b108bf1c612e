"""The other tiers, and long-lived sandboxes. It needs root."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import bare_qemu
from measuring import Row, can_use_kvm, family, fill, medians, pss_mib, time_ms

SCRIPTS = Path(__file__).resolve().parents[1]


@contextlib.contextmanager
def with_store(binary: Path) -> Iterator[Path]:
    """Enters an empty directory, and gives a state directory that has busybox and a kernel."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        environment = os.environ | {"COFFERDAM_TEST_BINARY": str(binary)}
        subprocess.run([SCRIPTS / "make-store", f"{name}/store"], env=environment, check=True, capture_output=True)
        yield Path(f"{name}/store")


def long_lived(binary: Path, runs: int) -> Iterator[Row]:
    """`exec` beside runc's, review mode in two sizes of workspace, and forks beside cold boots."""
    with with_store(binary) as store:
        environment = {"PATH": os.environ["PATH"], "COFFERDAM_HOME": str(store), "HOME": "/nonexistent"}

        def ours(words: str) -> str:
            return subprocess.check_output(
                [binary, *words.split()], env=environment, text=True, stderr=subprocess.DEVNULL
            )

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
            commands = [[str(binary), "exec", box, "true"], [*runc, "exec", "peer", "true"]]
            first, second = medians(commands, environment, 3 * runs)
            yield Row("`exec true`, ms", first, "`runc exec`", second, 1)
        finally:
            subprocess.run([*runc, "delete", "--force", "peer"], check=True)
            ours(f"rm {box}")

        for files in 100_000, 1000:
            fill(Path(str(files)), files)
        os.sync()
        review = [str(binary), "run", "--quiet", "--workspace-mode", "review", "--workspace"]
        first, second = medians([[*review, files, "true"] for files in ("100000", "1000")], environment, 3 * runs)
        yield Row("A run in review mode among 100,000 files, ms", first, "1,000", second)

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
        first, second = weigh(forks), weigh([ours(f"{create} --cold").strip() for _ in range(20)])
        yield Row(f"PSS of 20 forks{'' if can_use_kvm() else ', emulated'}, MiB", first, "20 cold boots", second)


def guests(binary: Path, runs: int) -> Iterator[Row]:
    """Starts of the other tiers, beside the bare runtime doing the least that it can."""
    with with_store(binary) as store:
        path = f"{SCRIPTS.parent}/target/fixtures/runsc:{os.environ['PATH']}"
        environment = {"PATH": path, "COFFERDAM_HOME": str(store), "HOME": "/nonexistent"}
        ours = [str(binary), "run", "--quiet", "--image", "busybox", "--isolation"]
        Path("bin").mkdir()
        shutil.copy("/bin/busybox", "bin/true")
        runsc = [
            shutil.which("runsc", path=path) or "runsc",
            "--rootless",
            "--network=none",
            "--ignore-cgroups",
            "--root=state",
        ]
        shutil.copy("/bin/busybox", "bin/sh")
        for name, words in ("one", ["/bin/true"]), ("three", ["/bin/sh", "-c", "(:) & /bin/true; wait"]):
            bundle = {"root": {"path": os.getcwd()}, "process": {"cwd": "/", "args": words}, "linux": {}}
            Path(name).mkdir()
            Path(name, "config.json").write_text(json.dumps(bundle))
        commands = [[*ours, "gvisor", "true"], *([*runsc, "run", "--bundle", name, name] for name in ("three", "one"))]
        gvisor, three, one = medians(commands, environment, runs)
        yield Row("Start of gVisor, ms", gvisor, "bare runsc", one, 1.2)
        yield Row("Bare runsc with three processes, ms", three, "bare runsc", one)

        Path("bin/sh").unlink()
        kernel, has_kvm = next(store.glob("kernels/**/vmlinux")), can_use_kvm()
        microvm = [*ours, "microvm", "--vmm", "qemu", *([] if has_kvm else ["--emulate"])]
        # The bare machines' files stay out of the workspace, which a microVM copies.
        Path("workspace").mkdir()
        microvm += ["--workspace", "workspace"]
        time_ms([*microvm, "true"], environment)
        commands = [[*microvm, "--cold", "true"], [*microvm, "true"], bare_qemu.empty(kernel)]
        cold, warm, bare, booted, restored = medians(
            [*commands, *bare_qemu.with_disks(kernel)], environment, max(3, runs // 4)
        )
        name = "a microVM with KVM" if has_kvm else "an emulated microVM"
        yield Row(f"Start of {name}, cold, ms", cold, "bare QEMU", bare, 1.2)
        yield Row("Bare QEMU with drivers and disks, cold, ms", booted, "bare QEMU", bare)
        yield Row(f"Start of {name}, warm, ms", warm, "bare QEMU, cold", bare, 0.2)
        yield Row("Bare QEMU with drivers and disks, warm, ms", restored, "bare QEMU, cold", bare)
