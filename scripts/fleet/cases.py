"""Usage: cases.py BINARY [CASE...]. The cases share one fleet, and each leaves it whole but the last."""

import http.server
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

# The SDK would otherwise turn to E2B's cloud.
os.environ |= {name: "http://127.0.2.1:3000" for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL")}
os.environ["E2B_DOMAIN"] = "localhost"

# ruff: noqa: E402
import e2b
import httpx
from e2b import Sandbox, Template
from fleet import CHART, CORE, GATEWAYS, LABEL, LEASES, NODES, OURS, installed
from plane import PROGRAMS, eventually, run

URLS = [f"http://{address}:3000" for address in GATEWAYS]
VALUES = {
    "pools": {"default": {"isolation": "container", "maxSandboxes": 25, "maxMemory": "64GiB"}},
    "node": {"leaseDuration": "8s"},
    "rotation": {"drainDeadline": "10s"},
    "domain": "boxes.example.com",
}
CASES = []
case = CASES.append
client = httpx.Client(timeout=120)


def via(gateway, key=None):
    return {"api_url": URLS[gateway], "sandbox_url": URLS[gateway], "api_key": key or KEY}


def call(gateway, method, path, key=None, **more):
    return client.request(method, URLS[gateway] + path, headers={"X-API-Key": key or KEY}, **more)


def create(gateway=0, key=None, **more):
    return Sandbox.create(timeout=600, **via(gateway, key), **more)


def tenant(name, **terms):
    key = fleet.add_tenant(name, **terms)
    eventually(lambda: all(call(n, "GET", "/sandboxes", key).status_code == 200 for n in (0, 1)))
    return key


def node_of(box):
    return next(name for name in NODES if box.sandbox_id.endswith(sha256(name.encode()).hexdigest()[:10]))


def saved(name):
    """A SavedCopy's spec, or nothing."""
    found = plane.call("GET", f"{OURS}/savedcopies?fieldSelector=metadata.name={name}")["items"]
    return found[0]["spec"] if found else {}


def objects_of(tenant):
    return list(Path("store/saved", tenant).rglob("xl.meta"))


def one_on(node, **more):
    others = []
    while node_of(box := create(**more)) != node:
        others.append(box)
    for other in others:
        other.kill()
    return box


def out(box, command, **more):
    return box.commands.run(command, **more).stdout.strip()


def raises(kind, action):
    try:
        action()
    except kind as error:
        return error
    raise AssertionError(f"no {kind}")


def listed(gateway, key=None, **more):
    pages, found = Sandbox.list(**via(gateway, key), **more), []
    while pages.has_next:
        found += pages.next_items()
    return found


def nodes_that_are(state):
    pages = [client.get(f"{url}/metrics").text for url in URLS]
    return {int(page.split(f'cofferdam_nodes{{state="{state}"}}')[1].split()[0]) for page in pages}


def node(name):
    return plane.call("GET", f"/api/v1/nodes/{name}")


def patch_node(name, **fields):
    plane.call("PATCH", f"/api/v1/nodes/{name}", fields)


def rotating():
    labels = {name: node(name)["metadata"].get("labels", {}) for name in NODES}
    return {name: own[f"{LABEL}/rotation"] for name, own in labels.items() if f"{LABEL}/rotation" in own}


def sentinel(name):
    return fleet.nodes[name].root / "run/cofferdam/sentinel/reboot-required"


def reboot(name, **how):
    pod = fleet.nodes[name]
    pod.kill()
    pod.boot(**how)
    pod.start()
    pod.wait_for("listening on")


@case
def the_chart_is_installed_and_refuses_what_is_unsafe():
    assert json.loads(run("helm", "status", "cofferdam", "--output=json"))["info"]["status"] == "deployed"
    assert {pod["spec"]["nodeName"] for kind in ("gateway", "controller") for pod in fleet.scheduled(kind)} == {
        "system"
    }
    secret = plane.call("GET", f"{CORE}/secrets/cofferdam-node-tls")["data"]
    run("helm", "upgrade", "cofferdam", CHART, "--values=values.json")
    assert plane.call("GET", f"{CORE}/secrets/cofferdam-node-tls")["data"] == secret
    every = (
        "gateway.tlsSecret=front,images.base=registry.example.com/base:1,imagesSecret=logins,pools.vm.isolation=microvm"
    )
    rendered = run("helm", "template", "cofferdam", CHART, "--values=values.json", f"--set={every}")
    assert "cofferdam-node-vm" in run(
        "kubectl", "apply", "--dry-run=server", "--force-conflicts", "--server-side", "-f-", input=rendered
    )
    for wrong, why in [
        ("gateway.allowPlainHTTP=false", "in the clear"),
        ("rotation.sentinel=/run/reboot-required", "of its own"),
        ("rotation.maxHostAg=1h", "maxHostAg"),
    ]:
        words = [PROGRAMS / "helm", "template", CHART, "--values=values.json", f"--set={wrong}"]
        assert why in subprocess.run(words, capture_output=True, text=True).stderr


@case
def each_role_can_do_only_its_own_work():
    def filters(pod):
        return int(Path(f"/proc/{pod.child.pid}/status").read_text().split("Seccomp_filters:")[1].split()[0])

    assert filters(fleet.gateways[0]) == filters(fleet.controllers[0]) + 1
    a, gateway, controller = fleet.nodes["a"].token, fleet.gateways[0].token, fleet.controllers[0].token
    touch, dry = {"metadata": {"labels": {"seen": "yes"}}}, "?dryRun=All"
    guard, own = fleet.pods("guard", 3)[0], fleet.scheduled("gateway")[0]["metadata"]["name"]
    guard = {"metadata": {"name": "guard", "labels": guard["metadata"]["labels"]}, "spec": guard["spec"]}
    keys = {"volumes": [{"name": "tls", "secret": {"secretName": "cofferdam-gateway-tls"}}]}
    for token, method, path, body, is_allowed in [
        (a, "PATCH", f"{LEASES}/node-a{dry}", touch, True),
        (a, "PATCH", f"{LEASES}/node-b{dry}", touch, False),
        (a, "PATCH", f"{LEASES}/controller{dry}", touch, False),
        (a, "PATCH", f"/api/v1/nodes/a{dry}", touch, False),
        (a, "GET", f"{OURS}/apikeys", None, True),
        (a, "GET", f"{CORE}/secrets/cofferdam-gateway-tls", None, False),
        (gateway, "GET", f"{OURS}/apikeys", None, True),
        (gateway, "PATCH", f"{OURS}/tenants/acme{dry}", touch, False),
        (gateway, "PATCH", f"{LEASES}/node-a{dry}", touch, False),
        (gateway, "PATCH", f"/api/v1/nodes/a{dry}", touch, False),
        (controller, "PATCH", f"/api/v1/nodes/a{dry}", touch, True),
        (controller, "POST", f"{CORE}/pods{dry}", guard, True),
        (controller, "POST", f"{CORE}/pods{dry}", guard | {"spec": guard["spec"] | keys}, False),
        (controller, "DELETE", f"{CORE}/pods/{own}{dry}", None, False),
        (controller, "POST", f"{LEASES}{dry}", {"metadata": {"name": "node-d"}}, False),
        (controller, "GET", f"{OURS}/apikeys", None, False),
    ]:
        plane.call(method, path, body, token if is_allowed else plane.token)
        if not is_allowed:
            refusal = raises(urllib.error.HTTPError, lambda: plane.call(method, path, body, token))
            assert refusal.code in (403, 422), (method, path, refusal.code)


@case
def nodes_and_gateways_know_each_other_by_certificate():
    box = one_on("a")
    own = {name: pod.root / "var/lib/cofferdam/server/node.pem" for name, pod in fleet.nodes.items()}
    gateways = fleet.gateways[0].root / "run/cofferdam/tls"
    assert len({path.read_bytes() for path in own.values()}) == 3
    assert os.listdir(fleet.nodes["a"].root / "run/cofferdam/tls") == ["ca.crt"]
    caller = {"tenant": "acme", "elsewhere": {"sandboxes": 0, "memory": 0, "disk": 0}, "origin": ""}
    vouched = json.dumps(caller | {"key": hashlib.sha256(KEY.encode()).hexdigest()})
    token = call(0, "POST", f"/sandboxes/{box.sandbox_id}/connect").json()["envdAccessToken"]
    asked = [
        (f"/sandboxes/{box.sandbox_id}", {"x-cofferdam-vouched": vouched, "X-API-Key": KEY}),
        ("/files?path=/etc/passwd", {"E2b-Sandbox-Id": box.sandbox_id, "X-Access-Token": token}),
    ]

    def statuses(*identity):
        context = fleet.context_for("a")
        if identity:
            context.load_cert_chain(*identity)
        with httpx.Client(verify=context, base_url=f"https://{NODES['a']}:3443") as direct:
            name = {"sni_hostname": "node.cofferdam.internal"}
            return [direct.get(path, headers=headers, extensions=name).status_code for path, headers in asked]

    assert statuses(gateways / "tls.crt", gateways / "tls.key") == [200, 200] and statuses() == [401, 401]
    raises(httpx.TransportError, lambda: statuses(own["b"]))
    for headers in [{}, {"E2b-Sandbox-Id": box.sandbox_id}]:
        forged = client.get(URLS[0] + asked[0][0], headers=headers | {"x-cofferdam-vouched": vouched})
        assert forged.status_code in (401, 502)
    # Another node answers at this one's address. It would say 404, if the gateway took it for this one.
    for address, status in (NODES["b"], 503), (NODES["a"], 200):
        addresses = {"status": {"addresses": [{"type": "InternalIP", "address": address}]}}
        plane.call("PATCH", "/api/v1/nodes/a/status", addresses)
        eventually(lambda: {call(n, "GET", asked[0][0]).status_code for n in (0, 1)} == {status})
    assert fleet.gateways[1].has_said("certificate")


@case
def sixty_sandboxes_are_spread_and_outlive_a_gateway():
    def use(pair):
        gateway, (number, box) = pair
        assert out(Sandbox.connect(box.sandbox_id, **via(gateway)), "echo $N") == str(number)

    with ThreadPoolExecutor(6) as pool:
        boxes = list(pool.map(lambda n: create(n % 2, envs={"N": str(n)}, metadata={"odd": str(n % 2)}), range(60)))
        spread = Counter(map(node_of, boxes))
        assert all(15 <= spread[name] == len(pod.cofferdam("ls", "-q").split()) for name, pod in fleet.nodes.items())
        list(pool.map(use, [(gateway, pair) for gateway in (0, 1) for pair in enumerate(boxes)]))
        found = listed(1, limit=7)
        assert sorted(one.sandbox_id for one in found) == sorted(box.sandbox_id for box in boxes)
        assert found == sorted(found, key=lambda one: one.started_at, reverse=True)
        assert len(listed(0, query=e2b.SandboxQuery(metadata={"odd": "1"}), limit=20)) == 30
        # A node that is full refuses, and the next is tried.
        rest = [answer.status_code for answer in pool.map(lambda n: call(n % 2, "POST", "/sandboxes"), range(15))]
        rest += [call(0, "POST", "/sandboxes").status_code for _ in range(rest.count(503) + 1)]
        assert rest.count(201) == 15 and rest[-1] == 503, rest

        sleeper = boxes[0].commands.run("read line; echo $line", background=True, stdin=True)
        fleet.gateways[0].kill()
        again = Sandbox.connect(boxes[0].sandbox_id, **via(1))
        resumed = again.commands.connect(sleeper.pid)
        again.commands.send_stdin(sleeper.pid, "still here\n")
        assert resumed.wait().stdout == "still here\n" and len(listed(1)) == 75
    fleet.gateways[0].start()
    fleet.gateways[0].wait_for("listening on")
    assert len(listed(0)) == 75 and out(boxes[58], "echo $N") == "58"


@case
def the_rest_of_the_api_passes_through():
    box = one_on("b")
    box.files.write("big", data := os.urandom(3 << 20))
    assert box.files.read("big", format="bytes") == data
    link = box.download_url("big").replace(URLS[0], URLS[1])
    assert client.get(link).content == data and client.get(link.replace("big", "bog")).status_code == 401
    # The first line comes while the command is waiting.
    waiting = box.commands.run("echo first; read line", background=True, stdin=True)
    assert next(iter(waiting))[0] == "first\n" and waiting.kill()
    upgrade = r"sed -un '/^.$/q'; printf 'HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n'; cat"
    box.files.write("echo.sh", upgrade)
    box.commands.run("busybox nc -ll -p 8000 -e /bin/sh echo.sh", background=True)
    eventually(lambda: ":1F40 " in out(box, "cat /proc/net/tcp*"))
    with socket.create_connection((GATEWAYS[1], 3000), 30) as stream, stream.makefile("rwb", 0) as both:
        head = f"Host: 8000-{box.sandbox_id}.boxes.example.com\r\nE2B-Traffic-Access-Token: {box.traffic_access_token}"
        both.write(f"GET / HTTP/1.1\r\n{head}\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n".encode())
        assert b" 101 " in list(iter(both.readline, b"\r\n"))[0]
        both.write(b"hello\n")
        assert both.readline() == b"hello\n"

    heavy = {create(metadata={"kind": "heavy", "text": "\1" * 30_000}).sandbox_id for _ in range(9)}
    query = e2b.SandboxQuery(metadata={"kind": "heavy"})
    assert len(Sandbox.list(query, **via(0)).next_items()) < 9
    assert sorted(one.sandbox_id for one in listed(0, query=query)) == sorted(heavy)

    (twin,) = box.fork(timeout=60)
    snapshot = call(0, "POST", f"/sandboxes/{box.sandbox_id}/snapshots", json={"name": "saved"}).json()["snapshotID"]
    copies = [twin, create(1, template=snapshot), create(1, template="saved")]
    assert all(node_of(copy) == "b" and copy.files.exists("big") for copy in copies)
    assert [one["snapshotID"] for one in call(1, "GET", "/snapshots").json()] == [snapshot]
    assert call(1, "GET", f"/cofferdam/v1/sandboxes/{box.sandbox_id}/log").json()[0]["kind"] == "sandbox.start"
    Path("note").write_text("built")
    Template.build(Template(file_context_path=".").from_template("base").copy("note", "note"), "app", **via(0))
    assert out(create(1, template="app"), "cat note") == "built"

    other = tenant("other")
    for method, path in [("GET", "/sandboxes/{}"), ("DELETE", "/sandboxes/{}"), ("POST", "/sandboxes/{}/fork")]:
        answers = {call(0, method, path.format(id), other).text for id in (box.sandbox_id, "0" * 22, "%C3%A9" * 7)}
        assert len(answers) == 1 and "404" in answers.pop()
    for name in snapshot, "saved", "app":
        assert call(0, "POST", "/sandboxes", other, json={"templateID": name}).status_code == 404
        assert call(0, "DELETE", f"/templates/{name}", other).status_code == 404
    assert listed(0, other) == [] and call(0, "GET", "/snapshots", other).json() == []
    assert [call(1, "DELETE", f"/templates/{name}").status_code for name in ("saved", "app", "app")] == [204, 204, 404]
    assert call(0, "GET", "/volumes").status_code == 501 and call(0, "GET", "/sandboxes?limit=x").status_code == 400
    assert "other" in subprocess.check_output([fleet.binary, "key", "ls", "--kubernetes"], text=True)
    assert other not in json.dumps(plane.call("GET", f"{OURS}/apikeys"))
    theirs = create(0, other)
    stream, link = theirs.commands.run("sleep 600", background=True), theirs.download_url("/etc/hosts")
    assert client.get(link).is_success
    subprocess.check_call([fleet.binary, "key", "revoke", other, "--kubernetes"])
    raises(e2b.AuthenticationException, stream.wait)
    raises(e2b.AuthenticationException, lambda: out(theirs, "true"))
    assert client.get(link).status_code == 401 and out(box, "echo on") == "on"
    fleet.nodes[node_of(theirs)].cofferdam("rm", "--force", theirs.sandbox_id[:12])
    eventually(lambda: all(call(n, "GET", "/sandboxes", other).status_code == 401 for n in (0, 1)))


@case
def what_is_saved_outlasts_its_node():
    box, key = one_on("c"), tenant("keeper")
    box.files.write("kept", data := os.urandom(3 << 20))
    snapshot = call(0, "POST", f"/sandboxes/{box.sandbox_id}/snapshots", json={"name": "before"}).json()["snapshotID"]
    box.pause()
    Template.build(Template().from_template("base").run_cmd("echo built > note"), "app", **via(0, key))
    template = call(0, "GET", "/templates", key).json()[0]["templateID"]
    names = box.sandbox_id, snapshot, template
    eventually(lambda: all("index" in saved(name) for name in names))

    # A node cannot take, change or delete what another holds, nor wash a host out of its past.
    path, dry = f"{OURS}/savedcopies/{box.sandbox_id}", "?dryRun=All"
    whole, uid = plane.call("GET", path), node("a")["metadata"]["uid"]
    for name, change, is_allowed in [
        ("c", {"index": "0" * 64}, True),
        ("a", {"index": "0" * 64}, False),
        ("a", {"holder": "a", "hosts": [*whole["spec"]["hosts"], uid]}, False),
        ("c", {"hosts": []}, False),
        ("c", {"tenant": "keeper"}, False),
        ("c", {"successor": "a"}, False),
        ("a", None, False),
    ]:
        method, body = ("PUT", whole | {"spec": whole["spec"] | change}) if change else ("DELETE", None)
        plane.call(method, path + dry, body, fleet.nodes[name].token if is_allowed else plane.token)
        if not is_allowed:
            raises(urllib.error.HTTPError, lambda: plane.call(method, path + dry, body, fleet.nodes[name].token))

    assert not any(box._envd_access_token.encode() in path.read_bytes() for path in objects_of("acme"))
    assert any(box.sandbox_id.encode() in path.read_bytes() for path in objects_of("acme"))
    lost = {saved(name)["holder"] for name in names}
    for name in lost:
        fleet.nodes[name].clear()
        shutil.rmtree(fleet.nodes[name].root / "var/lib/cofferdam")
    eventually(lambda: all(saved(name)["holder"] not in lost for name in names))
    assert Sandbox.connect(box.sandbox_id, **via(1)).files.read("kept", format="bytes") == data
    assert box.files.read("kept", format="bytes") == data == create(1, template="before").files.read("kept", "bytes")
    assert out(create(0, key, template="app"), "cat note") == "built"
    for name in lost:
        reboot(name)
    eventually(lambda: nodes_that_are("serving") == {3})
    assert [one.sandbox_id for one in listed(0)].count(box.sandbox_id) == 1
    assert box.kill() and call(0, "DELETE", "/templates/before").status_code == 204
    eventually(lambda: not objects_of("acme"))

    # A Tenant that is deleted and made again gets nothing, and loses nothing, until the operator has chosen.
    identity = plane.call("GET", f"{OURS}/tenants/keeper")["metadata"]["uid"]
    holder = fleet.nodes[saved(template)["holder"]]
    plane.call("DELETE", f"{OURS}/tenants/keeper")
    key = fleet.add_tenant("keeper")
    eventually(lambda: holder.has_said(f"cofferdam.internal/identity={identity}"))
    assert not call(0, "POST", "/sandboxes", key, json={"templateID": "app"}).is_success
    run("kubectl", "annotate", "--overwrite", "tenant", "keeper", f"cofferdam.internal/identity={identity}")
    eventually(lambda: call(0, "POST", "/sandboxes", key, json={"templateID": "app"}).is_success)

    assert objects_of("keeper")
    subprocess.check_call([fleet.binary, "tenant", "rm", "keeper", "--kubernetes"], stdout=subprocess.DEVNULL)
    assert call(0, "GET", "/sandboxes", key).status_code in (401, 403) and not objects_of("keeper")
    assert not saved(template) and not any("keeper" in pod.cofferdam("ls") for pod in fleet.nodes.values())
    again = tenant("keeper")
    assert listed(0, again) == [] and call(0, "GET", "/templates", again).json() == []
    assert call(0, "POST", "/sandboxes", again, json={"templateID": "app"}).status_code == 404


@case
def a_tenants_terms_hold_across_the_fleet():
    for name, terms in [("few", {"sandboxes": 4}), ("small", {"memory": "2GiB"})]:
        key = tenant(name, **terms)
        with ThreadPoolExecutor(12) as pool:
            answers = list(pool.map(lambda _: call(0, "POST", "/sandboxes", key), range(12)))
        assert Counter(answer.status_code for answer in answers) == {201: 4, 429: 8}
        eventually(lambda: sum(fleet.report(n)["usage"].get(name, {}).get("sandboxes", 0) for n in NODES) == 4)
        time.sleep(0.5)
        assert call(1, "POST", "/sandboxes", key).status_code == 429
        assert all(Sandbox.kill(one.sandbox_id, **via(1, key)) for one in listed(1, key))
        assert create(1, key).kill()

    key = tenant("apart", dedicated=True)
    assert call(0, "POST", "/sandboxes", key).status_code == 503
    patch_node("c", metadata={"labels": {f"{LABEL}/tenant": "apart"}})
    eventually(lambda: call(0, "POST", "/sandboxes", key, json={"timeout": 0}).status_code == 201)
    own = [create(0, key) for _ in range(3)]
    assert {node_of(box) for box in own} == {"c"} and all(box.kill() for box in own)
    assert {node_of(create()) for _ in range(6)} == {"a", "b"}
    patch_node("c", metadata={"labels": {f"{LABEL}/tenant": None}})
    box = create(0, key := tenant("moved"))
    plane.call("PATCH", f"{OURS}/tenants/moved", {"spec": {"isolation": "gvisor"}})
    eventually(lambda: "tier gvisor" in call(0, "POST", "/sandboxes", key, json={"timeout": 0}).text)
    assert call(0, "POST", f"/sandboxes/{box.sandbox_id}/fork", key).status_code == 503 and box.kill()

    mock = http.server.ThreadingHTTPServer(("127.0.3.1", 8080), http.server.SimpleHTTPRequestHandler)
    mock.RequestHandlerClass.log_message = lambda *_: None
    threading.Thread(target=mock.serve_forever, daemon=True).start()
    box = create(0, key := tenant("wide", allow=["127.0.3.1:8080"]))

    def is_allowed():
        return out(box, "curl -so /dev/null -w '%{http_code}' --noproxy '' http://127.0.3.1:8080/values.json") == "200"

    assert is_allowed()
    for allow, status in [([], 200), (["127.0.3.1:8080"], 200), (["127.0.3.1:8080", "not a host"], 403)]:
        plane.call("PATCH", f"{OURS}/tenants/wide", {"spec": {"allow": allow}})
        eventually(
            lambda: is_allowed() == (len(allow) == 1) and call(0, "GET", "/sandboxes", key).status_code == status
        )
    fleet.nodes[node_of(box)].cofferdam("rm", "--force", box.sandbox_id[:12])


@case
def sandboxes_work_while_the_api_server_is_down():
    boxes = [one_on(name) for name in NODES]
    plane.api_server.kill()
    # Longer than a Lease.
    deadline = time.monotonic() + 9
    while time.monotonic() < deadline:
        assert all(out(Sandbox.connect(box.sandbox_id, **via(n)), "echo on") == "on" for box in boxes for n in (0, 1))
        assert create(1).kill() and len(listed(0)) == 3
        time.sleep(1)
    plane.api_server.start()
    eventually(plane.is_ready)
    assert create(0, tenant("late")).kill() and nodes_that_are("serving") == {3}


@case
def a_dead_node_loses_only_its_own():
    boxes, victim = {name: one_on(name) for name in NODES}, fleet.nodes["b"]
    path = f"/sandboxes/{boxes['b'].sandbox_id}"
    victim.kill()
    assert call(0, "GET", path).status_code == 503
    assert {node_of(create(n % 2)) for n in range(6)} == {"a", "c"}
    victim.start()
    victim.wait_for("listening on")
    assert out(boxes["b"], "echo adopted") == "adopted"

    victim.clear()
    eventually(lambda: all(call(n, "GET", path).status_code == 404 for n in (0, 1)))
    assert not boxes["b"].is_running() and len(listed(1)) == 8
    raises(e2b.NotFoundException, lambda: Sandbox.connect(boxes["b"].sandbox_id, **via(1)))
    assert out(boxes["a"], "echo on") == out(boxes["c"], "echo on") == "on"
    reboot("b")


@case
def kubectl_drain_waits_for_sandboxes():
    box = one_on("a")
    # As a kubelet would. A Pod that has not started is evicted whatever its budget.
    for guard in fleet.pods("guard", 3):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        plane.call("PATCH", f"{CORE}/pods/{guard['metadata']['name']}/status", {"status": status})
    words = [PROGRAMS / "kubectl", "drain", "a", "--ignore-daemonsets", "--timeout=90s"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as drain:
        assert any("disruption budget" in line for line in drain.stdout)
        eventually(lambda: not fleet.report("a")["accepting"])
        assert call(0, "POST", f"/sandboxes/{box.sandbox_id}/fork").status_code == 503
        time.sleep(2)
        assert out(box, "echo on") == "on" and drain.poll() is None and len(fleet.scheduled("guard")) == 3
        box.kill()
        assert drain.wait() == 0 and not sentinel("a").exists()
    run("kubectl", "uncordon", "a")
    fleet.pods("guard", 3)


@case
def a_new_advisory_drains_one_node_at_a_time_with_no_failed_create():
    (leader,) = [pod for pod in fleet.controllers if is_leader(pod)]
    fleet.nodes["a"].boot(hours_ago=5)
    late, resting, done, statuses = one_on("a"), one_on("a"), threading.Event(), Counter()
    resting.files.write("kept", "yes")
    resting.pause()

    def churn():
        while not done.wait(0.1):
            answer = call(statuses.total() % 2, "POST", "/sandboxes", json={"timeout": 1})
            statuses[answer.status_code] += 1

    flaw = {"type": "ECOSYSTEM", "events": [{"introduced": "7.0.0"}, {"fixed": "7.3.1"}]}
    affected = {"package": {"ecosystem": "Linux", "name": "Kernel"}, "ranges": [flaw]}
    Path("feed.json").write_text(json.dumps({"id": "CVE-2099-0001", "affected": [affected]}))
    with ThreadPoolExecutor() as pool:
        load = pool.submit(churn)
        try:
            for name in NODES:
                fleet.nodes[name].cofferdam("doctor", "--update", "feed.json")
                eventually(lambda: fleet.report(name)["host"]["verdict"] == "vulnerable")
                assert eventually(rotating) == {"a": "vulnerable"} and node("a")["spec"]["unschedulable"]
                if name == "a":
                    assert out(late, "echo on") == "on" and not sentinel("a").exists()
                    leader.kill()
            eventually(sentinel("a").exists)
            assert not late.is_running() and rotating() == {"a": "vulnerable"}
            for turn in range(3):
                ((name, reason),) = eventually(rotating).items()
                eventually(sentinel(name).exists)
                assert reason == "vulnerable" and rotating() == {name: reason} and fleet.report(name)["drained"]
                # The last comes back with the flaw, and is too young to go again.
                reboot(name, kernel="7.3.1" if turn < 2 else "7.3.0", hours_ago=0)
                eventually(lambda: name not in rotating() and not sentinel(name).exists())
        finally:
            done.set()
        load.result()
    assert set(statuses) == {201} and statuses[201] > 20, statuses
    assert rotating() == {} and resting.connect().files.read("kept") == "yes"
    leader.start()


def is_leader(pod):
    holder = plane.call("GET", f"{LEASES}/controller")["spec"]["holderIdentity"]
    return pod.has_said(f"as {holder}")


@case
def an_old_node_waits_its_turn_and_a_tainted_one_does_not():
    boxes, suspect = {name: one_on(name) for name in NODES}, one_on("c")
    suspect.pause()
    eventually(lambda: "index" in saved(suspect.sandbox_id))
    patch_node("b", metadata={"labels": {f"{LABEL}/rotation": "asked"}})
    eventually(lambda: node("b")["spec"].get("unschedulable"))
    patch_node("b", metadata={"labels": {f"{LABEL}/rotation": None}}, spec={"unschedulable": None})
    eventually(lambda: not node("b")["metadata"].get("annotations"))
    fleet.nodes["a"].boot(kernel="7.3.1", hours_ago=200)
    assert eventually(rotating) == {"a": "too-old"}
    taints = fleet.nodes["c"].root / "var/lib/cofferdam/taint"
    taints.mkdir(0o700)
    (taints / "mark").touch(0o600)
    eventually(lambda: node("c")["metadata"]["labels"].get(f"{LABEL}/replace") == "true")
    assert rotating() == {"a": "too-old", "c": "tainted"} and node("c")["spec"]["unschedulable"]
    eventually(lambda: fleet.nodes["c"].cofferdam("ls", "-q") == "")
    assert not boxes["c"].is_running() and not sentinel("c").exists() and node_of(create()) == "b"
    assert call(1, "GET", f"/sandboxes/{boxes['c'].sandbox_id}").status_code == 404
    eventually(lambda: saved(suspect.sandbox_id)["distrusted"])
    assert saved(suspect.sandbox_id)["holder"] == "c" and saved("tainted-" + node("c")["metadata"]["uid"])
    assert not call(0, "POST", f"/sandboxes/{suspect.sandbox_id}/connect").is_success
    for pod in [fleet.nodes["b"], *fleet.gateways, *fleet.controllers]:
        pod.child.send_signal(signal.SIGTERM)
        assert pod.child.wait(60) == 0


with installed(Path(sys.argv[1]), VALUES) as fleet:
    plane, KEY = fleet.plane, None
    KEY = tenant("acme", requestsPerMinute=100_000)
    for each in CASES:
        if sys.argv[2:] and not any(part in each.__name__ for part in sys.argv[2:]):
            continue
        with ThreadPoolExecutor(6) as pool:
            eventually(lambda: nodes_that_are("serving") == {3})
            list(pool.map(lambda one: Sandbox.kill(one.sandbox_id, **via(0)), listed(0)))
        started = time.monotonic()
        each()
        print(f"test fleet::{each.__name__} ... ok ({time.monotonic() - started:.0f} s)", flush=True)
