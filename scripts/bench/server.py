"""`cofferdam serve` on the container tier. It needs root."""

import base64
import contextlib
import http.client
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from measuring import Row
from plane import eventually

Json = dict[str, Any]


class Refused(SystemExit):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """One connection, kept open as an SDK keeps it. Any error raises."""

    def __init__(self, key: str, port: int = 3000) -> None:
        self.key, self.connection = key, http.client.HTTPConnection("127.0.0.1", port, timeout=300)

    def send(self, method: str, path: str, body: Any = None, headers: Json | None = None) -> bytes:
        self.connection.request(method, path, body, headers or {"X-API-Key": self.key})
        answer = self.connection.getresponse()
        data = answer.read()
        if answer.status >= 300:
            raise Refused(answer.status, f"{method} {path}: {answer.status} {data!r}")
        return data

    def create(self, **fields: Any) -> Json:
        return dict(json.loads(self.send("POST", "/v2/sandboxes", json.dumps({"timeout": 900, **fields}))))

    def inside(self, box: Json, path: str, body: Any, headers: Json) -> bytes:
        to = {"E2b-Sandbox-Id": box["sandboxID"], "X-Access-Token": box["envdAccessToken"]}
        return self.send("POST", path, body, to | headers)

    def run(self, box: Json, *words: str) -> str:
        request = json.dumps({"process": {"cmd": words[0], "args": words[1:]}}).encode()
        frame = b"\0" + len(request).to_bytes(4, "big") + request
        stream = self.inside(box, "/process.Process/Start", frame, {"Content-Type": "application/connect+json"})
        events = []
        while stream:
            end = 5 + int.from_bytes(stream[1:5], "big")
            events.append(json.loads(stream[5:end]).get("event", {}))
            stream = stream[end:]
        if not any(event.get("end", {}).get("exited") and not event["end"].get("exitCode") for event in events):
            raise Refused(502, f"{words} failed: {events}")
        return b"".join(base64.b64decode(event.get("data", {}).get("stdout", "")) for event in events).decode()

    def kill(self, box: Json) -> None:
        self.send("DELETE", f"/sandboxes/{box['sandboxID']}")


def beside_runc(client: Client, runs: int) -> Row:
    runc = ["runc", "--root", "runc-state"]
    subprocess.run([*runc, "spec"], check=True)
    Path("rootfs/bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", "rootfs/bin/true")
    bundle = json.loads(Path("config.json").read_text())
    bundle["process"] |= {"terminal": False, "args": ["true"]}
    bundle["linux"]["cgroupsPath"] = f"cofferdam-bench-{os.getpid()}"
    Path("config.json").write_text(json.dumps(bundle))
    ours, theirs = [], []
    for _ in range(runs):
        time.sleep(0.05)
        started = time.perf_counter()
        client.run(box := client.create(), "/bin/true")
        ours.append(1000 * (time.perf_counter() - started))
        client.kill(box)
        time.sleep(0.05)
        started = time.perf_counter()
        subprocess.run([*runc, "run", "peer"], check=True, stdin=subprocess.DEVNULL)
        theirs.append(1000 * (time.perf_counter() - started))
    return Row(
        "Create and a first command over HTTP, ms", statistics.median(ours), "`runc run`", statistics.median(theirs), 1
    )


def crowd(key: str, sandboxes: int, clients: int) -> float:
    def use(box: Json) -> None:
        if Client(key).run(box, "sh", "-c", "echo $COFFERDAM_SANDBOX").strip() != box["sandboxID"]:
            raise SystemExit("a command reached the wrong sandbox")

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        boxes = list(pool.map(lambda _: Client(key).create(), range(sandboxes)))
        list(pool.map(use, boxes * 5))
        list(pool.map(lambda box: Client(key).kill(box), boxes))
    return time.perf_counter() - started


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def front_end(parent: int) -> Iterator[int]:
    """The server's other processes."""
    for task in Path(f"/proc/{parent}/task").iterdir():
        with contextlib.suppress(FileNotFoundError):
            for child in map(int, (task / "children").read_text().split()):
                if Path(f"/proc/{child}/exe").readlink().name == "cofferdam-server":
                    yield from (child, *front_end(child))


def upload(client: Client, server: int, mib: int) -> tuple[float, float]:
    # The file is in memory, and counts against the sandbox's.
    box = client.create(memoryMB=2048)
    headers = {"Content-Type": "application/octet-stream", "Content-Length": str(mib << 20)}
    client.inside(box, "/files?path=big", (bytes(1 << 20) for _ in range(mib)), headers)
    size, service = client.run(box, "sh", "-c", "wc -c < big; grep -o 'VmHWM.*' /proc/$PPID/status").splitlines()
    if int(size) != mib << 20:
        raise SystemExit("the upload is not whole")
    client.kill(box)
    return max(map(peak_mib, [server, *front_end(server)])), int(service.split()[1]) / 1024


def server(binary: Path, runs: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        os.environ["COFFERDAM_HOME"] = f"{name}/state"
        Path("terms").write_text('version = 1\n[default]\nsandboxes = 250\nmemory = "1024GiB"\n')
        key = subprocess.check_output([binary, "key", "create", "bench"], text=True).strip()
        flags = "--isolation container --allow example.com --allow-unpatched-host --tenants terms --timeout 15m"
        with open("log", "w") as log:
            server = subprocess.Popen([binary, "serve", *flags.split()], stderr=log)
        try:
            eventually(lambda: "listening" in Path("log").read_text(), 10)
            small, large = (upload(Client(key), server.pid, mib) for mib in (16, 1024))
            yield Row("The server's peak RSS after an upload of 1 GiB, MiB", large[0], "16 MiB", small[0])
            yield Row("The same of the service inside", large[1], "16 MiB", small[1])
            yield beside_runc(Client(key), 2 * runs)
            yield Row(
                "200 served sandboxes, 50 clients, 5 commands each, s",
                crowd(key, 200, 50),
                "20 and 5",
                crowd(key, 20, 5),
            )
        finally:
            server.terminate()
            server.wait()
            for sandbox in subprocess.check_output([binary, "ls", "-q"], text=True).split():
                subprocess.run([binary, "rm", "--force", sandbox], check=False)
            del os.environ["COFFERDAM_HOME"]
