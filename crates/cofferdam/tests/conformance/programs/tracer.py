# Traces a child of its own. It turns that child's getppid into adjtimex(NULL), which the filter refuses and which does nothing.
import ctypes
import errno
import os
import signal
import sys

libc = ctypes.CDLL(None, use_errno=True)
libc.ptrace.argtypes = [ctypes.c_long] * 4
GETREGS, SETREGS, ATTACH, SYSCALL, CONTINUE, SEIZE = 12, 13, 16, 24, 7, 0x4206
GETPPID, ADJTIMEX, CALL_REGISTER = 110, 159, 15


def ptrace(request, pid, data=0):
    return "ok" if libc.ptrace(request, pid, 0, data) == 0 else errno.errorcode[ctypes.get_errno()]


reader, writer = os.pipe()
child = os.fork()
if child == 0:
    os.read(reader, 1)
    os._exit(ctypes.get_errno() if libc.syscall(GETPPID, ctypes.c_long(0)) == -1 else 0)
attached = ptrace(ATTACH, child)
print("child", attached, flush=True)
if attached != "ok":
    os.kill(child, signal.SIGKILL)
    sys.exit(1)
os.waitpid(child, 0)

if len(sys.argv) == 1:
    threads = [
        int(thread) for pid in os.listdir("/proc") if pid.isdigit() for thread in os.listdir(f"/proc/{pid}/task")
    ]
    print("others", *{ptrace(SEIZE, thread) for thread in threads if thread not in (child, os.getpid())})

os.write(writer, b"x")
registers = (ctypes.c_ulong * 27)()
while ptrace(SYSCALL, child) == "ok":
    status = os.waitpid(child, 0)[1]
    if os.WIFEXITED(status):
        print("changed call", errno.errorcode.get(os.WEXITSTATUS(status)))
        break
    ptrace(GETREGS, child, ctypes.addressof(registers))
    if registers[CALL_REGISTER] == GETPPID:
        registers[CALL_REGISTER] = ADJTIMEX
        ptrace(SETREGS, child, ctypes.addressof(registers))
else:
    print("changed call not traced")
    os.kill(child, signal.SIGKILL)
