"""E2B's code interpreter, over Jupyter kernels. It runs in the sandbox, and returns once a daemon listens."""

import contextlib
import errno
import json
import os
import queue
import select
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

Json = dict[str, Any]

PORT = 49999
SUDO = sys.argv[1]
KEEPALIVE_SECONDS = 20
# How long code may go on after an interrupt, before its kernel is restarted.
INTERRUPT_SECONDS = 10
ALIASES = {"js": "javascript", "ts": "typescript"}
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "text/latex": "latex",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}
# A listing of the contexts always has these, where the template has their kernels.
ALWAYS_LISTED = ("python", "javascript")
# Lists and dictionaries also come as `json`, data frames as `data`, and figures as `chart`. A saved image is shown.
PYTHON_SETUP = """
import contextlib, functools, importlib.util, json, sys
from IPython.core.formatters import BaseFormatter

def plain(value):
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return None

def columns(frame):
    table = json.loads(frame.to_json(orient="split", date_format="iso"))
    return {str(name): [row[index] for row in table["data"]] for index, name in enumerate(table["columns"])}

class Data(BaseFormatter):
    format_type, print_method, _return_type = "e2b/data", "_repr_e2b_data_", dict

class Chart(BaseFormatter):
    format_type = "e2b/chart"

    # Matplotlib's backend removes whatever is registered for its type.
    def __call__(self, value):
        if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
            with contextlib.suppress(Exception):
                from e2b_charts import chart_figure_to_dict
                return json.loads(json.dumps(chart_figure_to_dict(value), default=str))

if importlib.util.find_spec("PIL"):
    from IPython.display import display as show
    from PIL import Image, ImageShow

    @functools.wraps(Image.Image.save)
    def save(image, fp, *arguments, **options):
        save.__wrapped__(image, fp, *arguments, **options)
        if isinstance(fp, str):
            show(image)

    Image.Image.save = save
    ImageShow.register(ImageShow.IPythonViewer, 0)

display = get_ipython().display_formatter
display.formatters["e2b/chart"] = Chart(parent=display)
data = display.formatters["e2b/data"] = Data(parent=display)
for module in "pandas", "pandas.core.frame":
    data.for_type_by_name(module, "DataFrame", columns)
for kind in list, dict:
    display.formatters["application/json"].for_type(kind, plain)
get_ipython().run_line_magic("colors", "nocolor")
"""
# Deno has `require` only on request.
JAVASCRIPT_SETUP = 'globalThis.require ??= (await import("node:module")).createRequire(process.cwd() + "/"); undefined'


class Refusal(Exception):
    """Its arguments are a status and a message."""


def in_python(code: str) -> str:
    """The same code, which then leaves no name behind."""
    return f"exec({code!r}, {{'get_ipython': get_ipython}})"


SETUP = {"python": in_python(PYTHON_SETUP), "javascript": JAVASCRIPT_SETUP, "typescript": JAVASCRIPT_SETUP}


def overriding(language: str, variables: dict[str, str]) -> tuple[str, str]:
    """Code that sets the variables in a kernel, and code that puts back what they were."""
    if any(not name or "=" in name or "\0" in name + value for name, value in variables.items()):
        raise Refusal(400, "a variable needs a name without `=`, and can hold no zero byte")
    if language == "python":
        saving = f"get_ipython().e2b_saved = {{name: os.getenv(name) for name in {list(variables)}}}"
        return in_python(f"import os; {saving}; os.environ.update({variables!r})"), in_python(
            "import os\nfor name, value in get_ipython().e2b_saved.items():\n"
            " os.environ.pop(name, None) if value is None else os.environ.update({name: value})"
        )
    if language in ("javascript", "typescript"):
        return (
            f"globalThis.e2bSaved = {json.dumps(list(variables.items()))}.map(([name, value]) =>"
            " { const old = process.env[name]; process.env[name] = value; return [name, old] }); undefined",
            "for (const [name, old] of globalThis.e2bSaved)"
            " if (old === undefined) delete process.env[name]; else process.env[name] = old; undefined",
        )
    if language == "r":

        def text(value: str) -> str:
            return f"intToUtf8(c({', '.join(str(ord(letter)) for letter in value) or 'integer()'}))"

        names, values = (f"c({', '.join(map(text, texts))})" for texts in (variables, variables.values()))
        return (
            f"invisible({{ options(e2b.saved = Sys.getenv({names}, unset = NA, names = TRUE));"
            f" do.call(Sys.setenv, as.list(setNames({values}, {names}))) }})",
            "invisible(local({ old <- getOption('e2b.saved'); Sys.unsetenv(names(old)[is.na(old)]);"
            " if (!all(is.na(old))) do.call(Sys.setenv, as.list(old[!is.na(old)])) }))",
        )
    if language == "bash" and all(name.isidentifier() and name.isascii() for name in variables):
        # The kernel types into a terminal, where a control character would be a key, and a long line would be cut.
        def word(value: str) -> str:
            escaped = [f"\\x{byte:02x}" for byte in value.encode(errors="surrogateescape")]
            return "\\\n".join(f"$'{''.join(escaped[at : at + 200])}'" for at in range(0, len(escaped), 200))

        setting = "\n".join(f"export {name}={word(value)}" for name, value in variables.items())
        names = " ".join(variables)
        return (
            f"e2b_saved=$(declare -p {names} 2>/dev/null)\n{setting}",
            f'unset {names}; eval "$e2b_saved"; unset e2b_saved',
        )
    raise Refusal(400, f"{language} code cannot take these variables for one call; give them to the sandbox")


def installed_kernels() -> dict[str, str]:
    return {spec["spec"]["language"].lower(): name for name, spec in KernelSpecManager().get_all_specs().items()}


def kernel_for(language: str) -> str:
    kernels = installed_kernels()
    if language not in kernels:
        raise Refusal(400, f"the template has no Jupyter kernel for {language}, only for {', '.join(kernels)}")
    return str(kernels[language])


def translate(kind: str, content: Json) -> Json | None:
    """A kernel's message in E2B's words, if it has any."""
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind == "error":
        trace = "\n".join(content["traceback"])
        return {"type": "error", "name": content["ename"], "value": content["evalue"], "traceback": trace}
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    if kind not in ("execute_result", "display_data"):
        return None
    known = {FORMATS[mime]: value for mime, value in content["data"].items() if mime in FORMATS}
    extra = {mime: value for mime, value in content["data"].items() if mime not in FORMATS}
    text = known.get("text", "")
    # E2B gives a string without its quotes.
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        known["text"] = text[1:-1]
    return {"type": "result", "is_main_result": kind == "execute_result", "extra": extra or None, **known}


class RootKernelManager(KernelManager):
    """For a directory that only root can enter."""

    directory = "/"

    def format_kernel_cmd(self, extra_arguments: list[str] | None = None) -> list[str]:
        entering = [SUDO, "-E", "sh", "-c", 'cd "$0" && exec "$@"', self.directory]
        return entering + super().format_kernel_cmd(extra_arguments)


def needs_root(cwd: str) -> bool:
    if os.path.isdir(cwd) and os.access(cwd, os.X_OK):
        return False
    with contextlib.suppress(OSError):
        if subprocess.run([SUDO, "test", "-d", cwd], check=False).returncode == 0:
            return True
    raise Refusal(400, f"{cwd} is not a directory that the sandbox's user can enter")


class Context:
    """One kernel. It runs one piece of code at a time."""

    def __init__(self, language: str, cwd: str) -> None:
        self.needs_root = needs_root(cwd)
        self.facts = {"id": str(uuid.uuid4()), "language": language, "cwd": cwd}
        self.kernel, self.turn = kernel_for(language), threading.Lock()
        self.start()

    def start(self) -> None:
        self.manager, cwd = KernelManager(kernel_name=self.kernel), self.facts["cwd"]
        if self.needs_root:
            self.manager = RootKernelManager(kernel_name=self.kernel)
            self.manager.directory, cwd = cwd, "/"
        # Or the kernel would end with the thread of the request that started it.
        self.manager.start_kernel(cwd=cwd, independent=True)
        self.client = self.manager.client()
        self.client.start_channels(hb=False, stdin=False, control=False)
        self.client.wait_for_ready(timeout=300)
        self.quietly(SETUP.get(self.facts["language"], ""))

    def stop(self) -> None:
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def restart(self) -> None:
        self.stop()
        self.start()

    @contextlib.contextmanager
    def seized(self) -> Iterator[None]:
        """Takes the turn, and ends any code that has it."""
        if not self.turn.acquire(blocking=False):
            self.manager.signal_kernel(9)
            self.turn.acquire()
        try:
            yield
        finally:
            self.turn.release()

    def quietly(self, code: str) -> None:
        if code:
            self.client.execute(code, silent=True, store_history=False, stop_on_error=False)

    def execute(
        self, code: str, around: tuple[str, str], emit: Callable[[Json], None], is_wanted: Callable[[], bool]
    ) -> None:
        self.quietly(around[0])
        if not self.follow(self.client.execute(code, allow_stdin=False, stop_on_error=False), emit, is_wanted):
            cause = "the kernel ended, perhaps for lack of memory, and the context has lost its state"
            emit({"type": "error", "name": "KernelDied", "value": cause, "traceback": ""})
            self.restart()
        else:
            self.quietly(around[1])
        with contextlib.suppress(queue.Empty):
            while True:
                self.client.get_shell_msg(timeout=0)

    def follow(self, request: str, emit: Callable[[Json], None], is_wanted: Callable[[], bool]) -> bool:
        """Passes on the answers to a request. Returns whether the kernel can go on."""
        spoke, interrupted = time.monotonic(), None
        while interrupted is None or time.monotonic() < interrupted + INTERRUPT_SECONDS:
            if interrupted is None and not is_wanted():
                interrupted = time.monotonic()
                self.manager.interrupt_kernel()
            try:
                message = self.client.get_iopub_msg(timeout=0.1)
            except queue.Empty:
                if not self.manager.is_alive():
                    return False
                if time.monotonic() > spoke + KEEPALIVE_SECONDS:
                    emit({"type": "keepalive"})
                    spoke = time.monotonic()
                continue
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                return True
            if event := translate(message["msg_type"], message["content"]):
                emit(event)
        return False


contexts: dict[str, Context] = {}
# By language, the ids of the contexts for code that names none.
defaults: dict[str, str] = {}
starting = threading.Lock()


def create(language: str | None, cwd: str | None = None) -> Context:
    language = (language or "python").lower()
    context = Context(ALIASES.get(language, language), cwd or os.getcwd())
    contexts[context.facts["id"]] = context
    return context


def default(language: str | None) -> Context:
    language = (language or "python").lower()
    language = ALIASES.get(language, language)
    with starting:
        if defaults.get(language) not in contexts:
            defaults[language] = create(language).facts["id"]
        return contexts[defaults[language]]


def find(name: str) -> Context:
    if name not in contexts:
        raise Refusal(404, f"the context {name} was not found")
    return contexts[name]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, status: int, body: object) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def serve(self) -> None:
        try:
            self.route(json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}"))
        except Refusal as refusal:
            self.answer(refusal.args[0], {"code": refusal.args[0], "message": refusal.args[1]})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            self.answer(400, {"code": 400, "message": f"the request is not valid: {error!r}"})
        except (OSError, RuntimeError) as error:
            self.answer(500, {"code": 500, "message": f"the kernel did not start: {error}"})

    do_GET = do_POST = do_DELETE = serve

    def route(self, body: Json) -> None:
        first, name, rest = (*self.path.partition("?")[0].split("/", 3)[1:], "", "")[:3]
        route = self.command, first, bool(name), rest
        if route == ("POST", "execute", False, ""):
            self.execute(body)
        elif route == ("POST", "contexts", False, ""):
            self.answer(200, create(body.get("language"), body.get("cwd")).facts)
        elif route == ("GET", "contexts", False, ""):
            usual = [default(language) for language in ALWAYS_LISTED if language in installed_kernels()]
            rest_in_order = [context for context in list(contexts.values()) if context not in usual]
            self.answer(200, [context.facts for context in usual + rest_in_order])
        elif route == ("POST", "contexts", True, "restart"):
            with (context := find(name)).seized():
                context.restart()
            self.answer(200, None)
        elif route == ("DELETE", "contexts", True, ""):
            with (context := find(name)).seized():
                del contexts[name]
                context.stop()
            self.answer(200, None)
        elif route == ("GET", "health", False, ""):
            self.answer(200, "OK")
        else:
            raise Refusal(404, "the code interpreter has no such route")

    def execute(self, body: Json) -> None:
        code, variables = (
            str(body["code"]),
            {str(name): str(value) for name, value in (body.get("env_vars") or {}).items()},
        )
        context = find(body["context_id"]) if body.get("context_id") else default(body.get("language"))
        around = overriding(context.facts["language"], variables) if variables else ("", "")

        def send(chunk: bytes) -> None:
            with contextlib.suppress(OSError):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))

        def emit(event: Json) -> None:
            send(json.dumps(event).encode() + b"\n")

        def is_wanted() -> bool:
            # A client sends nothing more, unless it hangs up.
            return not select.select([self.connection], [], [], 0)[0]

        with context.turn:
            find(context.facts["id"])
            self.send_response(200)
            self.send_header("Content-Type", "application/x-ndjson")
            # The SDKs take a stream that just ends for a whole one. Without its last chunk, they raise.
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            if is_wanted():
                context.execute(code, around, emit, is_wanted)
                emit({"type": "end_of_execution"})
                send(b"")


def main() -> None:
    kernel_for("python")
    try:
        server = ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return
        raise
    if os.fork() == 0:
        os.setsid()
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        server.serve_forever()


main()
