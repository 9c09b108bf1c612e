"""A user's start with a scope from systemd, in the rig, which is emulated. As a program, it is the rig's part."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measuring import Row, medians

TOP = Path(__file__).resolve().parent.parent.parent
USER = 1000


def scope(binary: Path, runs: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as share:
        os.chmod(share, 0o755)
        shutil.copy(binary, f"{share}/cofferdam")
        for name in "scope.py", "measuring.py":
            shutil.copy(Path(__file__).with_name(name), share)
        rig = [str(TOP / "scripts/rig/run"), str(TOP / "target/fixtures/rig"), "6.12", share]
        times = subprocess.check_output([*rig, "python3", "scope.py", str(runs)]).split()
    scoped, plain, asking, loading, nothing = map(float, times)
    yield Row("Start with a scope from systemd, emulated, ms", scoped, "no scope", plain)
    yield Row("`systemd-run` making a scope, emulated, ms", asking - nothing, "that start", plain)
    yield Row("Of that, loading `systemd-run`, emulated, ms", loading - nothing, "that start", plain)


def measure(runs: int) -> None:
    os.setgid(USER)
    os.setuid(USER)
    os.chdir(tempfile.mkdtemp())
    run = ["/rig/cofferdam", "run", "--quiet", "--allow", "example.com", "/bin/true"]
    asking = ["systemd-run", "--user", "--scope", "--quiet", "--collect", "--property=Delegate=yes", "/bin/true"]
    commands = [run, ["XDG_RUNTIME_DIR=/none", *run], asking, ["systemd-run", "--version"], ["/bin/true"]]
    environment = {"PATH": os.defpath, "HOME": tempfile.mkdtemp(), "XDG_RUNTIME_DIR": f"/run/user/{USER}"}
    # The pause lets systemd remove the last scope.
    print(*medians([["/usr/bin/env", *words] for words in commands], environment, runs, pause=0.3))


if __name__ == "__main__":
    measure(int(sys.argv[1]))
