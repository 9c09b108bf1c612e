"""Takes the one seccomp listener that a process can have, as WSL2 does, and executes its arguments."""

import ctypes
import os
import platform
import struct
import sys

libc = ctypes.CDLL(None)
allow_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
assert libc.prctl(38, 1, 0, 0, 0) == 0
seccomp = {"x86_64": 317, "aarch64": 277}[platform.machine()]
listener = libc.syscall(seccomp, 1, 8, struct.pack("HP", 1, ctypes.addressof(allow_all)))
os.set_inheritable(listener, True)
os.execvp(sys.argv[1], sys.argv[1:])
