"""Servers and their clients, all inside one sandbox."""

import http.server
import socket
import threading
import urllib.request

server = http.server.HTTPServer(("", 80), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
for host in ("localhost", "127.0.0.1"):
    print(urllib.request.urlopen(f"http://{host}/").status)

for path in ("/tmp/socket", "\0abstract"):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    client = socket.socket(socket.AF_UNIX)
    client.connect(path)
    client.send(b"unix")
    print(listener.accept()[0].recv(4).decode())
