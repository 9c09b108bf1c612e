"""The server as its tenants see it, through E2B's SDKs."""

import base64
import http.client
import http.server
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import e2b
import e2b_code_interpreter as interpreter
import httpx
from e2b import Sandbox
from serving import (
    ADDRESS,
    IS_GUEST,
    KEY,
    TIER,
    URL,
    call,
    cofferdam,
    eventually,
    logged,
    out,
    raises,
    run_case,
    serve,
    servers,
    stop,
)


def the_python_sdk_works():
    serve()
    box = Sandbox.create(envs={"A": "1"})
    assert out(box, "echo $A $B $(id -un) $PWD", envs={"B": "2"}) == "1 2 user /home/user"
    assert raises(e2b.CommandExitException, lambda: box.commands.run("echo no >&2; exit 3")).exit_code == 3
    data = os.urandom(300_000)
    box.files.write("a/b", data)
    assert box.files.read("/home/user/a/b", format="bytes") == data
    cat = box.commands.run("cat", background=True, stdin=True)
    box.pause()
    assert not box.is_running()
    box.connect()
    cat = box.commands.connect(cat.pid)
    box.commands.send_stdin(cat.pid, "still here")
    box.commands.close_stdin(cat.pid)
    assert cat.wait().stdout == "still here"
    (twin,) = box.fork(timeout=60)
    assert out(twin, "echo $A; wc -c < a/b; rm a/b") == "1\n300000" and box.files.exists("a/b")
    sleeper = box.commands.run("sleep 600", background=True)
    assert box.kill() and not box.is_running() and not Sandbox.kill(box.sandbox_id)
    assert "sandbox" in str(raises(e2b.SandboxException, sleeper.wait))


def the_rest_of_the_python_sdk_works():
    serve()
    box = Sandbox.create(metadata={"k": "a&b=c %"})
    assert out(box, "sudo id -u; echo in | sudo -n cat") == "0\nin" and out(box, "whoami", user="root") == "root"
    terminal, screen = box.pty.create(e2b.PtySize(rows=40, cols=100)), []
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=screen.append)
    assert b"40 100" in b"".join(screen)
    box.files.make_dir("seen")
    watch = box.files.watch_dir("seen")
    assert httpx.post(box.upload_url("seen/up"), files={"file": b"signed"}).status_code == 200
    eventually(lambda: any(event.name == "up" for event in watch.get_new_events()))
    link = box.download_url("seen/up")
    assert httpx.get(link).text == "signed"
    for wrong in link.replace("up&", "other&"), link + "&path=/etc/passwd", box.download_url("seen/up", "user", -9):
        assert httpx.get(wrong).status_code == 401, wrong
    assert httpx.post(link, files={"file": b"x"}).status_code == 401
    encoded = http.client.HTTPConnection(ADDRESS, 3000)
    encoded.request("POST", box.upload_url("seen/up").removeprefix(URL).replace("path=", "p%61th="))
    assert encoded.getresponse().status == 401
    (found,) = Sandbox.list(e2b.SandboxQuery(metadata={"k": "a&b=c %"})).next_items()
    assert found.sandbox_id == box.sandbox_id and box.get_metrics()[0].mem_used > 0

    snapshot = box.create_snapshot()
    box.pause(keep_memory=False)
    assert box.connect().files.read("seen/up") == "signed"
    box.kill()
    copy = Sandbox.create(snapshot.snapshot_id)
    assert out(copy, "cat seen/up; stat -c %U seen/up") == "signeduser" and Sandbox.delete_snapshot(
        snapshot.snapshot_id
    )
    copy.set_timeout(0)
    eventually(lambda: cofferdam("ls", "-q") == "")
    box = Sandbox.create()
    assert "No space" in out(box, "head -c 700M /dev/zero 2>&1 >big; rm big")
    assert call("POST", "/volumes").json()["code"] == 501
    assert "no MCP gateway" in call("POST", "/sandboxes", json={"templateID": "base", "mcp": {"fetch": {}}}).text
    assert "needs python3 with ipykernel" in str(raises(Exception, lambda: interpreter.Sandbox.create().run_code("1")))


def templates_are_built_in_a_sandbox():
    serve()
    Path("app/deep").mkdir(parents=True)
    for name in "app/.dot", "app/deep/a.txt", "one.txt", "two.txt":
        Path(name).write_text(name)

    def start():
        return e2b.Template(file_context_path=".").from_base_image()

    recipe = (
        start().set_workdir("work").copy("app", "copied/").copy("*.txt", "texts").copy("one.txt", "run", mode=0o750)
    )
    recipe = recipe.set_envs({"A": "1"}).set_envs({"B": "${A}2$A$UNSET"}).run_cmd("echo $B | tee ran; echo x > /tmp/x")
    log = []
    e2b.Template.build(
        recipe.set_start_cmd("sleep 0.2; echo up >> up; sleep 600", "test -f up"), "app:v1", on_build_logs=log.append
    )
    assert "121$UNSET" in [entry.message for entry in log] and not Path("ran").exists()
    box = Sandbox.create("app", envs={"C": "3"})
    assert (
        out(box, "echo $PWD $B $C $(cat ran up); stat -c '%U %a' run")
        == "/home/user/work 121$UNSET 3 121$UNSET up\nuser 750"
    )
    assert out(box, "find copied texts -type f | sort").split() == [
        "copied/.dot",
        "copied/deep/a.txt",
        "texts/one.txt",
        "texts/two.txt",
    ]

    e2b.Template.build(e2b.Template().from_template("app").run_cmd("echo second > ran"), "app")
    assert [out(Sandbox.create(name), "cat ran") for name in ("app", "app:v1")] == ["second", "121$UNSET"]
    for recipe, cause in [
        (start().run_cmd("echo no >&2; exit 7"), "exited with 7: no"),
        (start().run_cmd("curl -fs closed.test || wget -q http://closed.test"), "blocked closed.test"),
        (e2b.Template().from_image("registry.example.com/absent"), "ask the operator for an image"),
    ]:
        error = raises(e2b.BuildException, lambda recipe=recipe: e2b.Template.build(recipe, "bad"))
        assert cause in str(error), error
    assert e2b.Template.exists("app") and not e2b.Template.exists("bad")
    e2b.Template.build(e2b.Template().from_dockerfile("FROM base\nRUN echo made > /tmp/x"), "docker")
    assert out(Sandbox.create("docker"), "cat /tmp/x") == "made"
    cofferdam("rm", "--force", *cofferdam("ls", "-q").split())
    assert not e2b.Template.exists("app")
    assert not any(Path.home().glob(".local/state/cofferdam/server/uploads/*"))


def an_image_with_postgres_is_a_template():
    serve()
    box = Sandbox.create("servers", timeout=300)
    out(box, "sudo pg_ctlcluster 15 main start")
    assert out(box, "cd /; su postgres -c 'psql -Atc \"select 6 * 7\"'", user="root") == "42"
    raises(e2b.CommandExitException, lambda: out(box, "echo >> /etc/passwd"))
    assert out(box, "touch ~/own; stat -c %U ~/own") == "user"
    raises(e2b.SandboxException, lambda: Sandbox.create(f"{ADDRESS}:5000/absent"))


def the_code_interpreter_works():
    serve(f"--read {sys.prefix} --env PATH={sys.prefix}/bin:/usr/bin:/bin", "[default]\npublic_ports = true")
    box = interpreter.Sandbox.create(envs={"A": "1"})
    ran = box.run_code("import os, sys; x = 41; print(os.environ['A'], os.environ['B']); x + 1", envs={"B": "2"})
    assert (ran.text, "".join(ran.logs.stdout), ran.error, ran.execution_count) == ("42", "1 2\n", None, 1), ran
    assert box.run_code("[x, os.getenv('B'), os.getcwd()]").results[0].json == [41, None, "/home/user"]
    assert out(box, "command -v python3") == f"{sys.prefix}/bin/python3"
    (plot,) = box.run_code("import matplotlib.pyplot as p; p.plot([1, 2]); p.show()").results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG") and not plot.is_main_result
    assert box.run_code("from PIL import Image; Image.new('RGB', (2, 2)).save('a.jpg'); 1").results[0].png
    assert box.run_code("from IPython.display import HTML; HTML('<b>')").results[0].html == "<b>"
    raises(e2b.TimeoutException, lambda: box.run_code("import time; time.sleep(600)", timeout=1))
    assert box.run_code("x").text == "41"

    context = box.create_code_context(cwd="/tmp")
    assert box.run_code("x", context=context).error.name == "NameError"
    assert box.run_code("y = 1; import os; os.getcwd()", context=context).text == "/tmp"
    if not IS_GUEST:
        out(box, "sudo mkdir -m 700 /tmp/roots")
        roots = box.create_code_context(cwd="/tmp/roots")
        assert box.run_code("import os; os.getcwd()", context=roots).text == "/tmp/roots"
        assert [each.cwd for each in box.list_code_contexts()] == ["/home/user", "/tmp", "/tmp/roots"]
        box.remove_code_context(roots)
        eventually(lambda: out(box, "sudo ls -l /proc/*/cwd 2>&1 | grep -c /tmp/roots; true") == "0")
    assert "not a directory" in str(raises(Exception, lambda: box.create_code_context(cwd="/absent")))
    box.restart_code_context(context)
    assert box.run_code("y", context=context).error.name == "NameError"
    box.remove_code_context(context)
    raises(e2b.NotFoundException, lambda: box.run_code("1", context=context))
    assert box.run_code("os._exit(1)").error.name == "KernelDied" and box.run_code("1").text == "1"
    assert "no Jupyter kernel for r" in str(raises(Exception, lambda: box.run_code("1", language="r")))
    to = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "49999"}
    for token, status in (
        ({}, 502),
        ({"E2B-Traffic-Access-Token": box.traffic_access_token}, 502),
        ({"X-Access-Token": box._envd_access_token}, 200),
    ):
        assert httpx.post(URL + "/execute", headers=to | token, json={"code": "1"}).status_code == status


def the_js_sdk_works():
    serve()
    subprocess.run([os.environ["NODE"], "cases.cjs"], check=True, env=os.environ | {"E2B_API_KEY": KEY})


def tenants_are_kept_apart_on_every_route():
    serve("--allow a.test")
    other, box, own = cofferdam("key", "create", "other"), Sandbox.create(), "/cofferdam/v1/sandboxes/{}"
    theirs, snapshot = Sandbox.create(api_key=other), box.create_snapshot().snapshot_id
    routes = [("GET", "/sandboxes/{}" + rest, None) for rest in ("", "/metrics")]
    routes += [("POST", "/sandboxes/{}/" + rest, {"timeout": 60}) for rest in ("timeout", "fork", "snapshots", "pause")]
    routes += [("POST", version + "/sandboxes/{}/connect", {}) for version in ("", "/v2")]
    routes += [("POST", "/sandboxes/{}/resume", {}), ("PUT", "/sandboxes/{}/network", {})]
    routes += [("POST", own + "/grants", {"host": "a.test", "seconds": 9}), ("DELETE", own + "/grants/a.test", None)]
    routes += [("GET", f"{own}/{rest}", None) for rest in ("log", "alerts", "grants")]
    described = httpx.get(URL + "/cofferdam/v1/openapi.json").json()["paths"]
    assert sum(len(each) for path, each in described.items() if "{sandbox}" in path) == 5

    def reach(sandbox, port, **headers):
        headers |= {"E2b-Sandbox-Id": sandbox, "E2b-Sandbox-Port": str(port)}
        return httpx.get(URL + "/health", headers=headers)

    box.commands.run("python3 -m http.server 8000", background=True)
    mine = {"X-Access-Token": box._envd_access_token}
    eventually(lambda: reach(box.sandbox_id, 8000, **mine).status_code == 404)
    assert [reach(box.sandbox_id, port, **mine).status_code for port in (49983, 61080)] == [204, 400]
    tokens = {"X-Access-Token": theirs._envd_access_token, "E2B-Traffic-Access-Token": theirs.traffic_access_token}
    for port in 49983, 8000:
        for headers in tokens | {"X-API-Key": other}, {}:
            seen, unseen = reach(box.sandbox_id, port, **headers), reach("0" * 12, port, **headers)
            assert (seen.status_code, seen.text) == (502, unseen.text) if port == 49983 else seen.status_code == 403
    assert reach(box.sandbox_id, 49983, **{"E2B-Traffic-Access-Token": box.traffic_access_token}).status_code == 502
    assert [each["sandboxID"] for each in call("GET", "/v2/sandboxes", other).json()] == [theirs.sandbox_id]
    assert call("GET", "/snapshots", other).json() == []
    assert call("POST", "/v2/sandboxes", other, json={"templateID": snapshot}).status_code == 404
    users = [
        json.loads(cofferdam("inspect", each.sandbox_id, "--json"))["layers"]["host_uid"] for each in (box, theirs)
    ]
    assert users[0] != users[1]

    build = call("POST", "/v3/templates", json={"name": "mine"}).json()["templateID"]
    upload = call("GET", f"/templates/{build}/files/hash").json()["url"]
    assert [httpx.put(url, content=b"x").status_code for url in (upload + "0", upload, upload)] == [404, 200, 404]
    routes += [("GET", "/templates/{}/files/other", None), ("GET", "/templates/{0}/builds/{0}/status", None)]
    routes += [("POST", "/v2/templates/{0}/builds/{0}", {}), ("GET", "/templates/aliases/{}", None)]
    routes += [("DELETE", "/sandboxes/{}", None), ("DELETE", "/templates/{}", None)]
    for method, path, body in routes:
        name = box.sandbox_id if "sandboxes" in path else snapshot if path.endswith("s/{}") else build
        seen, unseen = (call(method, path.format(each), other, json=body) for each in (name, "0" * 12))
        assert (seen.status_code, seen.text.replace(name, "0" * 12)) == (404, unseen.text), path
        assert call(method, path.format(name), "e2b_00", json=body).status_code == 401
        assert call(method, path.format(name), json=body).is_success, path
    cofferdam("key", "revoke", other)
    raises(e2b.AuthenticationException, lambda: Sandbox.create(api_key=other))


def the_policy_is_a_ceiling():
    mock = http.server.ThreadingHTTPServer((ADDRESS, 80), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=mock.serve_forever, daemon=True).start()
    pins = " ".join(f"--resolve {name}.test={ADDRESS}" for name in "abc")
    server = serve(f"--allow a.test --allow b.test --memory 256m {pins}", '[tenants.other]\nallow = ["c.test"]')

    def reached(box):
        return out(box, "for n in a b c; do curl -fso /dev/null $n.test && printf $n; done; true")

    assert reached(Sandbox.create(allow_internet_access=True, network={"allow_out": ["0.0.0.0/0", "c.test"]})) == "ab"
    assert reached(Sandbox.create(api_key=cofferdam("key", "create", "other"))) == "c"
    box = Sandbox.create(allow_internet_access=False)
    path, own = f"/sandboxes/{box.sandbox_id}", f"/cofferdam/v1/sandboxes/{box.sandbox_id}"
    assert reached(box) == ""
    call("PUT", path + "/network", json={"denyOut": ["0.0.0.0/0"], "allowOut": ["b.test", "c.test"]}).raise_for_status()
    assert reached(box) == "b" == reached(box.fork()[0])
    for host, status in ("c.test", 403), ("*.test", 403), ("a.test:22", 403), ("a.test", 204):
        assert call("POST", own + "/grants", json={"host": host, "seconds": 60}).status_code == status, host
    assert reached(box) == "ab"
    assert call("POST", "/v2/sandboxes", json={"memoryMB": 512}).status_code == 400
    out(box, "cat /home/ci-deploy/.env")
    assert [alert["rule"] for alert in call("GET", own + "/alerts").json()] == ["decoy"]
    assert not any("policy" in record for record in call("GET", own + "/log").json())

    # A ceiling that comes down holds for what runs, and for what is stored.
    box, stored = Sandbox.create(), Sandbox.create()
    snapshot = box.create_snapshot().snapshot_id
    stored.pause(keep_memory=False)
    granted = Sandbox.create(allow_internet_access=False)
    call("POST", f"/cofferdam/v1/sandboxes/{granted.sandbox_id}/grants", json={"host": "a.test", "seconds": 600})
    assert reached(granted) == "a"
    server.terminate()
    server.wait()
    serve(f"--allow b.test --memory 128m {pins}")
    copy = Sandbox.create(snapshot)
    assert [reached(each) for each in (box, stored.connect(), copy)] == ["b"] * 3 and reached(granted) == ""
    assert json.loads(cofferdam("inspect", copy.sandbox_id, "--json"))["policy"]["limits"]["memory"] == "128MiB"


def nothing_ends_a_freeze_or_puts_off_the_end():
    server = serve("--on-alert freeze")
    box, stuck = Sandbox.create(), Sandbox.create(envs={"PATH": "/home/user:/usr/bin:/bin"})
    out(stuck, "printf '#!/bin/sh\\ntouch ~/asked; sleep 600' > python3; chmod +x python3")
    to = {"E2b-Sandbox-Id": stuck.sandbox_id, "E2b-Sandbox-Port": "49999", "X-Access-Token": stuck._envd_access_token}
    waiting = [http.client.HTTPConnection(ADDRESS, 3000) for _ in range(50)]
    for each in waiting:
        each.request("GET", "/contexts", headers=to)
    eventually(lambda: "asked" in cofferdam("exec", stuck.sandbox_id, "ls", "/home/user"))
    assert stuck.kill() and all(each.getresponse().status >= 500 for each in waiting)

    out(box, "(sleep 0.1; cat /home/ci-deploy/.env) >/dev/null 2>&1 &")
    eventually(lambda: "frozen" in cofferdam("ls"))
    server.kill()
    server.wait()
    serve("--timeout 3s")
    for route in "pause", "fork", "snapshots":
        assert call("POST", f"/sandboxes/{box.sandbox_id}/{route}", json={}).status_code == 409
    assert "frozen" in cofferdam("ls") and box.kill()
    stored = Sandbox.create()
    stored.pause(keep_memory=False)
    eventually(lambda: cofferdam("ls", "-q") == "")


def quotas_hold():
    terms = {
        "few": "sandboxes = 2",
        "small": 'memory = "1GiB"',
        "thin": 'disk = "768MiB"',
        "slow": "requests_per_minute = 2",
    }
    serve(tenants="".join(f"[tenants.{name}]\n{term}\n" for name, term in terms.items()))
    for name, what in zip(terms, ("sandboxes", "memory", "disk", "a minute"), strict=True):
        key = cofferdam("key", "create", name)
        first, _ = (Sandbox.create(api_key=key) for _ in range(2))
        refusal = call("POST", "/v2/sandboxes", key)
        assert refusal.status_code == 429 and what in refusal.text, refusal.text
        assert call("POST", f"/sandboxes/{first.sandbox_id}/fork", key).status_code == 429
        if name != "slow":
            first.kill()
            Sandbox.create(api_key=key)
    # This client reads nothing until it has sent all.
    for size in 2 << 20, 40 << 20:
        client = http.client.HTTPConnection(ADDRESS, 3000)
        client.request("POST", "/v2/sandboxes", b" " * size, {"X-API-Key": KEY})
        assert client.getresponse().status == 413
    assert 'cofferdam_sandboxes{state="running"} 8' in httpx.get(URL + "/metrics").text


def a_pause_answers_the_requests_that_wait():
    serve()
    box, answers = Sandbox.create(), []
    if "busybox" in TIER:
        mute = "echo; sleep 600 | nc -l -p 8000"
    else:
        mute = "import socket; s = socket.create_server(('', 8000)); print(); c = s.accept(); c[0].recv(1); print(); input()"
        mute = f'/usr/bin/python3 -uc "{mute}"'
    lines = iter(box.commands.run(mute, background=True, stdin=True, timeout=60))
    next(lines)
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "8000", "X-Access-Token": box._envd_access_token}

    def ask():
        while "is not open" in (answer := httpx.get(URL, headers=headers, timeout=60)).text:
            time.sleep(0.05)
        answers.append(answer)

    threading.Thread(target=ask, daemon=True).start()
    next(lines)
    box.set_timeout(100)
    assert not answers
    box.pause()
    eventually(lambda: answers)
    assert answers[0].status_code == 502 and "paused" in answers[0].text
    assert out(box.connect(), "echo up") == "up"


def sandboxes_outlive_the_server():
    server = serve()
    box, paused, lost, ended, brief = (Sandbox.create(metadata={"n": str(n)}) for n in range(5))
    cat, snapshot = box.commands.run("cat > typed", background=True, stdin=True), box.create_snapshot()
    paused.pause()
    box.set_timeout(999)
    before = box.get_info()
    brief.set_timeout(1)
    server.kill()
    server.wait()
    cofferdam("rm", "--force", lost.sandbox_id)
    os.kill(json.loads(cofferdam("inspect", "--json", ended.sandbox_id))["pid"], signal.SIGTERM)
    eventually(lambda: ended.sandbox_id not in cofferdam("ls"))

    server = serve()
    assert box.get_info() == before and paused.get_info().state == "paused"
    box.commands.send_stdin(cat.pid, "kept")
    eventually(lambda: box.files.read("typed") == "kept")
    assert out(paused.connect(), "echo up") == "up" and not lost.is_running() and not ended.is_running()
    eventually(lambda: not brief.is_running())
    assert Sandbox.create(snapshot.snapshot_id).kill()
    slow = box.commands.run("sleep 0.5; echo finished", background=True)
    server.send_signal(signal.SIGTERM)
    assert slow.wait().stdout == "finished\n" and server.wait() == 0
    assert cofferdam("exec", box.sandbox_id, "cat", "/home/user/typed") == "kept"


def ports_are_reached_by_name_over_tls():
    make = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=x -addext"
    subprocess.run([*make.split(), f"subjectAltName=DNS:*.box.test,IP:{ADDRESS}"], check=True, capture_output=True)
    serve("--tls-cert cert --tls-key key --domain box.test", "[default]\npublic_ports = true")
    client = httpx.Client(base_url=f"https://{ADDRESS}:3000", verify=ssl.create_default_context(cafile="cert"))
    show = "import http.server as h\nclass S(h.BaseHTTPRequestHandler):\n def do_GET(s):\n  s.send_response(200)\n"
    show += "  s.end_headers()\n  s.wfile.write(str(s.headers).encode())\nh.HTTPServer(('', 8000), S).serve_forever()"
    for is_public in True, False:
        body = {"network": {"allowPublicTraffic": is_public, "maskRequestHost": "app.test:${PORT}"}}
        box = client.post("/v2/sandboxes", headers={"X-API-Key": KEY}, json=body).json()
        cofferdam("exec", "-d", box["sandboxID"], "python3", "-c", show)
        name, token = f"8000-{box['sandboxID']}.{box['domain']}", box["trafficAccessToken"]

        def get(name=name, **headers):
            return client.get("/", headers={"Host": name, **headers}, extensions={"sni_hostname": name})

        credentials = {"E2B-Traffic-Access-Token": token, "X-API-Key": KEY, "X-Seen": "yes"}
        eventually(lambda credentials=credentials: get(**credentials).is_success)
        seen = get(**credentials).text
        assert "Host: app.test:8000" in seen
        assert "yes" in seen and token not in seen and KEY not in seen
        assert get().status_code == (200 if is_public else 403)


def a_client_that_stops_reading_stalls_only_itself():
    server, box = serve("--idle-timeout 2s"), Sandbox.create()
    out(box, "truncate -s 200M big")
    stalled = socket.create_connection((ADDRESS, 3000))
    stalled.sendall(f"GET {box.download_url('big').removeprefix(URL)} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    assert stalled.recv(12) == b"HTTP/1.1 200" and out(box, "echo free") == "free"
    time.sleep(3)
    assert sum(iter(lambda: len(stalled.recv(1 << 20)), 0)) < 100 << 20
    peak = next(line for line in Path(f"/proc/{server.pid}/status").read_text().splitlines() if "RssAnon" in line)
    assert int(peak.split()[1]) < 100 << 10


def an_old_host_is_drained_and_asks_for_a_reboot():
    Path("host/proc/sys/kernel/random").mkdir(parents=True)
    Path("host/proc/sys/kernel/random/boot_id").write_text("one")
    sentinel = Path("reboot")

    def boot(seconds_ago, deadline):
        for earlier in servers:
            earlier.kill()
            earlier.wait()
        Path("host/proc/stat").write_text(f"btime {int(time.time()) - seconds_ago}")
        flags = f"--host-root host --max-host-age 1h --drain-deadline {deadline} --reboot-sentinel {sentinel}"
        serve(flags, says="draining" if seconds_ago else "")

    boot(0, "1h")
    late, resting = Sandbox.create(), Sandbox.create()
    pausing = Sandbox.create(lifecycle={"on_timeout": "pause"})
    resting.files.write("kept", "yes")
    pausing.files.write("kept", "too")
    resting.pause()
    boot(3660, "1h")
    assert call("POST", "/sandboxes").status_code == 503 and call("GET", "/health").json() == {"status": "draining"}
    assert out(late, "sleep 0.5; echo on") == "on" and not sentinel.exists()
    boot(3660, "1s")
    eventually(sentinel.exists)
    assert not late.is_running() and call("POST", f"/sandboxes/{resting.sandbox_id}/connect").status_code == 503
    boot(0, "1h")
    assert not sentinel.exists() and resting.connect().files.read("kept") == "yes"
    assert pausing.connect().files.read("kept") == "too"


def a_sandbox_is_paused_or_warned_at_its_timeout():
    serve("--timeout 1h")
    box = Sandbox.create(lifecycle={"on_timeout": "pause", "paused_retention": 3000})
    path = f"/sandboxes/{box.sandbox_id}"
    assert (
        "server"
        in subprocess.run(
            [os.environ["CD"], "extend", box.sandbox_id, "--by", "1h"], capture_output=True, text=True
        ).stderr
    )
    sleeper = box.commands.run("sleep 600", background=True)
    box.set_timeout(0)
    eventually(lambda: box.get_info().state == "paused")
    assert 2900 < box.get_info().paused_expires_at.timestamp() - time.time() <= 3000
    assert [each.pid for each in box.connect().commands.list()] == [
        sleeper.pid
    ] and box.get_info().paused_expires_at is None
    box.pause()
    box.set_paused_retention(9000)
    assert box.get_info().paused_expires_at.timestamp() - time.time() < 3600
    call("PUT", path + "/paused-retention", json={"pausedRetentionSeconds": 1}).raise_for_status()
    eventually(lambda: call("GET", path).status_code == 404)

    box = Sandbox.create()
    waiting = "trap 'echo warned' TERM; echo ready; sleep 600 & wait"
    job = subprocess.Popen([os.environ["CD"], "exec", box.sandbox_id, "sh", "-c", waiting], stdout=subprocess.PIPE)
    assert job.stdout.readline() == b"ready\n"
    raises(e2b.TimeoutException, lambda: box.commands.run("trap 'touch saved' TERM; sleep 600 & wait", timeout=2))
    eventually(lambda: box.files.exists("saved"))
    box.set_timeout(0)
    assert job.communicate()[0] == b"warned\n"


def an_auto_pause_waits_for_a_busy_warden():
    serve()
    box = Sandbox.create(lifecycle={"on_timeout": "pause"})
    box.files.write("kept", "yes")
    warden = json.loads(cofferdam("inspect", "--json", box.sandbox_id))["pid"]
    (Path.home() / f".local/state/cofferdam/sandboxes/{box.sandbox_id}/record.json").write_text("")
    os.kill(warden, signal.SIGSTOP)
    box.set_timeout(0)
    time.sleep(3)
    os.kill(warden, signal.SIGCONT)
    eventually(lambda: box.get_info().state == "paused")
    assert box.connect().files.read("kept") == "yes"
    # One that the operator has resumed is not deleted as a paused one.
    box.pause()
    cofferdam("resume", box.sandbox_id)
    box.set_paused_retention(1)
    eventually(lambda: box.get_info().state == "running")


def what_a_drain_cannot_save_is_kept():
    Path("host/proc/sys/kernel/random").mkdir(parents=True)
    Path("host/proc/sys/kernel/random/boot_id").write_text("one")
    Path("host/proc/stat").write_text(f"btime {int(time.time()) - 3660}")
    server, box = serve(), Sandbox.create(lifecycle={"on_timeout": "pause"})
    out(box, "echo yes > kept; mkdir -p $(printf 'd/%.0s' $(seq 450))")
    raises(e2b.SandboxException, box.pause)
    assert box.is_running()
    stop(server)
    server = serve("--host-root host --max-host-age 1h --drain-deadline 1ms --reboot-sentinel reboot", says="draining")
    eventually(lambda: logged(server, "sandbox.unsaved", sandbox=box.sandbox_id))
    assert call("POST", f"/sandboxes/{box.sandbox_id}/connect").status_code == 503 and not Path("reboot").exists()
    stop(server)
    serve(says="listening")
    assert box.connect().files.read("kept") == "yes\n"


def an_old_copy_of_the_database_loses_no_sandbox():
    server, stored, resumed = serve(), Sandbox.create(), Sandbox.create()
    for box in stored, resumed:
        box.files.write("kept", "yes")
    resumed.pause(keep_memory=False)
    server.terminate()
    server.wait()
    directory = Path.home() / ".local/state/cofferdam/server"
    shutil.copy(directory / "server.db", "backup")
    server = serve()
    stored.pause(keep_memory=False)
    resumed.connect()
    stop(server)
    for file in directory.glob("server.db*"):
        file.unlink()
    shutil.copy("backup", directory / "server.db")
    serve()
    assert [box.connect().files.read("kept") for box in (stored, resumed)] == ["yes"] * 2


def a_lost_database_loses_no_sandbox():
    server, running, stored = serve(), Sandbox.create(), Sandbox.create()
    for box in running, stored:
        box.files.write("kept", "yes")
    snapshot = running.create_snapshot().snapshot_id
    stored.pause(keep_memory=False)
    stop(server)
    directory = Path.home() / ".local/state/cofferdam/server"
    backup = directory.rename(directory.with_name("backup"))

    def refusal():
        words = [os.environ["CD"], "serve", "--listen", f"{ADDRESS}:3000", "--allow-unpatched-host", *TIER]
        return subprocess.run(words, capture_output=True, text=True, timeout=20).stderr

    directory.mkdir(0o700)
    (directory / "server.db").write_bytes(b"rubbish" * 999)
    assert f"{directory}/server.db" in refusal() and "backup" in refusal()
    (directory / "server.db").unlink()
    shutil.copy(backup / "server.db-wal", directory)
    assert "server.db-wal" in refusal()
    (directory / "server.db-wal").unlink()
    for name in running.sandbox_id, stored.sandbox_id, snapshot, "restore the database":
        stop(serve(says=name))
    shutil.rmtree(directory)
    backup.rename(directory)
    serve()
    assert [box.files.read("kept") for box in (running, stored.connect(), Sandbox.create(snapshot))] == ["yes"] * 3


def a_cut_upload_leaves_the_old_file():
    serve()
    box = Sandbox.create()
    out(box, "mkdir up; echo old > up/file; ln up/file up/twin; chmod 600 up/file")
    for name, size in ("file", 1000), ("file", 3 << 20), ("new", 3 << 20):
        with socket.create_connection((ADDRESS, 3000)) as client:
            head = f"POST {box.upload_url('up/' + name).removeprefix(URL)} HTTP/1.1\r\nHost: x\r\n"
            client.sendall(f"{head}Content-Length: {2 * size}\r\n\r\n".encode() + b"n" * size)
            time.sleep(0.5)
    assert out(box, "sleep 0.5; ls -A up | xargs; head -c 9 up/file") == "file twin\nold"
    if "microvm" not in TIER:
        out(box, "dd if=/dev/zero of=big bs=1M count=700; true")
        for name in "file", "new":
            raises(e2b.SandboxException, lambda name=name: box.files.write("up/" + name, "n" * 900_000))
        assert out(box, "rm big; ls -A up | xargs; head -c 9 up/file") == "file twin\nold"
    data = os.urandom((3 << 20) + 7)
    box.files.write("up/file", data)
    assert box.files.read("up/twin", format="bytes") == data and out(box, "stat -c %a up/file") == "600"
    box.files.write("up/file", "short")
    assert box.files.read("up/twin") == "short"


def running_out_of_memory_is_named():
    serve()
    box = Sandbox.create()
    killed = raises(e2b.CommandExitException, lambda: box.commands.run("kill -9 $$"))
    assert "memory" not in f"{killed} {killed.error}"
    # Twice the sandbox's memory, in one buffer.
    error = raises(e2b.SandboxException, lambda: box.commands.run("exec dd if=/dev/zero of=/dev/null bs=1G count=1"))
    assert "memory" in str(error), error


def a_revoked_key_takes_its_tokens_and_streams_along():
    server, leaked = serve(), cofferdam("key", "create", "acme")
    box, made = Sandbox.create(), Sandbox.create(api_key=leaked)
    other = Sandbox.connect(box.sandbox_id, api_key=leaked)
    box.files.write("file", "text")
    box.commands.run("python3 -m http.server 8000", background=True)
    build = call("POST", "/v3/templates", leaked, json={"name": "mine"}).json()["templateID"]
    upload = call("GET", f"/templates/{build}/files/hash", leaked).json()["url"]

    def reach(through):
        to = {"E2b-Sandbox-Id": through.sandbox_id, "E2b-Sandbox-Port": "8000"}
        port = httpx.get(URL, headers=to | {"E2B-Traffic-Access-Token": through.traffic_access_token})
        to |= {"E2b-Sandbox-Port": "49983", "X-Access-Token": through._envd_access_token}
        answers = httpx.get(URL + "/health", headers=to), port, httpx.get(through.download_url("file"))
        return tuple(answer.is_success for answer in answers)

    eventually(lambda: reach(other) == reach(box) == (True, True, True))
    kept, cut = (each.commands.run("cat", background=True, stdin=True, timeout=20) for each in (box, other))
    cofferdam("key", "revoke", leaked)
    assert reach(other) == (False, False, False)
    assert "revoked" in str(raises(e2b.AuthenticationException, lambda: made.commands.run("true")))
    assert "revoked" in str(raises(e2b.AuthenticationException, cut.wait))
    assert httpx.put(upload, content=b"x").status_code == 404
    box.commands.send_stdin(kept.pid, "open")
    box.commands.close_stdin(kept.pid)
    assert kept.wait().stdout == "open" and out(Sandbox.connect(made.sandbox_id), "echo ours") == "ours"
    stop(server)
    serve()
    assert (reach(box), reach(other)) == ((True, True, True), (False, False, False))


def each_tenant_has_its_own_logs():
    tenants = '[tenants.noisy]\nlog_size = "1MiB"\n[tenants.brief]\nlog_age = "1s"'
    server, ids = serve(tenants=tenants), {}
    for name in "acme", "brief", "noisy":
        box = Sandbox.create(api_key=cofferdam("key", "create", name))
        ids[name] = box.sandbox_id
        box.kill()
    logs = Path.home() / ".local/state/cofferdam/logs"
    (noise,) = logs.rglob(f"*{ids['noisy']}.jsonl")
    for number in range(600):
        shutil.copy(noise, noise.with_name(f"{noise.name.split('-')[0]}-{number:012}.jsonl"))
    time.sleep(1)
    stop(server)
    serve(tenants=tenants)
    Sandbox.create().kill()
    eventually(lambda: len(list(noise.parent.iterdir())) <= 256 and not any(logs.rglob(f"*{ids['brief']}*")))
    assert cofferdam("log", "verify", ids["acme"]).startswith("intact")


def code_that_is_cut_short_raises():
    serve(f"--read {sys.prefix} --env PATH={sys.prefix}/bin:/usr/bin:/bin")
    for end in lambda box: box.kill(), lambda box: box.set_timeout(0):
        box = interpreter.Sandbox.create()
        code = "import time; print('started', flush=True); time.sleep(600)"
        raises(e2b.SandboxException, lambda: box.run_code(code, on_stdout=lambda _: end(box), timeout=60))  # noqa: B023


def file_calls_have_their_users_rights_and_take_ranges():
    serve()
    box = Sandbox.create()
    out(box, "sudo sh -c 'mkdir -m 700 /tmp/roots; echo secret > /tmp/roots/file'")
    for user, is_allowed in ("user", False), ("root", True):
        for action in (
            lambda user: box.files.read("/tmp/roots/file", user=user),
            lambda user: box.files.write("/tmp/roots/new", "x", user=user),
            lambda user: box.files.list("/tmp/roots", user=user),
            lambda user: box.files.make_dir("/tmp/roots/directory", user=user),
            lambda user: box.files.rename("/tmp/roots/file", "/tmp/roots/moved", user=user),
            lambda user: box.files.remove("/tmp/roots/moved", user=user),
        ):
            if is_allowed:
                action(user)
            else:
                assert "denied" in str(raises(Exception, lambda action=action, user=user: action(user)))
    assert out(box, "sudo ls /tmp/roots | xargs") == "directory new"
    box.files.write("digits", "0123456789")
    for wanted, status, text in ("2-4", 206, "234"), ("-2", 206, "89"), ("10-", 416, ""):
        answer = httpx.get(box.download_url("digits"), headers={"Range": f"bytes={wanted}"})
        assert answer.status_code == status and (answer.text == text or status == 416), answer.text


def a_repeated_request_is_done_once():
    server = serve()

    def create(name, key=None, **body):
        return call("POST", "/v2/sandboxes", key, {"Idempotency-Key": name}, json=body)

    with ThreadPoolExecutor(4) as pool:
        (first,) = {answer.text for answer in pool.map(create, ["one"] * 4)}
    stop(server)
    serve()
    assert create("one").text == first and create("one", timeout=99).status_code == 409
    assert cofferdam("ls", "-q") == json.loads(first)["sandboxID"]
    assert first not in (create("two").text, create("one", cofferdam("key", "create", "other")).text)
    assert len(cofferdam("ls", "-q").split()) == 3


def templates_are_listed_tagged_and_cached():
    serve()
    Path("input").write_text("one")

    def build(name, key=KEY, **more):
        recipe = e2b.Template(file_context_path=".").from_base_image().run_cmd("head -c 9 /dev/urandom | od > first")
        recipe = recipe.copy("input", "input").run_cmd("head -c 9 /dev/urandom | od > second")
        e2b.Template.build(recipe, name, api_key=key, **more)
        with Sandbox.create(name, api_key=key) as box:
            return [box.files.read(name) for name in ("first", "input", "second")]

    def same(left, right):
        return [one == other for one, other in zip(left, right, strict=True)]

    one = build("app:v1")
    assert build("app:v2") == one
    Path("input").write_text("two")
    two = build("app:v3")
    assert same(one, two) == [True, False, False]
    assert same(two, build("fresh", skip_cache=True)) == [False, True, False]
    assert same(two, build("app", cofferdam("key", "create", "other"))) == [False, True, False]

    assert sorted(each["names"][0] for each in call("GET", "/templates").json()) == ["app", "fresh"]
    assert len(call("GET", "/templates/app").json()["builds"]) == 3
    e2b.Template.assign_tags("app:v1", ["stable", "default"])
    assert Sandbox.create("app").files.read("input") == "one"
    e2b.Template.assign_tags("app:v3", "stable")
    e2b.Template.remove_tags("app", "v2")
    assert sorted(each.tag for each in e2b.Template.get_tags("app")) == ["default", "stable", "v1", "v3"]
    assert Sandbox.create("app:stable").files.read("input") == "two"
    raises(e2b.SandboxException, lambda: Sandbox.create("app:v2"))
    e2b.Template.remove_tags("fresh", "default")
    build("app:v4")
    assert Sandbox.create("app").files.read("input") == "one"
    assert call("DELETE", "/templates/app:stable").is_success and e2b.Template.exists("app:v3")
    assert e2b.Template.exists("fresh")

    # A step that was run again makes those after it stale, though that build got no further.
    first = e2b.Template().from_base_image().run_cmd("head -c 9 /dev/urandom | od > first")
    e2b.Template.build(first, "app:cut", skip_cache=True)
    assert same(two, build("app:v5")) == [False, True, False]
    assert call("DELETE", "/templates/app").is_success and not e2b.Template.exists("app:v1")


def a_dockerfiles_command_is_waited_for_only_in_the_build():
    serve()
    # A `sleep` that keeps count, and spares the build its twenty seconds.
    Path("sleep").write_text("#!/bin/sh\necho $1 >> /home/user/slept; exec /bin/sleep 1")
    lines = ["FROM base", "COPY sleep /home/user/sleep", "RUN chmod 755 /home/user/sleep"]
    lines += ["ENV PATH=/home/user:/usr/bin:/bin", "CMD /bin/sleep 0.5; python3 -m http.server 8000"]
    recipe = e2b.Template(file_context_path=".").from_dockerfile("\n".join(lines))
    e2b.Template.build(recipe, "web")
    assert (
        out(Sandbox.create("web"), "curl -fs --noproxy '*' 127.0.0.1:8000 | grep -c slept; echo $PIPESTATUS") == "0\n0"
    )
    e2b.Template.build(recipe.set_ready_cmd("sleep 7"), "control")
    assert Sandbox.create("control").files.read("slept") == "7\n"


run_case(globals())
