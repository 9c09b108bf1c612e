"""CONNECT tunnels on loopback, beside a direct connection, squid and tinyproxy. As a program, it is either end, or a relay."""

import contextlib
import fcntl
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

SERVER = ("127.0.0.2", 7000)
RELAY_PORT = 7001
MEBIBYTES = 1000
CONNECTIONS = 1500


def serve() -> None:
    """Sends a client as many MiB as its first line asks for, and a last byte."""
    block = bytes(1 << 20)
    with socket.create_server(SERVER) as server:
        while True:
            with server.accept()[0] as client:
                for _ in range(int(client.recv(16))):
                    client.sendall(block)
                client.sendall(b"!")


def relay() -> None:
    """The least that a proxy can do for a download: it checks nothing, and copies no byte."""
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 1 << 20)
    with socket.create_server(("127.0.0.1", RELAY_PORT)) as listener:
        while True:
            with listener.accept()[0] as client, socket.create_connection(SERVER) as server:
                client.recv(4096)
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                server.sendall(client.recv(16))
                while left := os.splice(server.fileno(), writer, 1 << 20):
                    while left:
                        left -= os.splice(reader, client.fileno(), left)


def fetch(port: int, mebibytes: int, buffer: bytearray) -> None:
    """Port 0 is no proxy."""
    with socket.create_connection(("127.0.0.1", port) if port else SERVER) as proxy:
        if port:
            proxy.sendall(b"CONNECT %s:%d HTTP/1.1\r\n\r\n" % (SERVER[0].encode(), SERVER[1]))
        head = b""
        while port and not head.endswith(b"\r\n\r\n"):
            head += proxy.recv(4096) or sys.exit("the proxy hung up")
        proxy.sendall(b"%d\n" % mebibytes)
        left = (mebibytes << 20) + 1
        while left > 0:
            left -= proxy.recv_into(buffer) or sys.exit("the tunnel closed early")


def load(port: int) -> None:
    """Prints MiB a second through one tunnel, and serial connections a second."""
    buffer = bytearray(1 << 20)
    fetch(port, 0, buffer)
    start = time.perf_counter()
    fetch(port, MEBIBYTES, buffer)
    middle = time.perf_counter()
    for _ in range(CONNECTIONS):
        fetch(port, 0, buffer)
    print(MEBIBYTES / (middle - start), CONNECTIONS / (time.perf_counter() - middle))


def compare(binary: Path, runs: int, top: Path) -> Iterator[tuple[str, float, str, float, float | None]]:
    top.chmod(0o777)
    squid = "http_port 127.0.0.1:3128\nhttp_access allow all\ncache deny all\npid_filename none\npinger_enable off\n"
    logs = f"access_log {top}/squid.log\ncache_log /dev/null\nshutdown_lifetime 0 seconds\n"
    (top / "squid.conf").write_text(squid + logs)
    (top / "tiny.conf").write_text(f'Listen 127.0.0.1\nPort 8888\nLogLevel Connect\nLogFile "{top}/tiny.log"\n')
    own = [sys.executable, str(Path(__file__).resolve())]
    sandbox = [str(binary), "run", "--quiet", "--workspace-mode", "none", "--read", own[1]]
    clients = {
        "direct": [*own, "--load", "0"],
        "ours": [*sandbox, "--allow", f"{SERVER[0]}:{SERVER[1]}", "--", *own, "--load", "61080"],
        "relay": [*own, "--load", str(RELAY_PORT)],
        "squid": [*own, "--load", "3128"],
        "tinyproxy": [*own, "--load", "8888"],
    }
    servers = [[*own, "--serve"], [*own, "--relay"]]
    servers += [["/usr/sbin/squid", "-N", "-f", "squid.conf"], ["tinyproxy", "-d", "-c", "tiny.conf"]]
    with contextlib.ExitStack() as stack:
        for words in servers:
            stack.callback(stack.enter_context(subprocess.Popen(words, cwd=top)).terminate)
        time.sleep(3)
        rounds = [
            {name: subprocess.check_output(words).split() for name, words in clients.items()} for _ in range(runs)
        ]
    rates, counts = (
        {name: statistics.median(float(each[name][index]) for each in rounds) for name in clients} for index in (0, 1)
    )
    for peer, target in ("direct", 0.7), ("squid", 1):
        yield ("One tunnel, MiB/s", rates["ours"], peer, rates[peer], target)
    yield ("A bare relay, MiB/s", rates["relay"], "direct", rates["direct"], None)
    yield ("New connections a second", counts["ours"], "tinyproxy", counts["tinyproxy"], 1)


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve()
    if sys.argv[1] == "--relay":
        relay()
    load(int(sys.argv[2]))
