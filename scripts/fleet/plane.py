"""A real Kubernetes control plane. Run it in scripts/isolated."""

import base64
import json
import os
import secrets
import ssl
import subprocess
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

CHECKOUT = Path(__file__).resolve().parents[2]
PROGRAMS = CHECKOUT / "target/fixtures/kubernetes/bin"
NAMESPACE = "cofferdam"
URL = "https://127.0.0.1:6443"
Json = dict[str, Any]
T = TypeVar("T")


def eventually(look: Callable[[], T | None], seconds: float = 90) -> T:
    deadline = time.monotonic() + seconds
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError("what was waited for did not happen")
        time.sleep(0.1)
    return found


class Process:
    """It writes to NAME.log."""

    def __init__(self, name: str, words: list[str], environment: dict[str, str] | None = None) -> None:
        self.log, self.words, self.environment = Path(f"{name}.log"), words, environment
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.since = log.tell()
            self.child = subprocess.Popen(
                self.words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.environment
            )

    def has_said(self, words: str) -> bool:
        return words.encode() in self.log.read_bytes()[self.since :]

    def wait_for(self, words: str) -> None:
        eventually(lambda: self.has_said(words) or self.child.poll() is not None)
        if not self.has_said(words):
            raise RuntimeError(f"{self.log}: {self.log.read_text()[-3000:]}")

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()


def write_kubeconfig(name: str, token: str, url: str = URL) -> str:
    cluster = {"server": url, "certificate-authority-data": base64.b64encode(Path("api.crt").read_bytes()).decode()}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}],
    }
    path = Path(f"{name}.kubeconfig").resolve()
    path.write_text(json.dumps(config))
    return str(path)


def run(program: str, *words: str, **more: Any) -> str:
    return str(subprocess.check_output([PROGRAMS / program, *words], text=True, **more).strip())


class Plane:
    """Its files go in the current directory, and KUBECONFIG is set to its administrator's."""

    def __init__(self) -> None:
        if len(Path("/proc/net/route").read_text().splitlines()) > 1:
            raise SystemExit("this needs a network namespace with only loopback: run it through scripts/isolated")
        self.processes: list[Process] = []
        self.token = secrets.token_hex(16)

    def start(self, address: str = "127.0.0.1") -> None:
        """Real Pods reach it at `address`."""
        certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout api.key -out api.crt"
        addresses = f"IP:127.0.0.1,IP:10.0.0.1,IP:{address}"
        names = f"-subj /CN=api -addext subjectAltName={addresses} -addext basicConstraints=CA:FALSE"
        reconciler = "none" if address == "127.0.0.1" else "lease"
        subprocess.run(["openssl", *certificate.split(), *names.split()], check=True, capture_output=True)
        Path("tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.trust = ssl.create_default_context(cafile="api.crt")
        config = os.environ["KUBECONFIG"] = write_kubeconfig("admin", self.token)
        self.spawn("etcd", "--data-dir=etcd --heartbeat-interval=20 --election-timeout=200")
        # With no kubelet, a Node would stay tainted as not ready, and then be emptied.
        self.api_server = self.spawn(
            "kube-apiserver",
            f"""--etcd-servers=http://127.0.0.1:2379 --advertise-address={address}
            --kubelet-preferred-address-types=InternalIP
            --endpoint-reconciler-type={reconciler} --service-cluster-ip-range=10.0.0.0/24 --authorization-mode=RBAC
            --token-auth-file=tokens.csv --tls-cert-file=api.crt --tls-private-key-file=api.key
            --service-account-issuer=https://cluster.example.com --service-account-key-file=api.crt
            --service-account-signing-key-file=api.key --disable-admission-plugins=TaintNodesByCondition""",
        )
        eventually(self.is_ready)
        shared = f"--kubeconfig={config} --leader-elect=false --secure-port=0"
        self.spawn("kube-scheduler", shared)
        controllers = "daemonset,deployment,replicaset,disruption,garbagecollector,serviceaccount,podgc,resourcequota"
        controllers += ",endpointslice,root-ca-cert-publisher"
        self.spawn("kube-controller-manager", f"{shared} --controllers={controllers} --root-ca-file=api.crt")

    def spawn(self, program: str, flags: str) -> Process:
        self.processes.append(Process(program, [str(PROGRAMS / program), *flags.split()]))
        return self.processes[-1]

    def is_ready(self) -> bool:
        try:
            return self.send("GET", "/readyz") == b"ok"
        except OSError:
            return False

    def send(self, method: str, path: str, body: Json | None = None, token: str = "") -> bytes:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token or self.token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(URL + path, data, headers, method=method)
        with urllib.request.urlopen(request, timeout=30, context=self.trust) as answer:
            return bytes(answer.read())

    def call(self, method: str, path: str, body: Json | None = None, token: str = "") -> Json:
        return dict(json.loads(self.send(method, path, body, token)))

    def add_node(self, name: str, address: str, labels: dict[str, str]) -> None:
        room = {"cpu": "64", "memory": "256Gi", "pods": "110"}
        status = {
            "addresses": [{"type": "InternalIP", "address": address}],
            "conditions": [{"type": "Ready", "status": "True"}],
            "capacity": room,
            "allocatable": room,
        }
        self.call("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": status})

    def stop(self) -> None:
        for process in reversed(self.processes):
            process.kill()
