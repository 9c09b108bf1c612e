"""A git host, a Python index and an npm registry, over HTTPS on ADDRESS, until standard input closes.

Arguments: ADDRESS SITE FIXTURES. SITE gets ca.pem, and a line in `connections` for each one accepted.
"""

import http.server
import json
import os
import pathlib
import shutil
import ssl
import subprocess
import sys
import threading

address, site, fixtures = sys.argv[1], pathlib.Path(sys.argv[2]), pathlib.Path(sys.argv[3])
(site / "simple/six").mkdir(parents=True)
os.chdir(site)
pathlib.Path("connections").touch()
shutil.copy(fixtures / "six-1.16.0-py2.py3-none-any.whl", "simple/six")
shutil.copy(fixtures / "is-number-7.0.0.tgz", ".")
release = {"name": "is-number", "version": "7.0.0", "dist": {"tarball": "https://npm.test/is-number-7.0.0.tgz"}}
listing = {"name": "is-number", "dist-tags": {"latest": "7.0.0"}, "versions": {"7.0.0": release}}
pathlib.Path("is-number").write_text(json.dumps(listing))

SETUP = r"""
key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
openssl req -x509 $key -subj /CN=test-ca -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem
openssl req -x509 $key -subj /CN=mock -CA ca.pem -CAkey ca.key -keyout server.key -out server.pem \
    -addext basicConstraints=CA:false -addext subjectAltName=DNS:git.test,DNS:pypi.test,DNS:npm.test
git init -q hello.git
cd hello.git
printf '#include <stdio.h>\nint main(void) { return puts("hello from C") < 0; }\n' > hello.c
echo 'hello: hello.o' > Makefile
git add -A
git -c user.name=Test -c user.email=test@example.com commit -qm hello
"""
subprocess.run(["sh", "-ec", SETUP], check=True, capture_output=True)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("server.pem", "server.key")


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        return self.do_POST() if ".git/" in self.path else super().do_GET()

    def do_POST(self):
        path, _, query = self.path.partition("?")
        variables = {"GIT_PROJECT_ROOT": str(site), "GIT_HTTP_EXPORT_ALL": "1", "PATH_INFO": path}
        variables |= {"QUERY_STRING": query, "REQUEST_METHOD": self.command}
        variables |= {"CONTENT_TYPE": self.headers.get("Content-Type", "")}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = subprocess.check_output(["git", "http-backend"], input=body, env=os.environ | variables)
        head, _, content = reply.partition(b"\r\n\r\n")
        self.wfile.write(b"HTTP/1.0 200 OK\r\n%s\r\nContent-Length: %d\r\n\r\n%s" % (head, len(content), content))

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    def get_request(self):
        client, peer = self.socket.accept()
        with open("connections", "a") as connections:
            print(peer, file=connections)
        return context.wrap_socket(client, server_side=True), peer


threading.Thread(target=Server((address, 443), Handler).serve_forever, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()
