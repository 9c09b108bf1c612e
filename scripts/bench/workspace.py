"""What the gate costs, and how review grows."""

import json
import os
import statistics
import subprocess
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path

from measuring import Row, medians
from start import ordinary_uid, project
from work import write_project

# What is done first, what is timed, and the target. The sandbox's own start is another row's.
JOBS = {
    "`git status`": ("true", "git status -s", 1.1),
    "`npm ci` from a cache": ("cd app", "npm ci --offline --loglevel error --no-audit --cache ../cache", 1.1),
    "Unpacking 20,000 small files": ("mkdir out", "tar xf small.tar -C out", 2),
}


def write_files(top: Path, count: int) -> None:
    for index in range(count):
        (top / str(index // 100)).mkdir(parents=True, exist_ok=True)
        (top / f"{index // 100}/{index}.js").write_text(f"line {index}\n" * 50)


def write_packages() -> None:
    """100 packages of 30 files, which npm then has in its cache."""
    Path("app").mkdir()
    for index in range(100):
        write_files(Path(f"../sources/{index}"), 30)
        Path(f"../sources/{index}/package.json").write_text(json.dumps({"name": f"p{index}", "version": "1.0.0"}))
        with tarfile.open(f"app/p{index}.tgz", "w:gz") as archive:
            archive.add(f"../sources/{index}", "package")
    Path("app/package.json").write_text(json.dumps({"dependencies": {f"p{n}": f"file:p{n}.tgz" for n in range(100)}}))
    subprocess.run("npm install --offline --silent --no-audit --cache ../cache".split(), cwd="app", check=True)


def gate(binary: Path, runs: int) -> Iterator[Row]:
    uid = ordinary_uid()
    with project(binary, os.getuid()) as ((ours, _), environment):
        write_project()
        write_packages()
        write_files(Path("../small"), 20_000)
        subprocess.run("tar cf small.tar -C ../small .".split(), check=True)
        Path(".gitignore").write_text("node_modules\ncache\nout\n")
        subprocess.run(["chown", "-R", f"{uid}:{uid}", ".."], check=True)

        def time_ms(wrapper: list[str], first: str, timed: str) -> float:
            subprocess.run("rm -rf out app/node_modules; sync", shell=True, check=True)
            script = f"{first}; start=$EPOCHREALTIME; {timed} >/dev/null || exit; echo $start $EPOCHREALTIME"
            start, end = subprocess.check_output(
                [*wrapper, "bash", "-c", script], env=environment, user=uid, group=uid
            ).split()
            return 1000 * (float(end) - float(start))

        for name, (first, timed, target) in JOBS.items():
            count = runs if first == "true" else max(3, runs // 4)
            rounds = [(time_ms(ours, first, timed), time_ms([], first, timed)) for _ in range(count)]
            inside, outside = map(statistics.median, zip(*rounds))
            yield Row(f"{name}, ms", inside, "no sandbox", outside, target)

    with project(binary, os.getuid()) as ((ours, _), environment):
        for index in range(100_000):
            Path(f"../many/{index // 1000}/{index}").mkdir(parents=True)
        Path("../empty").mkdir()
        os.sync()
        many, empty = medians(
            [[*ours, f"--workspace=../{name}", "true"] for name in ("many", "empty")], environment, 2 * runs
        )
        yield Row("Start among 100,000 directories, ms", many, "none", empty, 1.3)


def review(binary: Path, _runs: int) -> Iterator[Row]:
    with project(binary, os.getuid()) as ((ours, _), environment):

        def seconds(*words: str) -> float:
            os.sync()
            started = time.perf_counter()
            subprocess.run(words, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
            return time.perf_counter() - started

        write_files(Path("../files"), 100_000)
        copy = statistics.median(seconds("sh", "-c", f"cp -r ../files ../copy{n} && sync") for n in range(3))
        seconds(*ours, "--name=job", "--workspace-mode=review", "--read=../files", "cp", "-r", "../files", "new")
        for command in "diff", "apply":
            yield Row(
                f"`{command}` of 100,000 new files, s", seconds(ours[0], command, "job"), "`cp -r` and a sync", copy, 3
            )
        seconds(*ours, "rm", "-r", "new")
        yield Row("`undo` of their removal, s", seconds(ours[0], "undo"), "`cp -r` and a sync", copy)
