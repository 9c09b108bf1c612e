"""Usage: mcp_cases.py CASE TIER-FLAGS..."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

CASE, *TIER = sys.argv[1:]


def cofferdam(*words):
    return subprocess.run([os.environ["CD"], *words], text=True, capture_output=True).stdout


@contextlib.asynccontextmanager
async def agent(*flags):
    server = StdioServerParameters(command=os.environ["CD"], args=["mcp", *flags], env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        greeting = await session.initialize()

        async def use(tool, fails=False, **arguments):
            result = await session.call_tool(tool, arguments)
            assert bool(result.is_error) == fails, result
            return result.content[0].text

        use.tools = {tool.name: tool for tool in (await session.list_tools()).tools}
        use.instructions = greeting.instructions
        yield use


async def an_agent_works_and_undoes():
    Path("old").write_text("old\n")
    async with agent(*TIER, "--name", "box") as use:
        assert use.tools["run_command"].input_schema["required"] == ["command"]
        assert "cofferdam apply box" in use.instructions
        await use("write_file", path="a dir/né w", content="kept\n")
        await use("snapshot", name="good")
        assert await use("run_command", command="cat; rm old", stdin="typed") == "exit status 0\n--- stdout\ntyped"
        assert "-old" in await use("diff")
        await use("rollback", name=await use("list_snapshots"))
        assert await use("read_file", path="old") == "old\n" and "+kept" in await use("diff")
        assert not Path("a dir").exists()
    deadline = time.monotonic() + 60
    while "stopped" not in cofferdam("ls"):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    cofferdam("apply", "box")
    assert Path("a dir/né w").read_text() == "kept\n" and Path("old").exists()


async def an_agent_cannot_widen_its_policy():
    async with agent("--name", "box", "--on-alert", "freeze") as use:
        assert set(use.tools) == {
            "run_command",
            "read_file",
            "write_file",
            "snapshot",
            "list_snapshots",
            "rollback",
            "diff",
        }
        refusal = await use("run_command", True, command="curl -fsS https://closed.test")
        assert "blocked closed.test:443: no rule allows this host" in refusal, refusal
        assert "unknown field `allow`" in await use("run_command", True, command="true", allow=["closed.test"])
        assert "canary" not in await use("read_file", True, path="../outside")
        assert "Read-only" in await use("write_file", True, path="/usr/planted", content="")
        assert "timed out" in await use("run_command", True, command="sleep 600", timeout_seconds=1)

        long = await use("run_command", command=r"printf '\033[2J'; seq 300000")
        assert len(long) < 34_000 and long.endswith("300000\n") and "left out" in long and "\033" not in long
        assert "was dropped" in await use("run_command", command="head -c 9000000 /dev/zero")
        await use("write_file", path="~/t", content="home")
        assert (await use("run_command", command="cat $HOME/t")).endswith("home")
        await use("write_file", path="/tmp/big", content="x" + "é" * 20_000)
        start = await use("read_file", path="/tmp/big")
        assert start.endswith("é\n[there is more from offset 32767]")
        assert start.count("é") + len(await use("read_file", path="/tmp/big", offset=32767)) == 20_000
        assert "not UTF-8" in await use("read_file", True, path="/bin/sh")

        # What the agent's own diff has shown is not reviewed.
        await use("write_file", path="note", content="read\n")
        assert "+read" in cofferdam("diff", "box")
        await use("write_file", path="note", content="unread\n")
        assert "+unread" in await use("diff")
        cofferdam("apply", "box")
        assert Path("note").read_text() == "read\n"

        await use("snapshot", name="calm")
        await use("run_command", command="(sleep 0.1; cat /home/ci-deploy/.env) >/dev/null 2>&1 &")
        while "frozen" not in cofferdam("ls"):
            time.sleep(0.05)
        assert "frozen" in await use("rollback", True, name="calm")
        cofferdam("stop", "box")
        assert "stopped" in await use("rollback", True, name="calm")
    cofferdam("rm", "box")

    async with agent("--workspace-mode", "write") as use:
        assert "--workspace-mode review" in await use("snapshot", True, name="no")
    assert cofferdam("ls", "-q") == ""
    cofferdam("create", "--name", "own")
    async with agent("--sandbox", "own") as use:
        await use("write_file", path="/tmp/mark", content="mark")
    assert cofferdam("exec", "own", "cat", "/tmp/mark") == "mark"


asyncio.run(globals()[CASE]())
