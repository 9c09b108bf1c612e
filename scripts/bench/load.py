"""A server with 200 live sandboxes under load, while its processes are killed at random. It needs root.

It kills only its own descendants, and ends with an error if anything that was acknowledged is lost or is left behind.
"""

import contextlib
import ctypes
import http.client
import json
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from measuring import Row
from plane import eventually
from server import Client, Json, Refused, front_end

T = TypeVar("T")
SET_CHILD_SUBREAPER = 36
LIVE = 200
TENANTS = ["one", "two", "three", "four"]
TERMS = """version = 1
[default]
memory = "1024GiB"
requests_per_minute = 1000000
[tenants.noisy]
sandboxes = 5
requests_per_minute = 6000
"""


def children(pid: int) -> list[int]:
    return [int(word) for tasks in Path(f"/proc/{pid}/task").glob("*/children") for word in tasks.read_text().split()]


def anonymous_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def hammer(key: str) -> None:
    """Asks for a sandbox 200 times a second, which is twice its rate."""
    client, due = Client(key), time.monotonic()
    while True:
        with contextlib.suppress(Refused):
            client.create()
        time.sleep(max(0, (due := due + 0.005) - time.monotonic()))


class Load:
    def __init__(self, binary: Path) -> None:
        self.binary, self.local, self.kills = binary, threading.local(), Counter[str]()
        self.keys = {name: self.cofferdam("key", "create", name) for name in [*TENANTS, "noisy"]}
        # The sandboxes whose wardens were killed, those that should be there, and the commands that were answered.
        self.victims: set[str] = set()
        self.kept: dict[str, tuple[str, Json]] = {}
        self.commands: list[tuple[str, str]] = []
        self.restarts: list[float] = []
        self.start()

    def cofferdam(self, *words: str) -> str:
        return subprocess.check_output([self.binary, *words], text=True).strip()

    def start(self) -> None:
        flags = "--isolation container --allow example.com --allow-unpatched-host --tenants terms --timeout 1h"
        with open("log", "a") as log:
            self.broker = subprocess.Popen([self.binary, "serve", *flags.split(), "--max-memory", "4TiB"], stderr=log)

    def insist(self, tenant: str, ask: Callable[[Client], T], box: Json | None = None) -> T | None:
        """Tries until it has an answer, as a careful client would. There is none if that sandbox's warden was killed."""
        deadline, clients = time.monotonic() + 120, self.local.__dict__
        while True:
            try:
                return ask(clients.setdefault(tenant, Client(self.keys[tenant])))
            except (OSError, http.client.HTTPException, Refused) as error:
                clients.pop(tenant).connection.close()
                if box and box["sandboxID"] in self.victims:
                    return None
                if isinstance(error, Refused) and error.status < 500 or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def begin(self, tenant: str, name: str) -> Json:
        """Makes a sandbox, and writes its id in a file there."""
        headers, body = {"X-API-Key": self.keys[tenant], "Idempotency-Key": name}, json.dumps({"timeout": 3600})
        box = dict(json.loads(self.insist(tenant, lambda own: own.send("POST", "/v2/sandboxes", body, headers)) or ""))
        self.kept[box["sandboxID"]] = tenant, box
        if self.insist(tenant, lambda own: own.run(box, "sh", "-c", f"echo {box['sandboxID']} > id"), box) is not None:
            self.commands.append((tenant, box["sandboxID"]))
        return box

    def pause(self, tenant: str, box: Json) -> bool:
        def ask(own: Client) -> bool:
            try:
                own.send("POST", f"/sandboxes/{box['sandboxID']}/pause", "{}")
            except Refused as refusal:
                # An earlier try has gone through.
                if refusal.status != 409:
                    raise
            return True

        return bool(self.insist(tenant, ask, box))

    def check(self, tenant: str, box: Json, must_be_there: bool) -> None:
        def ask(own: Client) -> str:
            own.send("POST", f"/sandboxes/{box['sandboxID']}/connect", '{"timeout": 3600}')
            return own.run(box, "cat", "id").strip()

        if self.insist(tenant, ask, None if must_be_there else box) not in (None, box["sandboxID"]):
            raise SystemExit(f"{box['sandboxID']} has lost its file")

    def end(self, tenant: str, box: Json) -> None:
        try:
            self.insist(tenant, lambda own: own.kill(box))
        except Refused as refusal:
            if refusal.status != 404:
                raise
        self.kept.pop(box["sandboxID"], None)

    def cycle(self, name: str, number: int) -> float:
        tenant, started = TENANTS[number % len(TENANTS)], time.perf_counter()
        box = self.begin(tenant, f"{name}-{number}")
        if name == "chaos" and number % 21 == 0 and self.pause(tenant, box):
            self.check(tenant, box, False)
        self.end(tenant, box)
        return 1000 * (time.perf_counter() - started)

    def cycles(self, name: str, numbers: range) -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda number: self.cycle(name, number), numbers))

    def memory(self) -> float:
        return sum(map(anonymous_mib, [self.broker.pid, *front_end(self.broker.pid)]))

    def kill_one(self, chance: random.Random) -> None:
        kind = chance.choice(["front end", "broker", "warden"])
        if kind == "broker":
            self.broker.kill()
            self.broker.wait()
            self.start()
            began = time.monotonic()
            self.insist(TENANTS[0], lambda own: own.send("GET", "/health"))
            self.restarts.append(time.monotonic() - began)
        elif kind == "front end":
            os.kill(list(front_end(self.broker.pid))[-1], signal.SIGKILL)
        else:
            # Half of them are among the few that a cycle is using.
            kept = list(self.kept)
            victim = chance.choice(kept if chance.random() < 0.5 else kept[-2:])
            warden = json.loads(Path(f"state/sandboxes/{victim}/record.json").read_text())["pid"]
            if warden not in children(os.getpid()) + children(self.broker.pid):
                return
            self.victims.add(victim)
            os.kill(warden, signal.SIGKILL)
        self.kills[kind] += 1

    def kill_at_random(self, done: threading.Event) -> None:
        chance = random.Random(1)
        while not done.wait(chance.uniform(0, 3)):
            with contextlib.suppress(OSError, IndexError):
                self.kill_one(chance)

    def p99_beside_a_noisy_tenant(self, count: int) -> Row:
        times: list[list[float]] = [[], []]
        for turn in range(10):
            noise = multiprocessing.get_context("spawn").Process(target=hammer, args=[self.keys["noisy"]])
            if turn % 2:
                noise.start()
            time.sleep(1)
            times[turn % 2] += [self.cycle(f"turn-{turn}", 4 * number) for number in range(count // 5)]
            if turn % 2:
                noise.kill()
                noise.join()
        alone, beside = (statistics.quantiles(each, n=100)[98] for each in times)
        return Row("p99 of a cycle beside a tenant at its quota, ms", beside, "alone", alone, 2)

    def check_the_logs(self) -> None:
        logged: set[tuple[str, str]] = set()
        for tenant in TENANTS:
            records = map(json.loads, self.cofferdam("log", "show", "--json", "--tenant", tenant).splitlines())
            logged |= {(tenant, record["sandbox"]) for record in records if record["kind"] == "api.command"}
        if missing := set(self.commands) - logged:
            raise SystemExit(f"these commands have no record: {missing}")

    def clear(self) -> int:
        """Returns how many sandboxes no client knew of, since the broker died between making one and noting its answer."""
        for tenant, box in list(self.kept.values()):
            self.end(tenant, box)
        unknown = 0
        for tenant in self.keys:
            for box in json.loads(self.insist(tenant, lambda own: own.send("GET", "/v2/sandboxes")) or ""):
                self.end(tenant, box)
                unknown += tenant != "noisy"
        return unknown


def leftovers() -> set[object]:
    """Orphans become this process's children, so none can hide."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    own = [line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    cgroups = [path for name, place in own for path in Path(f"/sys/fs/cgroup/{name}{place}").glob("cofferdam-*")]
    ours = [pid for pid in children(os.getpid()) if "cofferdam" in Path(f"/proc/{pid}/exe").readlink().name]
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    return {*ours, *cgroups, *mounts, *Path("state/sandboxes").glob("*")}


def measure(load: Load, cycles: int) -> Iterator[Row]:
    live = [(TENANTS[number % 4], load.begin(TENANTS[number % 4], f"live-{number}")) for number in range(LIVE)]
    paused = {box["sandboxID"] for tenant, box in live[::5] if load.pause(tenant, box)}
    yield load.p99_beside_a_noisy_tenant(cycles // 10)
    early = load.memory()
    load.cycles("calm", range(cycles // 2))
    yield Row(f"The server's memory after {cycles // 2:,} more cycles, MiB", load.memory(), "before", early, 1.2)

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(load.kill_at_random, done)
        try:
            load.cycles("chaos", range(cycles))
        finally:
            done.set()
        killing.result()
    for tenant, box in live:
        load.check(tenant, box, box["sandboxID"] in paused)
    load.check_the_logs()
    restart = f"a restart took {statistics.median(load.restarts):.1f} s"
    print(f"{cycles:,} cycles; killed {dict(load.kills)}; {restart}; {load.clear()} made twice", file=sys.stderr)


def load(binary: Path, runs: int) -> Iterator[Row]:
    if ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise SystemExit("cannot adopt orphans")
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        os.environ["COFFERDAM_HOME"] = f"{name}/state"
        Path("terms").write_text(TERMS)
        before, running = leftovers(), Load(binary)
        try:
            yield from measure(running, 500 * runs)
            # The bare records of sandboxes that were cut short stay for up to an hour, so they are made that old.
            for mark in Path("state/sandboxes").glob("*/spent"):
                os.utime(mark, (0, 0))
            running.cofferdam("ls")
            with contextlib.suppress(TimeoutError):
                eventually(lambda: leftovers() - before == {running.broker.pid}, 20)
            if left := leftovers() - before - {running.broker.pid}:
                raise SystemExit(f"left behind: {left}")
        except BaseException:
            troubles = [line for line in Path("log").read_text().splitlines() if '"level":"info"' not in line]
            print(*troubles[-20:], sep="\n", file=sys.stderr)
            raise
        finally:
            running.broker.terminate()
            running.broker.wait()
            for sandbox in running.cofferdam("ls", "-q").split():
                subprocess.run([binary, "rm", "--force", sandbox], check=False)
            del os.environ["COFFERDAM_HOME"]
