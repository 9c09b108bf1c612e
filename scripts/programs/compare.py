"""Runs each program of the table outside and in each sandbox, and compares its status and its output."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

FIXTURES = Path("target/fixtures").resolve()
NOBODY = 65534
SECONDS = 600
TIERS = {
    "container": [],
    "gvisor": ["--isolation=gvisor"],
    "microvm": ["--isolation=microvm", "--emulate", "--image=debian"],
}
SIDES = [*TIERS, "bubblewrap"]


@dataclass
class Program:
    name: str
    script: str
    needs: str
    quick: bool = False
    flags: str = ""
    differs: dict[str, str] = field(default_factory=dict)


@dataclass
class Result:
    status: int
    output: str
    errors: str = field(compare=False)


class Bench:
    """One user's directories. Each run has the same paths, and finds them empty."""

    def __init__(self, top: Path, binary: Path, sides: list[str]) -> None:
        self.top, self.workspace, self.home = top, top / "project", top / "home"
        self.uid, self.gid = (NOBODY, NOBODY) if os.getuid() == 0 else (os.getuid(), os.getgid())
        (top / "bin").mkdir()
        shutil.copy(binary, top / "bin/cofferdam")
        if "gvisor" in sides:
            shutil.copy(FIXTURES / "runsc/runsc", top / "bin")
        if "microvm" in sides:
            subprocess.run(["cp", "-a", FIXTURES / "store", top / "state"], check=True)
        subprocess.run(["chown", "-R", f"{self.uid}:{self.gid}", top], check=True)

    def wrapper(self, side: str, flags: str) -> list[str]:
        if side == "outside":
            return []
        if side == "bubblewrap":
            own = "--unshare-all --die-with-parent --ro-bind / / --proc /proc --dev /dev --tmpfs /tmp".split()
            return ["bwrap", *own, "--bind", str(self.workspace), str(self.workspace), "--tmpfs", str(self.home)]
        return [str(self.top / "bin/cofferdam"), "run", *TIERS[side], *flags.split(), "--"]

    def run(self, side: str, script: str, flags: str = "") -> Result:
        for path in self.workspace, self.home, self.top / "state/workspaces":
            subprocess.run(["rm", "-rf", path], check=True)
        for path in self.workspace, self.home:
            path.mkdir()
            os.chown(path, self.uid, self.gid)
        environment = {
            "PATH": f"/usr/bin:/usr/local/bin:/opt/programs/bin:/usr/sbin:{self.top}/bin",
            "HOME": str(self.home),
            "COFFERDAM_HOME": str(self.top / "state"),
            "LANG": "C.UTF-8",
            "SHELL": "/bin/bash",
            "TERM": "xterm-256color",
        }
        user = f"setpriv --reuid={self.uid} --regid={self.gid} --clear-groups".split() if os.getuid() == 0 else []
        words = ["timeout", "-k5", str(SECONDS), *user, *self.wrapper(side, flags), "bash", "-eo", "pipefail", "-c"]
        # Files, since a server that a failed script leaves behind would keep a pipe open.
        with tempfile.TemporaryFile("w+", errors="replace") as output, tempfile.TemporaryFile("w+") as errors:
            ran = subprocess.run(
                [*words, script], cwd=self.workspace, env=environment, input=b"", stdout=output, stderr=errors
            )
            output.seek(0)
            errors.seek(0)
            return Result(ran.returncode, output.read(), errors.read())

    def lacks(self, side: str, programs: list[Program]) -> set[str]:
        """What a microVM's image does not have. Every other side is held to the whole table."""
        if side != "microvm":
            return set()
        names = " ".join(program.needs for program in programs)
        found = self.run(side, f"for name in {names}; do command -v $name >/dev/null || echo $name; done")
        if found.status != 0:
            sys.exit(f"cannot start a microVM: {found.errors}")
        return set(found.output.split())


def judge(program: Program, side: str, outside: Result, inside: Result) -> str:
    if inside == outside:
        return "STALE" if side in program.differs else "same"
    if side in program.differs:
        return "listed"
    print(f"--- {program.name}: {outside.status} outside, {inside.status} on {side}", file=sys.stderr)
    print(f"{outside.output[-1500:]}--- inside\n{inside.output[-1500:]}{inside.errors[-1500:]}", file=sys.stderr)
    return "DIFFERS"


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/differential", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the part that CI runs, on the container tier")
    parser.add_argument("--binary", type=Path, default=Path("target/debug/cofferdam"))
    parser.add_argument("--sides", nargs="+", choices=SIDES)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    arguments = parser.parse_args()
    sides = arguments.sides or (["container"] if arguments.quick else SIDES)
    table = tomllib.loads(Path(__file__).with_name("table.toml").read_text())
    programs = [Program(name, **row) for name, row in table.items() if row.get("quick") or not arguments.quick]
    if unknown := set(arguments.only or []) - {program.name for program in programs}:
        parser.error(f"the table has no {', '.join(sorted(unknown))}")
    programs = [program for program in programs if not arguments.only or program.name in arguments.only]

    verdicts: dict[str, list[str]] = {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o755)
        bench = Bench(Path(top), arguments.binary, sides)
        lacking = {side: bench.lacks(side, programs) for side in sides}
        print(f"{'':24}" + "".join(f"{side:12}" for side in sides))
        for program in programs:
            outside = bench.run("outside", program.script)
            if outside.status != 0 or not outside.output:
                sys.exit(f"{program.name} fails or prints nothing outside: {outside}")
            for side in sides:
                if lacking[side] & set(program.needs.split()):
                    verdicts[side].append("-")
                else:
                    verdicts[side].append(judge(program, side, outside, bench.run(side, program.script, program.flags)))
            print(f"{program.name:24}" + "".join(f"{verdicts[side][-1]:12}" for side in sides), flush=True)
    scores = (f"{found.count('same')}/{len(found) - found.count('-')}" for found in verdicts.values())
    print(f"{'agree':24}" + "".join(f"{score:12}" for score in scores))
    return any(verdict.isupper() for side in sides if side in TIERS for verdict in verdicts[side])


if __name__ == "__main__":
    sys.exit(main())
