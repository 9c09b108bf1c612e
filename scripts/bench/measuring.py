"""What the benchmarks share."""

import os
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ORDINARY_UID = 54321
# This lets the kernel finish tearing down the last run's namespaces, which would be charged to the next.
PAUSE = 0.03


@dataclass
class Row:
    measure: str
    ours: float
    peer: str
    theirs: float
    # For the ratio of the two.
    target: float | None = None
    is_more_better: bool = False

    def verdict(self) -> str:
        if self.target is None:
            return ""
        ratio = round(self.ours / self.theirs, 2)
        is_met = ratio >= self.target if self.is_more_better else ratio <= self.target
        return f"{'≥' if self.is_more_better else '≤'} {self.target:g}: {'met' if is_met else '**missed**'}"

    def __str__(self) -> str:
        ours, theirs = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (self.ours, self.theirs))
        return (
            f"| {self.measure} | {ours} | {self.peer} | {theirs} | {self.ours / self.theirs:.2f} | {self.verdict()} |"
        )


def time_ms(command: list[str], environment: dict[str, str], pause: float = PAUSE) -> float:
    time.sleep(pause)
    null = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    started = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(command[0], command, environment, file_actions=null), 0)
    elapsed = time.perf_counter() - started
    if status != 0:
        raise SystemExit(f"{command[0]} failed")
    return elapsed * 1000


def medians(commands: list[list[str]], environment: dict[str, str], runs: int, pause: float = PAUSE) -> list[float]:
    """The commands take turns."""
    rounds = [[time_ms(words, environment, pause) for words in commands] for _ in range(runs)]
    return [statistics.median(times) for times in zip(*rounds)]


def family(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from family(int(child))


def pss_mib(pids: list[int]) -> float:
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def fill(workspace: Path, files: int) -> None:
    for index in range(files):
        directory = workspace / f"{index // 1000}/{index // 10}"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / str(index)).touch()


def can_use_kvm() -> bool:
    return not {"vmx", "svm"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
