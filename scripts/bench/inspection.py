"""Requests whose TLS the proxy ends, beside direct ones and mitmproxy's. As a program, it is either end."""

import contextlib
import http.client
import os
import shutil
import socket
import ssl
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

ADDRESS, PORT = "127.0.0.2", 7443
MITMPROXY_PORT = 8080
SECONDS = 2
EVENTS = 200


def answer(client: ssl.SSLSocket) -> None:
    """`/events` is a stream in which each event is the time at which it was sent."""
    with client, client.makefile("rb") as lines, contextlib.suppress(OSError):
        while request := lines.readline():
            while lines.readline().strip():
                pass
            if b"/events" not in request:
                client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1024\r\n\r\n" + b"." * 1024)
                continue
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
            for _ in range(EVENTS):
                time.sleep(0.005)
                event = b"data: %f\n\n" % time.monotonic()
                client.sendall(b"%x\r\n%s\r\n" % (len(event), event))
            client.sendall(b"0\r\n\r\n")


def serve(certificate: str) -> None:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate)
    with socket.create_server((ADDRESS, PORT)) as server:
        while True:
            client = server.accept()[0]
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.suppress(OSError):
                threading.Thread(target=answer, args=[context.wrap_socket(client, server_side=True)]).start()


def load(port: int) -> None:
    """Prints requests a second on one connection, and an event's median delay in ms. Port 0 is no proxy."""
    connection = http.client.HTTPSConnection(*(("127.0.0.1", port) if port else (ADDRESS, PORT)))
    if port:
        connection.set_tunnel(ADDRESS, PORT)

    def get(path: str) -> http.client.HTTPResponse:
        connection.request("GET", path, headers={"Authorization": f"Bearer {os.environ['TOKEN']}"})
        response = connection.getresponse()
        return response if response.status == 200 else sys.exit(f"the answer was {response.status}")

    get("/").read()
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < SECONDS:
        get("/").read()
        count += 1
    delays = [time.monotonic() - float(line[5:]) for line in get("/events") if line.strip()]
    print(count / seconds, 1000 * statistics.median(delays))


@contextlib.contextmanager
def server(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Gives its authority's file, and the flags with which a sandbox has a secret for it."""
    authority, certificate = top / "authority.pem", top / "server.pem"
    new = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    subprocess.run(
        f"{new} -subj /CN=authority -keyout authority.key -out {authority.name} && "
        f"{new} -subj /CN=server -CA {authority.name} -CAkey authority.key -addext subjectAltName=IP:{ADDRESS} "
        f"-addext basicConstraints=CA:FALSE -keyout - > {certificate.name}",
        shell=True,
        cwd=top,
        check=True,
        capture_output=True,
    )
    flags = [f"--allow={ADDRESS}:{PORT}", f"--secret=TOKEN@{ADDRESS}", f"--upstream-ca={authority}"]
    with running([sys.executable, __file__, "--serve", str(certificate)], PORT, ADDRESS):
        yield authority, flags


@contextlib.contextmanager
def running(words: list[str], port: int, address: str = "127.0.0.1") -> Iterator[None]:
    with subprocess.Popen(words) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex((address, port)) == 0:
                        break
                time.sleep(0.1)
            yield
        finally:
            process.terminate()


def compare(binary: Path, runs: int, top: Path) -> dict[str, tuple[float, float]]:
    """For each way, what `load` prints."""
    own = [sys.executable, str(Path(__file__).resolve()), "--load"]
    mitmproxy = [shutil.which("mitmdump") or "mitmdump", "--quiet", "--listen-host=127.0.0.1"]
    with server(top) as (authority, flags):
        settings = [f"confdir={top}", f"ssl_verify_upstream_trusted_ca={authority}", "stream_large_bodies=1"]
        sandbox = [str(binary), "run", "--quiet", "--workspace-mode", "none", "--read", own[1], *flags, "--"]
        clients = {
            "direct": ([*own, "0"], authority),
            "ours": ([*sandbox, *own, "61080"], authority),
            "mitmproxy": ([*own, str(MITMPROXY_PORT)], top / "mitmproxy-ca-cert.pem"),
        }

        def measure(words: list[str], trusted: Path) -> list[float]:
            environment = os.environ | {"TOKEN": "made-up-token", "SSL_CERT_FILE": str(trusted)}
            return [float(word) for word in subprocess.check_output(words, env=environment).split()]

        with running([*mitmproxy, *(f"--set={each}" for each in settings)], MITMPROXY_PORT):
            rounds = [{name: measure(*client) for name, client in clients.items()} for _ in range(runs)]
    return {
        name: (statistics.median(each[name][0] for each in rounds), statistics.median(each[name][1] for each in rounds))
        for name in clients
    }


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(sys.argv[2])
    load(int(sys.argv[2]))
