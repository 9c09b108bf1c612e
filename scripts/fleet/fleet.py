"""The chart, installed on that control plane. Each Pod is a process with the Pod's own arguments, volumes,
capabilities and token, and each host is a directory that says what kernel it runs."""

import base64
import contextlib
import json
import os
import shutil
import subprocess
import sys
import ssl
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from plane import CHECKOUT, NAMESPACE, Json, Plane, Process, eventually, run, write_kubeconfig

CORE = f"/api/v1/namespaces/{NAMESPACE}"
OURS = f"/apis/cofferdam.internal/v1/namespaces/{NAMESPACE}"
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"
LABEL = "cofferdam.node-restriction.kubernetes.io"
CHART = str(CHECKOUT / "deploy/helm/cofferdam")
NODES = {"a": "127.0.1.1", "b": "127.0.1.2", "c": "127.0.1.3"}
GATEWAYS = ["127.0.2.1", "127.0.2.2"]


def read_secret(plane: Plane, name: str) -> dict[str, bytes]:
    return {key: base64.b64decode(data) for key, data in plane.call("GET", f"{CORE}/secrets/{name}")["data"].items()}


def start_store(plane: Plane, address: str) -> Json:
    """Starts MinIO with one bucket, and returns the chart's values for it."""
    user, password = "made-up", str(uuid.uuid4())
    environment = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_BROWSER": "off"}
    words = [str(CHECKOUT / "target/fixtures/s3/bin/minio"), "server", "--quiet", f"--address={address}:9000", "store"]
    Path("store/saved").mkdir(parents=True)
    plane.processes.append(Process("minio", words, environment | {"HOME": os.environ["HOME"], "MINIO_UPDATE": "off"}))
    secret = {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password}
    plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
    plane.call("POST", f"{CORE}/secrets", {"metadata": {"name": "store"}, "stringData": secret})
    return {"url": f"http://{address}:9000/saved", "secret": "store"}


class Pod(Process):
    def __init__(self, fleet: "Fleet", name: str, pod: Json, address: str) -> None:
        self.name, self.address, self.root, self.binary = name, address, Path(name).resolve(), fleet.binary
        spec, (container,) = pod["spec"], pod["spec"]["containers"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            self.mount(fleet.plane, self.root / mount["mountPath"][1:], volumes[mount["name"]])
        bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]}}
        request = fleet.plane.call(
            "POST", f"{CORE}/serviceaccounts/{spec['serviceAccountName']}/token", {"spec": bound}
        )
        self.token = request["status"]["token"]
        environment = {"PATH": os.environ["PATH"], "KUBECONFIG": write_kubeconfig(name, self.token)}
        for variable in container.get("env", []):
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                environment[variable["name"]] = read_secret(fleet.plane, source["name"])[source["key"]].decode()
        environment["COFFERDAM_HOME"] = str(self.root / "var/lib/cofferdam")
        moved = {"=/": f"={self.root}/", "0.0.0.0": address, "$(NODE)": spec["nodeName"]}
        words = [self.binary, "serve" if container["name"] == "node" else container["command"][1]]
        for word in container["args"]:
            for old, new in moved.items():
                word = word.replace(old, new)
            words.append(word)
        kept = "".join(f",+{name.lower()}" for name in container["securityContext"]["capabilities"].get("add", []))
        self.confined = ["setpriv", f"--bounding-set=-all{kept}"]
        if container["name"] == "node":
            self.boot()
        super().__init__(name, self.confined + words, environment)

    @staticmethod
    def mount(plane: Plane, place: Path, volume: Json) -> None:
        if volume.get("hostPath", {}).get("type") == "File":
            return
        place.mkdir(0o700, parents=True, exist_ok=True)
        if "secret" in volume:
            secret = read_secret(plane, volume["secret"]["secretName"])
            for name in [item["key"] for item in volume["secret"].get("items", [])] or secret:
                (place / name).write_bytes(secret[name])
        if "configMap" in volume:
            for name, text in plane.call("GET", f"{CORE}/configmaps/{volume['configMap']['name']}")["data"].items():
                (place / name).write_text(text)

    def boot(self, kernel: str = "7.3.0", hours_ago: float = 2) -> None:
        """Makes the host look as if it had been booted then."""
        kernels = self.root / "host/proc/sys/kernel"
        (kernels / "random").mkdir(parents=True, exist_ok=True)
        (kernels / "osrelease").write_text(kernel)
        (self.root / "host/proc/stat").write_text(f"btime {int(time.time() - 3600 * hours_ago)}\n")
        (kernels / "random/boot_id").write_text(str(uuid.uuid4()))

    def cofferdam(self, *words: str) -> str:
        command = [*self.confined, self.binary, *words]
        return subprocess.run(command, env=self.environment, text=True, stdout=subprocess.PIPE).stdout

    def clear(self) -> None:
        """Ends the process, and any sandboxes."""
        self.kill()
        if sandboxes := self.name in NODES and self.cofferdam("ls", "-q").split():
            self.cofferdam("rm", "--force", *sandboxes)


class Fleet:
    def __init__(self, binary: str, plane: Plane) -> None:
        self.binary, self.plane = binary, plane
        self.all: list[Pod] = []

    def context_for(self, node: str) -> ssl.SSLContext:
        """It trusts only that node's own certificate."""
        return ssl.create_default_context(cafile=self.nodes[node].root / "var/lib/cofferdam/server/node.pem")

    def install(self, values: Json) -> None:
        self.plane.add_node("system", "127.0.0.1", {})
        for name, address in NODES.items():
            self.plane.add_node(name, address, {f"{LABEL}/pool": "default"})
        usual = {"image": "registry.example.com/cofferdam:test", "gateway": {"allowPlainHTTP": True}}
        Path("values.json").write_text(json.dumps(usual | {"store": start_store(self.plane, "127.0.4.1")} | values))
        run("helm", "install", "cofferdam", CHART, "--values", "values.json")
        self.nodes = {pod["spec"]["nodeName"]: self.start(pod["spec"]["nodeName"], pod) for pod in self.pods("node", 3)}
        self.gateways = [self.start(f"gateway-{n}", pod, GATEWAYS[n]) for n, pod in enumerate(self.pods("gateway", 2))]
        self.controllers = [self.start(f"controller-{n}", pod) for n, pod in enumerate(self.pods("controller", 2))]
        for pod in [*self.nodes.values(), *self.gateways]:
            pod.wait_for("listening on")

    def start(self, name: str, pod: Json, address: str = "") -> Pod:
        self.all.append(Pod(self, name, pod, address or NODES.get(name, "")))
        return self.all[-1]

    def scheduled(self, kind: str) -> list[Json]:
        pods = self.plane.call("GET", f"{CORE}/pods?labelSelector=app.kubernetes.io/name=cofferdam-{kind}")["items"]
        return [pod for pod in pods if "nodeName" in pod["spec"]]

    def pods(self, kind: str, count: int) -> list[Json]:
        return eventually(lambda: pods if len(pods := self.scheduled(kind)) == count else None)

    def add_tenant(self, name: str, **terms: object) -> str:
        """Returns a key."""
        tenant = {"apiVersion": "cofferdam.internal/v1", "kind": "Tenant", "metadata": {"name": name}, "spec": terms}
        self.plane.call("POST", f"{OURS}/tenants", tenant)
        return subprocess.check_output([self.binary, "key", "create", name, "--kubernetes"], text=True).strip()

    def report(self, node: str) -> Json:
        lease = self.plane.call("GET", f"{LEASES}/node-{node}")
        return dict(json.loads(lease["metadata"]["annotations"]["cofferdam.internal/report"]))


@contextlib.contextmanager
def installed(binary: Path, values: Json) -> Iterator[Fleet]:
    """In a temporary directory, which is the current one meanwhile. A failure shows the Pods' logs."""
    with tempfile.TemporaryDirectory(prefix="fleet-") as directory, contextlib.ExitStack() as stack:
        copy = shutil.copy(binary, f"{directory}/cofferdam")
        shutil.copy(f"{binary}-server", directory)
        stack.enter_context(contextlib.chdir(directory))
        fleet = Fleet(copy, Plane())
        stack.callback(fleet.plane.stop)
        try:
            fleet.plane.start()
            fleet.install(values)
            yield fleet
        except BaseException:
            for pod in fleet.all:
                print(f"--- {pod.name}\n{pod.log.read_text()[-4000:]}", file=sys.stderr)
            raise
        finally:
            for pod in fleet.all:
                pod.clear()
