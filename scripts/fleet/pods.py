"""Usage: pods.py SHARE. Installs the chart on two real Nodes, and drains one. scripts/test-chart runs it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import e2b
import httpx
from fleet import CHART, CORE, LABEL, OURS, start_store
from plane import CHECKOUT, PROGRAMS, Json, Plane, Process, eventually, run, write_kubeconfig

HOST = "10.0.2.1"
# The gateway and the controller run on the first.
MACHINES = {"system": 11, "worker": 12}
# The machines are emulated.
PATIENCE = 900


def check(is_true: object, claim: str) -> None:
    if not is_true:
        raise SystemExit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def boot(plane: Plane, share: Path, stack: contextlib.ExitStack) -> None:
    shutil.copy(write_kubeconfig("node", plane.token, f"https://{HOST}:6443"), share)
    for name, number in MACHINES.items():
        for words in f"tuntap add {name} mode tap", f"link set {name} master nodes up":
            subprocess.run(["ip", *words.split()], check=True)
        rig = [CHECKOUT / "scripts/rig/run", CHECKOUT / "target/fixtures/rig", "6.12", share, "./join", name, number]
        machine = Process(name, [*map(str, rig)], os.environ | {"RIG_TAP": name, "RIG_TIMEOUT": "3600"})
        stack.callback(machine.child.wait)
        stack.callback(machine.child.terminate)
    eventually(lambda: len(plane.call("GET", "/api/v1/nodes")["items"]) == len(MACHINES), PATIENCE)


def ready_pods(plane: Plane, kind: str) -> list[Json]:
    pods = plane.call("GET", f"{CORE}/pods?labelSelector=app.kubernetes.io/name=cofferdam-{kind}")["items"]
    return [pod for pod in pods if any(each["ready"] for each in pod["status"].get("containerStatuses", []))]


def install(plane: Plane) -> dict[str, Any]:
    """Returns the SDK's settings."""
    values = {
        "image": "registry.example.com/cofferdam:test",
        "gateway": {"allowPlainHTTP": True, "serviceType": "NodePort", "replicas": 1},
        "pools": {"default": {"isolation": "container", "extraArgs": ["--allow-plain-http", "--allow-unpatched-host"]}},
        "node": {"leaseDuration": "2m"},
        "rotation": {"maxRotating": 0},
        "store": start_store(plane, HOST),
    }
    Path("values.json").write_text(json.dumps(values))
    run("kubectl", "label", "node", "worker", f"{LABEL}/pool=default")
    run("helm", "install", "cofferdam", CHART, "--values", "values.json")
    for kind in "node", "gateway", "controller", "guard":
        check(eventually(lambda: ready_pods(plane, kind), PATIENCE), f"the {kind}'s Pod is ready")  # noqa: B023
    words = [str(CHECKOUT / "target/debug/cofferdam"), "key", "create", "acme", "--kubernetes"]
    port = plane.call("GET", f"{CORE}/services/cofferdam")["spec"]["ports"][0]["nodePort"]
    url, key = f"http://10.0.2.{MACHINES['system']}:{port}", subprocess.check_output(words, text=True).strip()
    return {"api_url": url, "sandbox_url": url, "api_key": key, "domain": "localhost", "request_timeout": 300}


def await_node(settings: dict[str, Any]) -> None:
    def is_serving() -> bool:
        with contextlib.suppress(httpx.TransportError):
            headers = {"X-API-Key": settings["api_key"]}
            url = settings["api_url"] + "/sandboxes"
            return httpx.post(url, headers=headers, json={"timeout": 0}, timeout=120).is_success
        return False

    eventually(lambda: is_serving() or time.sleep(2), PATIENCE)  # type: ignore[func-returns-value]


def use_and_drain(plane: Plane, settings: dict[str, Any]) -> None:
    await_node(settings)
    live, paused = (e2b.Sandbox.create(timeout=3000, **settings) for _ in range(2))
    check(live.commands.run("whoami").stdout == "user\n", "a command runs, through the Service and the gateway")
    (pod,) = (each["metadata"]["name"] for each in ready_pods(plane, "node"))
    facts = run("kubectl", "exec", pod, "--", "cofferdam", "inspect", "--json", live.sandbox_id[:12])
    check("cgroup-v2" in facts, "the sandbox has cgroups beneath its Pod's")
    paused.files.write("kept", "yes")
    paused.pause()

    words = [str(PROGRAMS / "kubectl"), "drain", "worker", "--ignore-daemonsets", f"--timeout={PATIENCE}s"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as drain:
        check(any("disruption budget" in line for line in drain.stdout or ()), "the guard holds up `kubectl drain`")
        check(live.commands.run("sleep 20; echo on").stdout == "on\n" and drain.poll() is None, "the sandbox runs on")
        live.kill()
        drain.communicate()
        check(drain.returncode == 0, "the drain ends once the node is empty")
    check("index" in plane.call("GET", f"{OURS}/savedcopies/{paused.sandbox_id}")["spec"], "the paused one is stored")

    run("kubectl", "delete", "pod", pod)
    run("kubectl", "uncordon", "worker")
    await_node(settings)
    check(paused.connect().files.read("kept") == "yes", "it resumes in the node's next Pod")


def main(share: Path) -> None:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), contextlib.ExitStack() as stack:
        plane = Plane()
        stack.callback(plane.stop)
        for words in "link add nodes up type bridge", f"address add {HOST}/24 dev nodes":
            subprocess.run(["ip", *words.split()], check=True)
        plane.start(HOST)
        try:
            boot(plane, share, stack)
            use_and_drain(plane, install(plane))
        except BaseException:
            for name in MACHINES:
                print(f"--- {name}\n{Path(f'{name}.log').read_text()[-4000:]}", file=sys.stderr)
            for words in "get events", "logs --prefix --selector app.kubernetes.io/name":
                subprocess.run([PROGRAMS / "kubectl", *words.split()], check=False)
            raise


main(Path(sys.argv[1]))
