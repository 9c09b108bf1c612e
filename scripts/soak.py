#!/usr/bin/env python3
"""Runs many short sandboxes at once, kills some of their processes at random, and fails if anything is left over.

It kills only its own descendants. Run it in scripts/isolated, where no other Cofferdam is running.
"""

import argparse
import contextlib
import ctypes
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SET_CHILD_SUBREAPER = 36
JOBS = [
    "run -- true",
    "run -- sh -c sleep${IFS}0.3&echo>/tmp/file",
    "run -- sleep 0.3",
    # Only so that the proxy starts, and refuses.
    "run -- busybox wget -q http://refused.test",
    "run --workspace-mode review -- true",
    "exec box -- true",
]
# Only a kill ends it.
ENDLESS = "run -- sleep 600"


def children(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return [
            int(word) for tasks in Path(f"/proc/{pid}/task").glob("*/children") for word in tasks.read_text().split()
        ]
    return []


def kill_one(process: subprocess.Popen[bytes], chance: random.Random) -> bool:
    """Of the process and its descendants. Each is held by a descriptor first, so a reused id is never hit."""
    held, pid = os.pidfd_open(process.pid), process.pid
    with contextlib.suppress(ProcessLookupError):
        while chance.random() < 0.6 and (below := children(pid)):
            deeper = os.pidfd_open(child := chance.choice(below))
            is_ours = child in children(pid)
            os.close(held if is_ours else deeper)
            held, pid = (deeper, child) if is_ours else (held, pid)
    try:
        signal.pidfd_send_signal(held, signal.SIGKILL)
    except ProcessLookupError:
        return False
    finally:
        os.close(held)
    return True


def run_one(binary: str, seed: int) -> str:
    chance = random.Random(seed)
    job = ENDLESS if seed % 10 == 0 else chance.choice(JOBS)
    quiet = subprocess.DEVNULL
    with subprocess.Popen([binary, *job.split()], stdin=quiet, stdout=quiet, stderr=subprocess.PIPE) as process:
        is_target = job == ENDLESS or chance.random() < 0.3
        if is_target:
            time.sleep(chance.choice([0.01, 0.1, 1, 3]) * chance.random())
        was_killed = is_target and process.poll() is None and kill_one(process, chance)
        # A kill may have hit a helper whose work was done.
        while job == ENDLESS and process.poll() is None:
            was_killed |= kill_one(process, chance)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        try:
            _, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    if not was_killed and process.returncode != ("wget" in job):
        raise SystemExit(f"run {seed}, `{job}`, ended with {process.returncode}: {errors.decode()}")
    return "cut short" if process.returncode != ("wget" in job) else "finished"


def is_running(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == 0
    except ChildProcessError:
        return False


def leftovers(warden: int) -> dict[str, set[str]]:
    """Orphans become this process's children, so none can hide."""
    own = [line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    cgroups = [path for name, place in own for path in Path(f"/sys/fs/cgroup/{name}{place}").glob("cofferdam-*")]
    # Logs stay for months, and the mark says when a crowd of sandboxes is next swept.
    files = [path for path in Path("..").rglob("*") if path.parent.name != "logs" and path.suffix != ".next-sweep"]
    return {
        "processes": {str(pid) for pid in children(os.getpid()) if is_running(pid)},
        "the long-lived sandbox's descriptors": {str(len(os.listdir(f"/proc/{warden}/fd")))},
        "its processes": {
            str(pid) for keeper in children(warden) for agent in children(keeper) for pid in children(agent)
        },
        "mounts": set(Path("/proc/self/mountinfo").read_text().splitlines()),
        "cgroups": set(map(str, cgroups)),
        "files": set(map(str, files)),
    }


def soak(binary: str, runs: int, at_once: int) -> None:
    def settle() -> dict[str, set[str]]:
        # The next launch clears up after a keeper that was killed.
        for job in JOBS:
            subprocess.run([binary, *job.split()], stdin=subprocess.DEVNULL, capture_output=True)
        # The records of ended sandboxes stay for up to an hour.
        for mark in Path("../state/sandboxes").glob("*/spent"):
            os.utime(mark, (0, 0))
        subprocess.run([binary, "run", "true"], stdin=subprocess.DEVNULL, capture_output=True, check=True)
        return leftovers(warden)

    (warden,) = children(os.getpid())
    before, started = settle(), time.monotonic()
    with ThreadPoolExecutor(at_once) as pool:
        endings = Counter(pool.map(lambda seed: run_one(binary, seed), range(runs)))
    seconds = time.monotonic() - started
    # Before any launch could clear them away.
    deadline = time.monotonic() + 30
    while orphans := leftovers(warden)["processes"] - before["processes"]:
        if time.monotonic() > deadline:
            raise SystemExit(f"these processes have outlived their sandboxes: {orphans}")
        time.sleep(0.1)
    if not endings["cut short"]:
        raise SystemExit("no kill has hit")
    for _ in range(10):
        if not (left := {kind: new for kind, now in settle().items() if (new := now - before[kind])}):
            print(f"{runs} runs, {at_once} at a time, in {seconds:.0f} s: {dict(endings)}; nothing is left over")
            return
    raise SystemExit(f"left over: {left}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--at-once", type=int, default=200)
    arguments = parser.parse_args()
    if ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise SystemExit("cannot adopt orphans")
    with tempfile.TemporaryDirectory() as top:
        binary = shutil.copy(arguments.binary, f"{top}/cofferdam")
        os.environ |= {"COFFERDAM_HOME": f"{top}/state", "TMPDIR": top}
        subprocess.run(["git", "init", "-q", f"{top}/project"], check=True)
        with contextlib.chdir(f"{top}/project"):
            subprocess.run([binary, "create", "--quiet", "--name", "box"], check=True, stdout=subprocess.DEVNULL)
            try:
                soak(binary, arguments.runs, arguments.at_once)
            finally:
                subprocess.run([binary, "rm", "--force", "box"], check=True)


if __name__ == "__main__":
    main()
