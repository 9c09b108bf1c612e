"""What a sandbox costs while nothing happens in it, and what `ls`, `report` and `rollback` cost on large input."""

import hashlib
import json
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from measuring import Row, family, medians
from start import ordinary_uid, peak_mib, project
from workspace import write_files

IDLE_SECONDS = 20
LOG_MIB = 88


def wake_ups(pid: int) -> int:
    """How often the threads of a process and its descendants have gone to sleep."""
    tables = [path.read_text() for each in family(pid) for path in Path(f"/proc/{each}/task").glob("*/status")]
    return sum(int(line.split()[1]) for table in tables for line in table.splitlines() if line.startswith("voluntary"))


def write_log(path: Path) -> None:
    """A whole chain of connections, each to a host of its own."""
    previous, seq = "", 0
    with path.open("w") as log:
        while log.tell() < LOG_MIB << 20:
            stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(1_800_000_000 + seq))
            record = {"version": 1, "seq": seq, "time": stamp, "sandbox": "0" * 12, "kind": "egress.allow"}
            record |= {"host": f"host-{seq}.example.com", "port": 443, "reason": "rule", "rule": "*.example.com"}
            start = json.dumps(record, separators=(",", ":"))[:-1]
            previous, seq = hashlib.sha256((previous + start).encode()).hexdigest(), seq + 1
            log.write(f'{start},"hash":"{previous}"}}\n')


def wake_up_rate(binary: Path, uid: int) -> float:
    with (
        project(binary, uid) as ((ours, _), environment),
        subprocess.Popen([*ours, "cat"], env=environment, stdin=subprocess.PIPE, user=uid) as sandbox,
    ):
        time.sleep(5)
        before = wake_ups(sandbox.pid)
        time.sleep(IDLE_SECONDS)
        return (wake_ups(sandbox.pid) - before) / IDLE_SECONDS


def upkeep(binary: Path, runs: int) -> Iterator[Row]:
    for uid in dict.fromkeys([os.getuid(), ordinary_uid()]):
        caller = "as a user" if uid else "with cgroups"
        yield Row(f"Wake-ups of an idle sandbox {caller}, a second", wake_up_rate(binary, uid), "one", 1, 0)
    with project(binary, os.getuid()) as ((ours, _), environment):

        def order(*words: str) -> float:
            started = time.perf_counter()
            subprocess.run([ours[0], *words], env=environment, capture_output=True, check=True)
            return time.perf_counter() - started

        names = [f"box-{index}" for index in range(50)]
        listing = []
        try:
            for count, name in enumerate(names, 1):
                order("create", "--name", name)
                if count in (5, 50):
                    listing += medians([[ours[0], "ls"]], environment, runs)
        finally:
            order("rm", "--force", *names)
        yield Row("`ls` of 50, ms", listing[1], "5", listing[0], 5)

        write_log(Path("../log.jsonl"))
        peak = peak_mib([ours[0], "report", "../log.jsonl", "--output", "../report.html"], environment)
        yield Row(f"Memory of `report` on an {LOG_MIB} MiB log, MiB", peak, "50 MiB", 50, 1)

        write_files(Path("../files"), 100_000)
        copies = []
        for index in range(3):
            os.sync()
            started = time.perf_counter()
            subprocess.run(["cp", "-r", "../files", f"../copy{index}"], check=True)
            copies.append(time.perf_counter() - started)
        order("create", "--name", "many", "--workspace-mode", "review", "--read", "../files")
        try:
            order("exec", "many", "--", "cp", "-r", "../files", "new")
            order("snapshot", "create", "many", "full")
            os.sync()
            seconds = order("rollback", "many", "full")
        finally:
            order("rm", "--force", "many")
        yield Row("`rollback` of 100,000 files, s", seconds, "`cp -r`", statistics.median(copies), 2)
