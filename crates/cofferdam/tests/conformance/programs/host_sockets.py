"""Listens in the workspace, and has the command in its arguments, if any, run the half of this file that connects."""

import errno
import os
import socket
import subprocess
import sys
import threading
import time


def listen(address, family=socket.AF_UNIX, backlog=9):
    listener = socket.socket(family)
    listener.bind(address)
    listener.listen(backlog)
    return listener


def attempt(name, address, family=socket.AF_UNIX):
    code = socket.socket(family).connect_ex(address)
    print(name, errno.errorcode.get(code, "ok"), flush=True)


def connect():
    open("started", "w").close()
    while not os.path.exists("late"):
        time.sleep(0.01)
    os.symlink("early", "link")
    for name in ["early", "late", "link"]:
        attempt(name, name)
    attempt("read", "../read/socket")
    try:
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"x", "datagram")
        print("datagram ok")
    except OSError:
        print("datagram refused")

    private = f"/tmp/own{os.getpid()}"
    kept = [listen("own"), listen(private), listen("\0" + private), listen(("127.0.0.1", 0), socket.AF_INET)]
    os.utime("own", (1, 1))
    for name, address in [("own", "own"), ("own in /tmp", private), ("abstract", "\0" + private)]:
        attempt(name, address)
    os.remove(private)
    port = kept[-1].getsockname()
    attempt("tcp", port, socket.AF_INET)
    kept.pop().close()
    attempt("closed", port, socket.AF_INET)

    full = listen("full", backlog=0)
    socket.socket(socket.AF_UNIX).connect("full")
    threading.Timer(0.2, lambda: (os.mkdir("meanwhile"), full.accept())).start()
    attempt("full backlog", "full")


def serve():
    kept = [listen("early"), listen("../read/socket"), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)]
    kept[-1].bind(os.path.abspath("datagram"))
    child = subprocess.Popen([*sys.argv[1:], "python3", __file__, "connect"])
    while not os.path.exists("started") and child.poll() is None:
        time.sleep(0.01)
    kept.append(listen("pending"))
    os.rename("pending", "late")
    status = child.wait()
    subprocess.run("rm -r ./* ../read/socket", shell=True, check=True)
    sys.exit(status)


connect() if sys.argv[1:] == ["connect"] else serve()
