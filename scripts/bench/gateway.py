"""What a gateway adds to a create, and its placement among simulated nodes. It needs root."""

import hashlib
import http.client
import json
import socket
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fleet import GATEWAYS, LEASES, NODES, Fleet, installed
from measuring import Row
from plane import eventually


class Caller:
    """One connection, kept open."""

    def __init__(self, connection: http.client.HTTPConnection, headers: dict[str, str]) -> None:
        self.connection, self.headers = connection, headers

    def send(self, method: str, path: str) -> tuple[int, str]:
        self.connection.request(method, path, headers=self.headers)
        answer = self.connection.getresponse()
        return answer.status, answer.read().decode()

    def time_create(self) -> float:
        time.sleep(0.02)
        started = time.perf_counter()
        status, text = self.send("POST", "/sandboxes")
        milliseconds = 1000 * (time.perf_counter() - started)
        if status != 201:
            raise SystemExit(text)
        self.send("DELETE", f"/sandboxes/{json.loads(text)['sandboxID']}")
        return milliseconds

    def metric(self, name: str) -> float:
        return float(self.send("GET", "/metrics")[1].split(f"\ncofferdam_{name} ")[1].split()[0])


def direct(fleet: Fleet, key: str) -> Caller:
    """Calls a node as a gateway would."""
    identity = fleet.gateways[0].root / "run/cofferdam/tls"
    context = fleet.context_for("a")
    context.load_cert_chain(identity / "tls.crt", identity / "tls.key")
    connection = http.client.HTTPConnection(NODES["a"], 3443)
    connection.sock = context.wrap_socket(
        socket.create_connection((NODES["a"], 3443)), server_hostname="node.cofferdam.internal"
    )
    digest = hashlib.sha256(key.encode()).hexdigest()
    vouched = {"tenant": "bench", "key": digest, "elsewhere": {"sandboxes": 0, "memory": 0, "disk": 0}, "origin": ""}
    return Caller(connection, {"x-cofferdam-vouched": json.dumps(vouched)})


def simulate(fleet: Fleet, numbers: range) -> None:
    """Each is a real Node and Lease, fit for the tenant and half full, so it is weighed and never chosen."""
    each = {"sandboxes": 5, "memory": 5 << 29, "disk": 5 << 28}
    report = fleet.report("a") | {"usage": {f"tenant-{number}": each for number in range(20)}}

    def add(name: str) -> None:
        fleet.plane.add_node(name, "127.0.9.9", {})
        metadata = {"name": f"node-{name}", "annotations": {"cofferdam.internal/report": json.dumps(report)}}
        fleet.plane.call("POST", LEASES, {"metadata": metadata, "spec": {"leaseDurationSeconds": 300}})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, [f"simulated-{number}" for number in numbers]))


def gateway(binary: Path, runs: int) -> Iterator[Row]:
    runs, placements = 10 * runs, []
    with installed(binary, {"pools": {"default": {"isolation": "container"}}}) as fleet:
        # They would add a guard Pod for each simulated node, while the clock runs.
        for controller in fleet.controllers:
            controller.kill()
        key = fleet.add_tenant("bench")
        gateway = Caller(http.client.HTTPConnection(GATEWAYS[0], 3000), {"X-API-Key": key})
        for earlier, count in [(3, 3), (3, 100), (100, 1000)]:
            gateway.connection.close()
            simulate(fleet, range(earlier, count))
            eventually(lambda: gateway.metric('nodes{state="serving"}') == count)
            eventually(lambda: gateway.send("GET", "/sandboxes/none")[0] == 404)
            node, before = direct(fleet, key), gateway.metric("placement_seconds_total")
            times = [(gateway.time_create(), node.time_create()) for _ in range(runs)]
            placement = 1e6 * (gateway.metric("placement_seconds_total") - before) / runs
            through, beside = map(statistics.median, zip(*times))
            placements.append(placement)
            if count != 100:
                yield Row(f"A create through a gateway, with {count:,} nodes, ms", through, "direct", beside, 1.3)
    yield Row("Placement among 1,000 nodes, µs", placements[2], "100", placements[1])
