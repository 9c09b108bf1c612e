"""Makes layers and images, pushes them to a registry, and stands in front of one as a token server."""

import gzip
import hashlib
import http.server
import io
import json
import os
import platform
import tarfile
import threading
import time
import urllib.request

HOST = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
OCI = "application/vnd.oci.image."
LOGIN = "Basic dXNlcjpzZWNyZXQ="  # user:secret
BLOBS = {}


def entry(name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    for key, value in {"size": len(content), "mtime": 1000, "uid": 7, "gid": 7, **fields}.items():
        setattr(info, key, value)
    return info, content


def directory(name, **fields):
    return entry(name, type=tarfile.DIRTYPE, **fields)


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=target)


def link(name, target, **fields):
    return entry(name, type=tarfile.LNKTYPE, linkname=target, **fields)


def tar(*entries, form=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=form) as archive:
        for info, content in entries:
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def write(path, content):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(content)


def digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def blob(kind, content):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    BLOBS[digest(content)] = (kind, content)
    return {"mediaType": OCI + kind, "digest": digest(content), "size": len(content)}


def document(kind, **fields):
    return blob(kind, {"schemaVersion": 2, "mediaType": OCI + kind, **fields})


def configuration(layers, architecture=HOST):
    process = {"Env": ["A=1", "broken"], "User": "app", "WorkingDir": "/srv"}
    rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
    content = {"os": "linux", "architecture": architecture, "config": process, "rootfs": rootfs}
    return blob("config.v1+json", content)


def image(layers, architecture=HOST):
    packed = [blob("layer.v1.tar+gzip", gzip.compress(layer, mtime=0)) for layer in layers]
    manifest = document("manifest.v1+json", config=configuration(layers, architecture), layers=packed)
    return {**manifest, "platform": {"os": "linux", "architecture": architecture}}


def sample(word="host"):
    lower = tar(entry("gone"), entry("opaque/old"), entry("which", b"lower"))
    return [lower, tar(entry(".wh.gone"), entry("opaque/.wh..wh..opq"), entry("which", word.encode()))]


def two_platforms():
    return document("index.v1+json", manifests=[image(sample("other"), "s390x"), image(sample())])


def layout(path, top):
    write(f"{path}/oci-layout", b'{"imageLayoutVersion": "1.0.0"}')
    write(f"{path}/index.json", json.dumps({"schemaVersion": 2, "manifests": [top]}).encode())
    for name, (_, content) in BLOBS.items():
        write(f"{path}/blobs/sha256/{name[7:]}", content)


def saved(path, layers):
    config = configuration(layers)["digest"]
    write(f"{path}/{config[7:]}.json", BLOBS[config][1])
    names = [f"{index}/layer.tar" for index in range(len(layers))]
    for name, layer in zip(names, layers):
        write(f"{path}/{name}", layer)
    images = [{"Config": f"{config[7:]}.json", "Layers": names}]
    write(f"{path}/manifest.json", json.dumps(images).encode())


def push(origin, top):
    """Pushes every blob so far, and tags `top` as app:latest."""

    def send(method, url, content=b"", kind="application/octet-stream"):
        headers = {"Authorization": LOGIN, "Content-Type": kind}
        return urllib.request.urlopen(urllib.request.Request(url, content, headers, method=method))

    for name, (kind, content) in BLOBS.items():
        if kind.startswith(("manifest", "index")):
            tag = "latest" if name == top["digest"] else name
            send("PUT", f"{origin}/v2/app/manifests/{tag}", content, OCI + kind)
        else:
            upload = send("POST", f"{origin}/v2/app/blobs/uploads/").headers["Location"]
            send("PUT", f"{upload}&digest={name}", content)


class Relay(http.server.BaseHTTPRequestHandler):
    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for header in [("Content-Length", len(body)), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def challenge(self, text):
        self.answer(401, headers=[("WWW-Authenticate", text)])

    def fetch(self, registry):
        request = urllib.request.Request(registry + self.path, headers={"Accept": self.headers["Accept"]})
        return urllib.request.urlopen(request).read()

    def relay(self, registry):
        self.answer(200, self.fetch(registry))


def listen(address, handler):
    for port in (5002, 5001):
        server = http.server.ThreadingHTTPServer((address, port), handler)
        threading.Thread(target=server.serve_forever).start()


def token_front(address, registry):
    """On port 5001, demands a token, and redirects blobs to port 5002, which refuses any credential."""

    class Handler(Relay):
        def do_GET(self):
            given = self.headers["Authorization"]
            if self.server.server_port == 5002:
                self.answer(403) if given else self.relay(registry)
            elif self.path == "/token?scope=repository%3Aapp%3Apull&service=front":
                self.answer(200, b'{"token": "granted"}') if given == LOGIN else self.answer(401)
            elif given != "Bearer granted":
                self.challenge(f'Bearer realm="http://{address}:5001/token",service="front"')
            elif "/blobs/" in self.path:
                self.answer(307, headers=[("Location", f"http://{address}:5002{self.path}")])
            else:
                self.relay(registry)

    listen(address, Handler)


def unruly_front(address, registry, manner):
    """On port 5001, relays to the registry in that manner, and writes each request for a layer to `asked`."""
    asked = []
    together = threading.Barrier(2, timeout=20)

    class Handler(Relay):
        def do_GET(self):
            given, port = self.headers["Authorization"], self.server.server_port
            if self.path == "/v2/" or "/manifests/" in self.path and manner != "identity":
                return self.relay(registry)
            if manner == "identity" and given != "Bearer granted":
                return self.challenge(f'Bearer realm="http://{address}:5001/token"')
            if manner == "elsewhere" and port == 5001:
                return self.answer(307, headers=[("Location", f"http://{address}:5002{self.path}")])
            if manner == "elsewhere" and given != LOGIN:
                return self.challenge('Basic realm="other"')
            body = self.fetch(registry)
            if not body.startswith(b"\x1f\x8b"):
                return self.answer(200, body)
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            tries = asked.count(self.path)
            asked.append(self.path)
            with open("asked", "a") as file:
                print(self.path[-64:], start, time.time(), file=file)
            if manner == "together":
                together.wait()
            if manner == "busy" and tries < 2:
                return self.answer([429, 503][tries], headers=[("Retry-After", 2 - 2 * tries)])
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", len(body) - start)
            self.end_headers()
            self.wfile.write(body[start : start + 60] if manner == "broken" else body[start:])

        def do_POST(self):
            form = self.rfile.read(int(self.headers["Content-Length"]))
            is_good = b"grant_type=refresh_token&refresh_token=refresh&" in form
            self.answer(200, b'{"access_token": "granted"}') if is_good else self.answer(401)

    listen(address, Handler)
