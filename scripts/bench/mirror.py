"""A microVM's copy of the workspace: the time to its first command, and the delay of a change."""

import contextlib
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from measuring import Row, can_use_kvm, fill
from tiers import with_store

# Given a name, it makes that file. Given `wait` too, it waits for the file.
ECHO = 'echo; while read -r name wait; do until [ -z "$wait" ] || [ -e "$name" ]; do usleep 5000; done; '
ECHO += '[ -n "$wait" ] || echo > "$name"; echo; done'


def mirror(binary: Path, runs: int) -> Iterator[Row]:
    with with_store(binary) as store:
        environment = {"PATH": os.environ["PATH"], "COFFERDAM_HOME": str(store), "HOME": "/nonexistent"}
        machine = "a microVM" if can_use_kvm() else "an emulated microVM"
        run = [str(binary), "run", "--quiet", "--image", "busybox", "--isolation", "microvm", "--vmm", "qemu"]
        run += [] if can_use_kvm() else ["--emulate"]

        @contextlib.contextmanager
        def started(workspace: str) -> Iterator[tuple[float, IO[bytes], IO[bytes]]]:
            """Gives the milliseconds until the command's first line, and its input and output."""
            before, pipe = time.perf_counter(), subprocess.PIPE
            words = [*run, "--workspace", workspace, "sh", "-c", ECHO]
            with subprocess.Popen(words, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0) as child:
                assert child.stdin and child.stdout and child.stdout.readline()
                yield (time.perf_counter() - before) * 1000, child.stdin, child.stdout
                child.communicate()
            assert child.returncode == 0

        def start_ms(workspace: str) -> float:
            with started(workspace) as (elapsed, _, _):
                return elapsed

        Path("empty").mkdir()
        start_ms("empty")
        for files in 1000, 100_000:
            fill(Path(str(files)), files)
            os.sync()
            rounds = []
            for _ in range(3):
                shutil.rmtree(store / "mirrors")
                rounds.append([start_ms(workspace) for workspace in (str(files), str(files), "empty")])
            first, second, empty = map(statistics.median, zip(*rounds))
            yield Row(f"First start of {machine} with {files:,} files, ms", first, "none", empty)
            yield Row(f"Second start with {files:,} files, ms", second, "none", empty)

        outward, inward = [], []
        with started("100000") as (_, asks, answers):
            for turn in range(runs):
                time.sleep(0.4)
                before = time.perf_counter()
                asks.write(f"out{turn}\n".encode())
                while not Path(f"100000/out{turn}").exists():
                    time.sleep(0.002)
                outward.append((time.perf_counter() - before) * 1000)
                answers.readline()
                asks.write(f"in{turn} wait\n".encode())
                time.sleep(0.4)
                before = time.perf_counter()
                Path(f"100000/in{turn}").write_text("\n")
                answers.readline()
                inward.append((time.perf_counter() - before) * 1000)
        yield Row(f"A change from {machine} to the host, ms", statistics.median(outward), "1 s", 1000, 1)
        yield Row(f"A change from the host to {machine}, ms", statistics.median(inward), "1 s", 1000, 1)
