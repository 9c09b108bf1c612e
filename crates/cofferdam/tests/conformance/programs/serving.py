"""What the server's cases share. Their arguments are CASE ADDRESS TIER-FLAGS..., and each starts its own servers."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx

CASE, ADDRESS, *TIER = sys.argv[1:]
URL = f"http://{ADDRESS}:3000"
STATE = Path.home() / ".local/state/cofferdam"
# Whether a pause writes the sandbox's memory to the disk.
IS_GUEST = "container" not in TIER
# The SDK would otherwise turn to E2B's cloud.
os.environ |= {"E2B_API_URL": URL, "E2B_SANDBOX_URL": URL, "E2B_VOLUME_API_URL": URL, "E2B_DOMAIN": "localhost"}

servers = []


def cofferdam(*words):
    return subprocess.check_output([os.environ["CD"], *words], text=True).strip()


def refused(*words):
    ran = subprocess.run([os.environ["CD"], *words], capture_output=True, text=True, timeout=60)
    assert ran.returncode == 125, ran
    return ran.stderr


def inspect(box):
    return json.loads(cofferdam("inspect", "--json", box.sandbox_id))


def logged(server, event=None, **fields):
    """The whole lines of its log that have those fields. Every line must be JSON."""
    records = [json.loads(line) for line in server.log.read_text().split("\n")[:-1]]
    wanted = fields | ({"event": event} if event else {})
    return [record for record in records if wanted.items() <= record.items()]


def serve(flags="", tenants="", says=""):
    Path("tenants.toml").write_text(f"version = 1\n{tenants}")
    words = [os.environ["CD"], "serve", "--listen", f"{ADDRESS}:3000", "--allow-unpatched-host", *TIER]
    log = Path(f"server-{len(servers)}.log")
    with log.open("w") as file:
        server = subprocess.Popen([*words, "--tenants", "tenants.toml", *flags.split()], stderr=file)
    server.log = log
    servers.append(server)
    eventually(lambda: "listening on" in log.read_text() or server.poll() is not None)
    assert server.poll() is None and says in log.read_text() and (says or not logged(server, level="error"))
    return server


def stop(server):
    server.kill()
    server.wait()


def call(method, path, key=None, headers=None, **more):
    return httpx.request(method, URL + path, headers={"X-API-Key": key or KEY} | (headers or {}), timeout=120, **more)


def raises(kind, action):
    try:
        action()
    except kind as error:
        return error
    raise AssertionError(f"no {kind}")


def eventually(look):
    deadline = time.monotonic() + 60
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def out(box, command, **more):
    return box.commands.run(command, **more).stdout.strip()


def run_case(cases):
    try:
        cases[CASE]()
    except BaseException:
        for each in servers:
            print(f"--- {each.log}\n{each.log.read_text()[-2500:]}", file=sys.stderr)
        raise
    finally:
        for each in servers:
            stop(each)


KEY = os.environ["E2B_API_KEY"] = cofferdam("key", "create", "acme")
