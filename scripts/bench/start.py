"""The container tier's start and idle memory beside bubblewrap's, and how they grow."""

import contextlib
import os
import re
import resource
import shutil
import subprocess
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path

import inspection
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


def from_source(binary: Path, runs: int) -> Iterator[Row]:
    """The build that `cargo install` makes."""
    top = Path(__file__).resolve().parents[2]
    subprocess.run(
        ["cargo", "build", "--quiet", "--offline", "--locked", "--release", "-p", "cofferdam"], cwd=top, check=True
    )
    with project(binary, ordinary_uid()) as ((ours, _), environment):
        built = str(Path(shutil.copy(top / "target/release/cofferdam", "../built")).resolve())
        commands = [[program, *ours[1:], "/bin/true"] for program in (built, ours[0])]
        first, second = medians_as(ordinary_uid(), commands, environment, 10 * runs)
    yield Row("Start of the README's build, ms", first, "the package's", second, 1.1)


def build_floor() -> str:
    """Beside the project."""
    program = str(Path("../floor").resolve())
    subprocess.run(["cc", "-O2", "-static", "-o", program, Path(__file__).with_name("floor.c")], check=True)
    return program


def floor(binary: Path, runs: int) -> Iterator[Row]:
    """What the kernel takes for each part of a start, and what the binary takes to load."""
    parts = [
        "namespaces and a new root",
        "and the mounts and links",
        "and Landlock and seccomp",
        "and a keeper and a gate",
    ]
    with project(binary, ordinary_uid()) as ((ours, bwrap), environment):
        program = build_floor()
        count = "wc -l < /proc/self/mounts; find / /dev /etc -xdev -type l | sort -u | wc -l"
        counts = subprocess.check_output([*ours, "sh", "-c", count], env=environment, user=ordinary_uid(), text=True)
        commands = [[program, str(stage), *counts.split()] for stage in range(1, len(parts) + 1)]
        commands += [[ours[0], "--version"], [*bwrap, "/bin/true"]]
        *times, loading, theirs = medians_as(ordinary_uid(), commands, environment, 10 * runs)
    for part, milliseconds in zip(parts, times):
        yield Row(f"The kernel's part of a start: {part}, ms", milliseconds, "bubblewrap", theirs)
    yield Row("`cofferdam --version`, ms", loading, "bubblewrap", theirs)


def first_request(binary: Path, runs: int) -> Iterator[Row]:
    with (
        project(binary, ordinary_uid()) as ((ours, bwrap), environment),
        inspection.server(Path.cwd().parent) as (authority, flags),
    ):
        # Outside, curl loads as many authorities as it does inside.
        trusted = authority.with_name("trusted.pem")
        trusted.write_text(Path("/etc/ssl/certs/ca-certificates.crt").read_text() + authority.read_text())
        environment |= {"TOKEN": "made-up-token", "CURL_CA_BUNDLE": str(trusted)}
        url = f"https://{inspection.ADDRESS}:{inspection.PORT}/"
        request = ["/bin/sh", "-c", f'exec curl -fsS -H "Authorization: Bearer $TOKEN" {url}']
        commands = [[*ours, *flags, *request], request, [*bwrap, "/bin/true"]]
        inside, outside, theirs = medians_as(ordinary_uid(), commands, environment, 3 * runs)
    yield Row(
        "What a sandbox adds to a first HTTPS request with a secret, ms", inside - outside, "bubblewrap", theirs, 1
    )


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


def own_data_mib(pid: int) -> float:
    """The PSS of the program's own data, nearly all of which is addresses that were relocated as it loaded."""
    program = os.readlink(f"/proc/{pid}/exe")
    mappings = re.findall(
        r"^\w+-\w+ .* (.*)\n(?:.*\n)*?Pss_Dirty: +(\d+)", Path(f"/proc/{pid}/smaps").read_text(), re.M
    )
    return sum(int(kib) for path, kib in mappings if path == program) / 1024


def crowd(words: list[str], environment: dict[str, str], count: int) -> tuple[float, float, float]:
    """The seconds to start so many, one after another, their PSS in MiB, less the workloads', and one's `own_data_mib`."""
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
        own = [[pid for pid in family(first) if Path(f"/proc/{pid}/comm").read_text() != "cat\n"] for first in pids]
        return seconds, sum(map(pss_mib, own)), sum(map(own_data_mib, own[-1]))


def idle(binary: Path, _runs: int) -> Iterator[Row]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with project(binary, ordinary_uid()) as ((ours, bwrap), environment):
        few, many, their_few, theirs = (
            crowd(words, environment, count) for words in (ours, bwrap) for count in (100, 1000)
        )
    yield Row("Idle PSS of each of 1,000, MiB", many[1] / 1000, "1 MiB", 1, 0.6)
    yield Row("Idle PSS of each of 1,000, MiB", many[1] / 1000, "bubblewrap", theirs[1] / 1000)
    yield Row("Of that, relocated data, MiB", many[2], "1 MiB", 1)
    yield Row("Starting 1,000 that stay, s", many[0], "100", few[0], 12)
    yield Row("Starting 1,000 of bubblewrap's, s", theirs[0], "100", their_few[0])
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
