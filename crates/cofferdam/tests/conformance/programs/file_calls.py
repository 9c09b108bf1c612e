"""Makes each call that the gate takes, in the current directory, and prints what came of it."""

import ctypes
import errno
import fcntl
import mmap
import os
import socket
import stat

libc = ctypes.CDLL(None, use_errno=True)
os.umask(0o027)


def swap(a, b):
    if libc.renameat2(-100, a.encode(), -100, b.encode(), 2):
        raise OSError(ctypes.get_errno(), "")


def listen(path):
    server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    server.bind(path)
    server.listen()
    client.connect(path)


def name_a_temporary_file():
    file = os.open("d", os.O_TMPFILE | os.O_WRONLY, 0o666)
    os.write(file, b"nameless")
    os.link(f"/proc/self/fd/{file}", "d/named", src_dir_fd=top, follow_symlinks=True)


def write_through_a_map():
    with open("f", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:1] = b"M"


def flags_of(flags):
    file = libc.open(b"f", flags)
    return fcntl.fcntl(file, fcntl.F_GETFD), fcntl.fcntl(file, fcntl.F_GETFL) & ~os.O_NOFOLLOW


def undumpable():
    libc.prctl(4, 0)
    os.mkdir("shy", dir_fd=top)


top = os.open(".", os.O_RDONLY)
CALLS = """
open("f", "x").write("content")
open("f", "x")
open("missing/f", "w")
open("f/", "w")
open("new/", "w")
os.mkdir("d/")
os.mkdir("d")
os.mkdir("d/.")
os.mkdir("f/x")
os.mkdir("x" * 300)
os.open("d", os.O_WRONLY)
os.symlink("nowhere", "l")
os.symlink("nowhere", "l")
os.open("l", os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW)
open("l", "x")
open("l", "w").write("through")
os.symlink("loop", "loop")
open("loop", "w")
os.link("f", "d/hard")
os.link("f", "d/hard")
os.link("d", "e")
os.link("l", "l2", follow_symlinks=False)
open("d/hard", "a").write("+")
write_through_a_map()
name_a_temporary_file()
flags_of(os.O_WRONLY | os.O_APPEND)
flags_of(os.O_RDWR | os.O_CLOEXEC | os.O_NONBLOCK)
os.truncate("nowhere", 3)
os.truncate("d", 0)
os.mkfifo("pipe")
os.open("pipe", os.O_WRONLY | os.O_NONBLOCK)
listen("d/socket")
listen("d/socket")
os.chmod("d", 0o700)
os.fchmod(os.open("nowhere", os.O_RDONLY), 0o604)
os.chown("f", os.getuid(), -1)
os.lchown("l", -1, os.getgid())
os.utime("f", (1, 2.5)), os.stat("f").st_mtime
os.utime("l", ns=(3, 4), follow_symlinks=False), os.lstat("l").st_mtime_ns
os.utime(os.open("d", os.O_RDONLY), (5, 6)), os.stat("d").st_mtime
os.setxattr("f", "user.a", b"b"), os.getxattr("f", "user.a")
os.removexattr("f", "user.a"), os.listxattr("f")
os.access("f", os.W_OK), os.access(".", os.W_OK | os.X_OK), os.access("none", os.W_OK), os.access("f", os.W_OK | os.X_OK)
os.rename("f", "d")
os.rename("d", "f")
os.rename("d", "d/e")
os.rename("f/", "g")
os.rename("none", "g")
os.rename("d/", "e/")
swap("e", "f")
os.rename("hard", "moved", src_dir_fd=os.open("f", os.O_RDONLY), dst_dir_fd=top)
os.rmdir("f")
os.rmdir("e")
os.rmdir("f/.")
os.unlink("f")
os.unlink("e/")
os.unlink("l2")
os.unlink("none")
undumpable()
"""
for call in CALLS.strip().splitlines():
    try:
        print(call, eval(call))
    except OSError as error:
        print(call, errno.errorcode[error.errno])
for above, directories, files in sorted(os.walk(".")):
    for path in sorted(os.path.join(above, name) for name in directories + files):
        found = os.lstat(path)
        print(path, stat.filemode(found.st_mode), stat.S_ISREG(found.st_mode) and (found.st_nlink, open(path).read()))
