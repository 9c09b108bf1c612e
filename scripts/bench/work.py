"""Ordinary work, in a container sandbox and outside it."""

import os
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from measuring import Row
from start import build_floor, ordinary_uid, project

# What is done first, and what is timed. The sandbox's own start is another row's.
JOBS = {
    "A C build": ("rm -f src/*.o", "make -sC src"),
    "A git commit": ("for file in data/1*/*; do echo $RANDOM >> $file; done", "git commit -qam more"),
    "`grep -r`": ("true", "! grep -r not-in-any-file data /usr/include"),
}


def write_project() -> None:
    Path("src").mkdir()
    for index in range(12):
        functions = (f"double f{n}(double x) {{ while (x > {n}) x = sqrt(x) - {n}; return x; }}" for n in range(20))
        Path(f"src/{index}.c").write_text("#include <math.h>\n#include <stdio.h>\n" + "\n".join(functions))
    Path("src/Makefile").write_text("CFLAGS = -O2\nall: $(patsubst %.c,%.o,$(wildcard *.c))\n")
    for index in range(5000):
        Path(f"data/{index // 100}").mkdir(parents=True, exist_ok=True)
        Path(f"data/{index // 100}/{index}").write_text(f"line {index}\n" * 200)
    identity = "git config user.name bench; git config user.email bench@example.com; git config gc.auto 0"
    subprocess.run(f"{identity}; git add -A; git commit -qm first", shell=True, check=True)


def work(binary: Path, runs: int) -> Iterator[Row]:
    uid = ordinary_uid()
    with project(binary, os.getuid()) as ((ours, _), environment):
        write_project()
        subprocess.run(["chown", "-R", f"{uid}:{uid}", ".."], check=True)

        def time_ms(wrapper: list[str], first: str, timed: str) -> float:
            script = f"{first}; start=$EPOCHREALTIME; {timed} || exit; echo $start $EPOCHREALTIME"
            words = [*wrapper, "bash", "-c", script]
            start, end = subprocess.check_output(words, env=environment, user=uid, group=uid).split()
            return 1000 * (float(end) - float(start))

        walls = [build_floor(), "0"]
        for name, job in JOBS.items():
            is_reading = name == "`grep -r`"
            wrappers = [ours, [], walls] if is_reading else [ours, []]
            rounds = [[time_ms(wrapper, *job) for wrapper in wrappers] for _ in range(runs * (3 if is_reading else 1))]
            inside, outside, *floors = map(statistics.median, zip(*rounds))
            yield Row(f"{name}, ms", inside, "no sandbox", outside, 1.1 if is_reading else 1.03)
            for floor in floors:
                yield Row(f"{name} under Landlock and seccomp alone, ms", floor, "no sandbox", outside)
