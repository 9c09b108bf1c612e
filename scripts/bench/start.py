"""The container tier's start and idle memory beside bubblewrap's, and how they grow."""

import contextlib
import os
import resource
import shutil
import subprocess
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path

from measuring import ORDINARY_UID, Row, family, fill, medians, pss_mib


@contextlib.contextmanager
def project(binary: Path, uid: int) -> Iterator[tuple[list[list[str]], dict[str, str]]]:
    """Enters a fresh git repository. Gives an environment, and the words that start a sandbox and then bubblewrap.
    Each sees the system read-only, its own /proc, /dev and /tmp, and the repository writable."""
    with tempfile.TemporaryDirectory() as top:
        workspace = f"{top}/project"
        subprocess.run(["git", "init", "-q", workspace], check=True)
        ours = [shutil.copy(binary, f"{top}/cofferdam"), "run", "--quiet", "--allow", "example.com"]
        bwrap = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--ro-bind", "/", "/"]
        bwrap += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--bind", workspace, workspace]
        if uid != os.getuid():
            subprocess.run(["chown", "-R", f"{uid}:{uid}", top], check=True)
        with contextlib.chdir(workspace):
            yield [ours, bwrap], {"PATH": os.defpath, "HOME": f"{top}/home"}


def ordinary_uid() -> int:
    return os.getuid() or ORDINARY_UID


def medians_as(uid: int, commands: list[list[str]], environment: dict[str, str], runs: int) -> list[float]:
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            if uid != os.getuid():
                os.setgroups([])
                os.setgid(uid)
                os.setuid(uid)
            os.write(writer, " ".join(map(str, medians(commands, environment, runs))).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader) as answer:
        if not (words := answer.read().split()):
            raise SystemExit("a sandbox failed")
    return [float(word) for word in words]


def start(binary: Path, runs: int) -> Iterator[Row]:
    for uid in dict.fromkeys([ordinary_uid(), os.getuid()]):
        with project(binary, uid) as (commands, environment):
            ours, theirs = medians_as(uid, [[*words, "/bin/true"] for words in commands], environment, 10 * runs)
        caller = "as a user" if uid else "as root, with cgroups"
        yield Row(f"Start {caller}, ms", ours, "bubblewrap", theirs, 1 if uid else None)


def agent(binary: Path, runs: int) -> Iterator[Row]:
    """What `cofferdam agent` adds to each agent's own start, in a Node project."""
    top = Path(__file__).resolve().parents[2]
    installed = top / "target/fixtures/agents/node_modules/.bin"
    for name, key in [("claude", "ANTHROPIC_API_KEY"), ("codex", "OPENAI_API_KEY")]:
        with project(binary, ordinary_uid()) as ((ours, _), environment):
            Path("package.json").write_text("{}")
            environment |= {"PATH": f"{installed}:{os.defpath}", key: "made-up-key"}
            # The profile's arguments make the agent itself do more, so it gets them outside too.
            profile = tomllib.loads((top / f"crates/front/options/profiles/{name}.toml").read_text())
            own = [str(installed / name), *profile["profile"]["command"][1:], "--version"]
            commands = [[ours[0], "agent", name, "--quiet", "--", "--version"], own]
            inside, outside = medians_as(ordinary_uid(), commands, environment, runs)
        yield Row(f"What `agent {name}` adds to its start, ms", inside - outside, "the aim", 50, 1)


def crowd(words: list[str], environment: dict[str, str], count: int) -> tuple[float, float]:
    """The seconds to start so many, one after another, and their PSS in MiB, less the workloads'. It needs root."""
    uid, started = ordinary_uid(), time.perf_counter()
    with contextlib.ExitStack() as stack:
        reader, writer = os.pipe()
        pids = []
        for _ in range(count):
            command = [*words, "sh", "-c", "echo; exec cat"]
            sandbox = subprocess.Popen(
                command, stdin=reader, stdout=subprocess.PIPE, env=environment, user=uid, group=uid
            )
            pids.append(stack.enter_context(sandbox).pid)
            if sandbox.stdout is None or not sandbox.stdout.readline():
                os.close(writer)
                raise SystemExit(f"sandbox {len(pids)} did not start")
        seconds = time.perf_counter() - started
        stack.callback(os.close, writer)
        os.close(reader)
        time.sleep(2)
        everyone = [pid for first in pids for pid in family(first)]
        return seconds, pss_mib([pid for pid in everyone if Path(f"/proc/{pid}/comm").read_text() != "cat\n"])


def idle(binary: Path, _runs: int) -> Iterator[Row]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with project(binary, ordinary_uid()) as ((ours, bwrap), environment):
        few, many, theirs = (
            crowd(*case) for case in [(ours, environment, 100), (ours, environment, 1000), (bwrap, environment, 1000)]
        )
    yield Row("Idle PSS of each of 1,000, MiB", many[1] / 1000, "the aim", 1, 1)
    yield Row("Idle PSS of each of 1,000, MiB", many[1] / 1000, "bubblewrap", theirs[1] / 1000)
    yield Row("Starting 1,000 that stay, s", many[0], "100", few[0], 10)
    yield Row("PSS of 1,000, MiB", many[1], "100", few[1], 10)


def peak_mib(words: list[str], environment: dict[str, str]) -> float:
    """The largest RSS among its processes. A child of this one would start with this one's."""
    command = ["/usr/bin/time", "--format=%M", *words]
    ran = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return int(ran.stderr.split()[-1]) / 1024


def growth(binary: Path, runs: int) -> Iterator[Row]:
    with project(binary, os.getuid()) as ((ours, _), environment):

        def compare(measure: str, less: str, commands: list[list[str]]) -> Iterator[Row]:
            many, few = medians(commands, environment, max(3, runs // 4))
            yield Row(f"{measure}, ms", many, less, few, 10)
            many, few = (peak_mib(words, environment) for words in commands)
            yield Row(f"{measure}, peak MiB", many, less, few, 10)

        for count in 10_000, 1000:
            rules = ", ".join(f"'host-{index}.example.com'" for index in range(count))
            Path(f"../{count}.toml").write_text(f"version = 1\nnetwork.allow = [{rules}]")
        # The request starts the proxy, which takes the rules too.
        refused = ["sh", "-c", "! busybox wget -q http://refused.test 2>/dev/null"]
        yield from compare(
            "A run with 10,000 rules",
            "1,000",
            [[*ours, f"--policy=../{count}.toml", *refused] for count in (10_000, 1000)],
        )

        for count in 100_000, 10_000:
            fill(Path(f"../{count}"), count)
        os.sync()
        yield from compare(
            "A run among 100,000 files",
            "10,000",
            [[*ours, f"--workspace=../{count}", "true"] for count in (100_000, 10_000)],
        )

        # Each refused call is a record. More than these would only be counted.
        refusals = "import os, sys\nfor _ in range(int(sys.argv[1])):\n  try: os.chroot('/')\n  except OSError: pass"
        logging = [
            [*ours, f"--log=../{count}.log", "/usr/bin/python3", "-c", refusals, str(count)] for count in (3000, 300)
        ]
        quiet = [["/bin/sh", "-c", 'exec "$@" 2>/dev/null', "sh", *words] for words in logging]
        yield from compare("Writing 3,000 log records", "300", quiet)
        yield from compare(
            "Verifying them", "300", [[ours[0], "log", "verify", f"../{count}.log"] for count in (3000, 300)]
        )
