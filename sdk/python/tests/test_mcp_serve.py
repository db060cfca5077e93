"""Tests of `sandboxd mcp serve`, through the official MCP client."""

import asyncio
import base64
import re
import signal
import subprocess
from contextlib import asynccontextmanager

import anyio
import mcp
import pytest

import sandboxd
from harness import SANDBOXD, SLOWDOWN, eventually
from sandboxd import v1


@asynccontextmanager
async def serve(daemon, *flags, **options):
    server = mcp.StdioServerParameters(command=SANDBOXD, args=["mcp", "serve", *flags], env=daemon.env)
    async with mcp.Client(server, **options) as client:
        yield client
    eventually(lambda: not daemon.run_ids())


async def call(client, tool, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result
    return result.content[0].text


@pytest.mark.parametrize(("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_a_program_is_written_run_and_read_back(daemon, mode, revision):
    program = "open('answer', 'w').write(str(6 * 7))\nprint('héllo')\n"
    async with serve(daemon, mode=mode) as client:
        assert client.protocol_version == revision and "no network" in client.instructions
        tools = (await client.list_tools()).tools
        assert {tool.name for tool in tools} == {
            "run_command",
            "run_code",
            "read_output",
            "read_file",
            "edit_file",
            "write_file",
            "list_files",
        }
        assert all(
            tool.description
            and all("description" in part for part in tool.input_schema["properties"].values())
            for tool in tools
        )
        await call(client, "write_file", path="app/main.py", content=program)
        await call(client, "run_command", command="cd app")
        assert (
            await call(client, "run_command", command="python3 main.py")
            == "héllo\n[The command exited with status 0.]\n"
        )
        assert await call(client, "read_file", path="app/main.py") == program
        assert await call(client, "read_file", path="app/answer") == "42"
        assert await call(client, "list_files") == "app/\n"
        assert "absent" in await call(client, "read_file", fails=True, path="absent")
        await call(client, "run_command", command="export PATH=/nowhere")
        assert "status 3" in await call(client, "run_command", fails=True, command="exit 3")


async def test_long_output_files_and_listings_come_in_pages_that_add_up(daemon):
    async def read_remaining_pages(tool, offset, **arguments):
        page, note = (await call(client, tool, offset=offset, **arguments)).split("\n", 1)
        more = re.search(r"offset (\d+)", note)
        return page + (await read_remaining_pages(tool, int(more[1]), **arguments) if more else "")

    whole = "".join(f"{number}€" for number in range(1, 1001))
    async with serve(daemon, "--page-size=1K") as client:
        head, note, tail, _ = (
            await call(client, "run_command", command="printf '%s€' $(seq 1000) | tee file")
        ).splitlines()
        assert whole.startswith(head) and whole.endswith(tail) and f"of {len(whole.encode())} bytes" in note
        call_id, offset = re.search(r'call_id "(.*)" and offset (\d+)', note).groups()
        assert head + await read_remaining_pages("read_output", int(offset), call_id=call_id) == whole
        assert await read_remaining_pages("read_file", 0, path="file") == whole

        await call(client, "run_command", command="mkdir d; cd d; touch $(seq 10 29) 'a\nb'")
        *first, note = (await call(client, "list_files", path="d")).splitlines()
        rest = await call(client, "list_files", path="d", page_token=note.split('"')[1])
        assert [line.split()[0] for line in first + rest.splitlines()] == [*map(str, range(10, 30)), "a\\nb"]


async def test_code_keeps_its_variables_and_returns_charts_as_images(daemon):
    async with serve(daemon, "--page-size=1K") as client:
        assert "printed nothing" in await call(client, "run_code", code="x = 6")
        assert await call(client, "run_code", code="print('a', end=''); x * 7") == "a\n42\n"
        assert "ZeroDivisionError" in await call(client, "run_code", fails=True, code="x / 0")
        long = await call(client, "run_code", code="print('start', '€' * 5000, 'end')")
        assert re.fullmatch(r"start €+\n\[\d+ bytes are left out.*\]\n€+ end\n", long)

        plot = "import matplotlib.pyplot as plt; plt.plot([1, x]); plt.show()"
        _, image = (await client.call_tool("run_code", {"code": plot})).content
        assert image.mime_type == "image/png" and base64.b64decode(image.data).startswith(b"\x89PNG")


async def test_an_edit_changes_only_its_text_even_beside_other_edits(daemon):
    async with serve(daemon) as client:
        make = r"printf '\357\273\277a\r\nb\r\nc\r\nc\r\nd\351\r\n' >file; chmod 750 file"
        await call(client, "run_command", command=make)
        await asyncio.gather(
            call(client, "edit_file", path="file", old_text="a\nb", new_text="x\ny\nz"),
            call(client, "edit_file", path="file", old_text="d", new_text="e"),
        )
        for old_text, problem in [("c", "on lines 4 and 5"), ("absent", "does not contain"), ("", "empty")]:
            assert problem in await call(
                client, "edit_file", fails=True, path="file", old_text=old_text, new_text=""
            )
        # Only bash has this syntax.
        check = r"cmp file <(printf '\357\273\277x\r\ny\r\nz\r\nc\r\nc\r\ne\351\r\n') && stat -c %a file"
        assert (await call(client, "run_command", command=check)).startswith("750\n")


async def test_lines_are_read_by_their_numbers_and_a_binary_file_is_refused(daemon):
    async with serve(daemon, "--page-size=1K") as client:
        await call(client, "run_command", command="seq 100000 >file")
        for lines, ending in [
            ({"end_line": 2}, "1\n2\n[Lines 1 to 2]\n"),
            ({"start_line": 99999}, "99999\n100000\n[Lines 99999 to 100000, which is the end]\n"),
            ({"start_line": 1000}, "\n1203\n[Lines 1000 to 1203. To read on: start_line 1204]\n"),
            ({"start_line": 100001}, "[The file ends before line 100001]\n"),
        ]:
            text = await call(client, "read_file", path="file", **lines)
            assert text == ending or (text.startswith("1000\n") and text.endswith(ending))
        for lines in [{}, {"start_line": 2}]:
            assert "binary" in await call(client, "read_file", fails=True, path="/bin/sh", **lines)


async def test_output_that_the_run_did_not_keep_is_named_as_such(start_daemon):
    async with serve(start_daemon("profiles.default.output = '2K'"), "--page-size=1K") as client:
        call_id = (await call(client, "run_command", command="seq 100000")).split('"')[1]
        page = await call(client, "read_output", call_id=call_id, offset=1024)
        assert page.startswith("[Bytes 1024 to 587871 were not kept") and "\n100000\n" in page


async def test_the_model_cannot_widen_what_the_operator_chose(start_daemon):
    async with serve(start_daemon("profiles.default.max.timeout = 600"), "--env=A=b") as client:
        assert (await call(client, "run_command", command="echo $A $USER", timeout_seconds=600)).startswith(
            "b sandbox"
        )
        assert "at most 600" in await call(
            client, "run_command", fails=True, command="true", timeout_seconds=601
        )
        assert "unknown field" in await call(client, "run_command", fails=True, command="id", user="root")
        await call(client, "write_file", fails=True, path="/etc/passwd", content="")
        assert "denied" in await call(client, "run_command", fails=True, command="getent hosts example.com")


async def test_a_canceled_request_kills_its_command_and_the_run_outlasts_its_ttl_and_a_restart(daemon):
    ttl = 9 * SLOWDOWN
    async with serve(daemon, f"--ttl={ttl}") as client:
        with sandboxd.Client() as observer:
            run = observer.get_run(*daemon.run_ids())
            async with anyio.create_task_group() as group:
                group.start_soon(client.call_tool, "run_command", {"command": "sleep 600"})
                await asyncio.to_thread(eventually, run.list_calls)
                group.cancel_scope.cancel()
            await asyncio.to_thread(
                eventually, lambda: run.list_calls()[0].result.ending == v1.ENDING_CANCELED
            )
        daemon.restart()
        await call(client, "run_command", command=f"sleep {ttl}")


def test_a_signal_or_an_early_end_of_input_leaves_no_run_and_a_refusal_is_125(daemon):
    with subprocess.Popen([SANDBOXD, "mcp", "serve"], env=daemon.env, stdin=subprocess.PIPE) as server:
        eventually(daemon.run_ids)
        server.send_signal(signal.SIGTERM)
        assert (server.wait(), daemon.run_ids()) == (143, [])
    assert (daemon.cli("mcp", "serve").stdout, daemon.run_ids()) == ("", [])
    refused = daemon.cli("mcp", "serve", "--profile=absent", check=False)
    assert refused.returncode == 125 and "--profile" in refused.stderr


def test_the_server_ends_when_its_run_has_gone(daemon):
    with subprocess.Popen(
        [SANDBOXD, "mcp", "serve", f"--ttl={6 * SLOWDOWN}"], env=daemon.env, stdin=subprocess.PIPE
    ) as server:
        daemon.cli("rm", *eventually(daemon.run_ids))
        assert server.wait() == 125
