"""The server as its operator sees it."""

import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import e2b
import e2b_code_interpreter as interpreter
import httpx
from e2b import Sandbox
from serving import (
    ADDRESS,
    IS_GUEST,
    KEY,
    STATE,
    TIER,
    URL,
    call,
    cofferdam,
    eventually,
    inspect,
    logged,
    out,
    raises,
    refused,
    run_case,
    serve,
    stop,
)


def metrics():
    lines = httpx.get(URL + "/metrics").text.splitlines()
    return {
        name.removeprefix("cofferdam_"): float(value)
        for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")
    }


def searched(tenant, *more):
    return [json.loads(line) for line in cofferdam("log", "show", "--json", "--tenant", tenant, *more).splitlines()]


def states():
    return {each["id"]: each["state"] for each in json.loads(cofferdam("ls", "--json"))}


def reboot():
    """Kills every warden, and so all that a sandbox has in memory."""
    for each in json.loads(cofferdam("ls", "--json")):
        if each["state"] != "stopped":
            os.kill(each["pid"], signal.SIGKILL)
    eventually(lambda: not {"running", "paused"} & set(states().values()))


def the_log_says_who_ran_what():
    serve(f"--read {sys.prefix} --env PATH={sys.prefix}/bin:/usr/bin:/bin")
    second, other = cofferdam("key", "create", "acme"), cofferdam("key", "create", "other")
    first_id, second_id = (
        each["id"] for each in json.loads(cofferdam("key", "ls", "--json")) if each["tenant"] == "acme"
    )
    box = interpreter.Sandbox.create(envs={"AT_START": "canary-1"})
    out(Sandbox.create(api_key=other), "echo theirs")
    out(box, "echo early", envs={"NAMED": "canary-2"}, user="root", cwd="/tmp")
    for _ in range(2):
        with Sandbox.create() as meanwhile:
            out(meanwhile, "true")
    time.sleep(0.01)
    since = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now := time.time())) + f"{now % 1:.3f}"[1:] + "Z"
    box.files.write("one", "canary-3")
    box.files.write_files([{"path": name, "data": "canary-4"} for name in ("two", "three")])
    box.files.rename("one", "moved")
    assert Sandbox.connect(box.sandbox_id, api_key=second).files.read("moved") == "canary-3"
    assert box.run_code("6 * 7", envs={"IN_CELL": "canary-5"}).text == "42"
    box.commands.run("python3 -m http.server 8000", background=True)
    to = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "8000"}
    eventually(lambda: httpx.get(URL, headers=to | {"E2B-Traffic-Access-Token": box.traffic_access_token}).is_success)
    assert "4096" in str(raises(Exception, lambda: box.files.read("moved" + "/." * 2100 + "/../two")))
    box.create_code_context(cwd="/tmp")
    # The record does not rest on the service inside.
    raises(Exception, lambda: out(box, "kill -9 $PPID", user="root"))
    raises(Exception, lambda: out(box, "echo unheard"))
    assert inspect(box)["tenant"] == "acme" and re.search(f"{box.sandbox_id}.* acme ", cofferdam("ls"))
    box.kill()

    records = searched("acme")
    assert [each["time"] for each in records] == sorted(each["time"] for each in records)
    assert len({each["sandbox"] for each in records}) == 3
    text = json.dumps(records)
    assert "canary" not in text and "theirs" not in text and KEY not in text and "kill -9" in text

    def find(kind, **fields):
        return [each for each in records if (fields | {"kind": kind}).items() <= each.items()]

    assert find("sandbox.start", tenant="acme") and cofferdam("log", "verify", box.sandbox_id).startswith("intact")
    (command,) = find("api.command", user="root", directory="/tmp", variables=["NAMED"])
    assert command["command"][-1] == "echo early" and command["key"] in (first_id, second_id)
    assert [each["path"] for each in find("api.file", key=command["key"])] == ["one", "two", "three", "one"]
    (read,) = find("api.file", path="moved")
    assert {read["key"], command["key"]} == {first_id, second_id}
    assert find("api.code", code="6 * 7", variables=["IN_CELL"]) and find("api.port", port=8000, key=command["key"])
    assert find("api.call", call="POST /contexts in /tmp")
    later = json.dumps(searched("acme", "--since", since))
    assert "6 * 7" in later and "echo early" not in later and "theirs" in json.dumps(searched("other", "--since", "1h"))
    assert "tenant ls" in refused("log", "show", "--tenant", "../other")


def trouble_is_logged_and_counted():
    server = serve("--max-sandboxes 9", "[tenants.few]\nsandboxes = 0")
    for key, status in ("e2b_canary", 401), (cofferdam("key", "create", "few"), 429):
        answer = call("POST", "/sandboxes", key)
        (line,) = eventually(
            lambda answer=answer: logged(server, "request.refused", request=answer.headers["x-request-id"])
        )
        assert line["status"] == answer.status_code == status and line.get("tenant") == {429: "few"}.get(status)
    assert "canary" in call("PUT", "/sandboxes/absent/network", json={"allowOut": "canary"}).text
    created = call("POST", "/sandboxes")
    assert eventually(lambda: logged(server, "sandbox.start", tenant="acme", request=created.headers["x-request-id"]))
    greedy, lost, brief, removed = (Sandbox.create() for _ in range(4))
    cofferdam("rm", removed.sandbox_id)
    raises(e2b.SandboxException, lambda: out(greedy, "exec dd if=/dev/zero of=/dev/null bs=1G count=1"))
    out(greedy, "curl -s closed.test; cat /home/ci-deploy/.env")
    os.kill(inspect(lost)["pid"], signal.SIGKILL)
    brief.set_timeout(0)
    for event, box, fields in [
        ("sandbox.out-of-memory", greedy, {}),
        ("sandbox.alert", greedy, {"rule": "decoy"}),
        ("sandbox.end", lost, {"cause": "lost", "level": "warning"}),
        ("sandbox.end", removed, {"cause": "operator"}),
        ("sandbox.end", brief, {"cause": "timeout"}),
    ]:
        eventually(lambda: logged(server, event, sandbox=box.sandbox_id, tenant="acme", **fields))  # noqa: B023
    greedy.kill()
    wanted = {f'sandbox_ends_total{{cause="{cause}"}}': 1 for cause in ("lost", "timeout", "killed")}
    wanted |= {'denials_total{kind="egress.deny"}': 1, 'limit_hits_total{limit="memory"}': 1}
    wanted |= {'http_refusals_total{status="429"}': 1, 'http_request_duration_seconds_count{route="create"}': 6}
    wanted |= {"capacity_sandboxes": 9, "promised_sandboxes": 1, "promised_memory_bytes": 512 << 20}
    page = metrics()
    assert {name: page[name] for name in wanted} == wanted, page
    assert sum(value for name, value in page.items() if name.startswith("alerts_total")) == 1
    assert "canary" not in server.log.read_text() and KEY not in server.log.read_text()

    promtool = [os.environ["PROMTOOL"], "check"]
    subprocess.run([*promtool, "metrics"], input=httpx.get(URL + "/metrics").content, check=True)
    subprocess.run([*promtool, "rules", "alerts.yaml"], check=True)
    named = set(re.findall(r"cofferdam_(\w+)", Path("alerts.yaml").read_text()))
    assert named - {name.split("{")[0] for name in page} == {"nodes"}


def a_hangup_reloads_certificates_and_tenants():
    def make_certificate():
        make = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=x -addext"
        subprocess.run([*make.split(), f"subjectAltName=IP:{ADDRESS}"], check=True, capture_output=True)
        return ssl.create_default_context(cafile="cert")

    def create(trust):
        return httpx.post(f"https://{ADDRESS}:3000/sandboxes", headers={"X-API-Key": KEY}, verify=trust).status_code

    def reload(until):
        server.send_signal(signal.SIGHUP)
        eventually(until)

    old = make_certificate()
    server = serve("--tls-cert cert --tls-key key", "[default]\nsandboxes = 1")
    assert [create(old), create(old)] == [201, 429]
    with old.wrap_socket(socket.create_connection((ADDRESS, 3000)), server_hostname=ADDRESS) as kept:
        new = make_certificate()
        Path("tenants.toml").write_text("version = 1\n[default]\nsandboxes = 2")
        reload(lambda: len(logged(server, "reload")) == 2)
        kept.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert kept.recv(12) == b"HTTP/1.1 200"
    assert [create(new), create(new)] == [201, 429]
    raises(httpx.ConnectError, lambda: create(old))

    Path("tenants.toml").write_text("version = 1\n[default]\nsandboxs = 3")
    Path("key").write_text("")
    reload(lambda: len(logged(server, level="error")) == 2)
    assert "sandboxs" in server.log.read_text() and create(new) == 429
    assert "cofferdam_reload_failed 1" in httpx.get(f"https://{ADDRESS}:3000/metrics", verify=new).text


def a_timeout_needs_no_server():
    server = serve()
    ending, pausing, later = (
        Sandbox.create(),
        Sandbox.create(lifecycle={"on_timeout": "pause"}),
        Sandbox.create(timeout=30),
    )
    pausing.files.write("kept", "yes")
    later.set_timeout(600)
    for box in ending, pausing:
        box.set_timeout(3)
    stop(server)
    assert set(states().values()) == {"running"}
    eventually(lambda: [name for name, state in states().items() if state == "running"] == [later.sandbox_id])
    serve()
    assert not ending.is_running() and pausing.get_info().state == "paused"
    assert pausing.connect().files.read("kept") == "yes"


def a_removed_tenant_leaves_nothing_to_its_name():
    server, other = serve(), cofferdam("key", "create", "other")
    theirs = Sandbox.create(api_key=other)
    boots = set(STATE.glob("warm/*"))
    for is_serving in True, False:
        key = cofferdam("key", "create", "going")
        running, paused = (Sandbox.create(api_key=key) for _ in range(2))
        running.files.write("note", "canary-file")
        snapshot = call("POST", f"/sandboxes/{running.sandbox_id}/snapshots", key, json={"name": "saved"}).json()
        paused.pause()
        if not IS_GUEST:
            e2b.Template.build(e2b.Template().from_base_image().run_cmd("echo x > x"), "app", api_key=key)
        assert re.search(rf"going +1 +2 +1 +{int(not IS_GUEST)}", cofferdam("tenant", "ls"))
        assert len(set(STATE.glob("warm/*")) - boots) == ("microvm" in TIER)
        if not is_serving:
            stop(server)
        assert "with 1 key, 2 sandboxes, 1 snapshot" in cofferdam("tenant", "rm", "going")
        assert cofferdam("ls", "-q") == theirs.sandbox_id and "going" not in cofferdam("tenant", "ls")
        assert os.listdir(STATE / "sandboxes") == [theirs.sandbox_id]
        assert set(STATE.glob("warm/*")) <= boots
        if not is_serving:
            serve()
        again = cofferdam("key", "create", "going")
        assert call("GET", "/sandboxes", key).status_code == 401 and not running.is_running()
        assert [call("GET", path, again).json() for path in ("/v2/sandboxes", "/snapshots", "/templates")] == [[]] * 3
        for name in snapshot["snapshotID"], "saved", "app":
            assert call("POST", "/sandboxes", again, json={"templateID": name}).status_code == 404
        assert call("GET", f"/cofferdam/v1/sandboxes/{running.sandbox_id}/log", again).status_code == 404
        retired = re.search(r"going@\S+Z", refused("log", "show", "--tenant", "going"))[0]
        assert searched(retired) and out(theirs, "echo on") == "on"
        cofferdam("key", "revoke", again)
    assert "none of that name" in refused("tenant", "rm", "absent")


def a_pause_and_a_drain_outlast_a_reboot():
    server = serve()
    paused, running = Sandbox.create(timeout=600), Sandbox.create(timeout=600)
    sleepers = []
    for box in paused, running:
        box.files.write("kept", box.sandbox_id)
        sleepers.append(box.commands.run("sleep 600", background=True).pid)
    paused.pause()
    assert inspect(paused)["state"] == ("stopped" if IS_GUEST else "paused")
    assert "drained" in cofferdam("drain") and set(states().values()) == {"stopped"}
    assert call("POST", "/sandboxes").status_code == 503 == call("GET", "/health").status_code
    stop(server)
    server = serve(says="listening")
    assert call("POST", "/sandboxes").status_code == 503
    cofferdam("drain", "--cancel")
    # Its tenant did not pause it, so a command is enough to wake it.
    assert out(running, "cat kept") == running.sandbox_id and not paused.is_running()
    assert paused.connect().files.read("kept") == paused.sandbox_id
    for box, sleeper in zip((paused, running), sleepers, strict=True):
        assert [each.pid for each in box.commands.list()] == [sleeper] * IS_GUEST

    paused.files.write("kept", "later")
    paused.pause()
    stop(server)
    reboot()
    server = serve()
    assert paused.connect().files.read("kept") == "later" and not running.is_running()
    assert logged(server, "sandbox.end", sandbox=running.sandbox_id)
    stop(server)
    assert "none is running" in refused("drain")


def a_backup_of_a_busy_server_is_restored_elsewhere():
    server = serve()
    running, paused = Sandbox.create(timeout=600), Sandbox.create(timeout=600)
    for box in running, paused:
        box.files.write("kept", box.sandbox_id)
    sleeper = paused.commands.run("sleep 600", background=True).pid
    paused.pause()
    snapshot, done = running.create_snapshot().snapshot_id, threading.Event()

    def churn():
        while not done.is_set():
            with Sandbox.create() as box:
                box.files.write("kept", "churn")
                made = box.create_snapshot().snapshot_id
                box.pause()
            Sandbox.delete_snapshot(made)

    load = threading.Thread(target=churn)
    load.start()
    try:
        for _ in range(1 if IS_GUEST else 8):
            assert "backed up 1 key" in cofferdam("backup", "backup")
    finally:
        done.set()
        load.join()
    assert out(running, "echo after > kept; echo on") == "on" and Path("backup").stat().st_mode & 0o77 == 0
    assert "not a backup" in refused("backup", "tenants.toml") and "is running" in refused("restore", "backup")
    stop(server)
    assert "not empty" in refused("restore", "backup")
    cofferdam("rm", "--force", *cofferdam("ls", "-q").split())
    STATE.rename(STATE.with_name("gone"))

    os.environ["COFFERDAM_HOME"] = str(STATE.with_name("elsewhere"))
    try:
        whole = Path("backup").read_bytes()
        middle = len(whole) // 2
        for damaged in whole[:-9], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]:
            Path("damaged").write_bytes(damaged)
            assert "damaged" in refused("restore", "damaged").split(":", 2)[2]
        shutil.rmtree(STATE.with_name("gone"))
        assert "restored 1 key" in cofferdam("restore", "backup")
        server = serve()
        assert not logged(server, "stray") and out(running, "cat kept") == running.sandbox_id
        assert paused.connect().files.read("kept") == paused.sandbox_id
        assert [each.pid for each in paused.commands.list()] == [sleeper] * IS_GUEST
        assert Sandbox.create(snapshot).files.read("kept") == running.sandbox_id
        # Whatever else it lists is whole.
        for each in call("GET", "/v2/sandboxes").json():
            assert out(Sandbox.connect(each["sandboxID"]), "echo on") == "on"
        for each in call("GET", "/snapshots").json():
            assert Sandbox.create(each["snapshotID"]).files.exists("kept")
        assert searched("acme", running.sandbox_id)[0]["kind"] == "sandbox.start"
        Path(os.environ["COFFERDAM_HOME"], "taint").mkdir(0o700, exist_ok=True)
        Path(os.environ["COFFERDAM_HOME"], "taint/mark").touch(0o600)
        assert "tainted" in refused("backup", "backup") and Path("backup").read_bytes() == whole
    finally:
        stop(server)
        subprocess.run("$CD ls -q | xargs -r $CD rm --force", shell=True, check=True)


run_case(globals())
