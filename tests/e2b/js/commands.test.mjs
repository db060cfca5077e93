// Tests commands in the foreground and in the background.

import assert from "node:assert/strict";
import test from "node:test";

import { CommandExitError, Sandbox, TimeoutError } from "e2b";

import { createSandbox, stdoutOf } from "./fixtures.mjs";

test("a command streams both outputs and reports its exit code", async (context) => {
  const sandbox = await createSandbox(context);
  const streamed = { stdout: "", stderr: "" };
  const running = sandbox.commands.run("echo héllo; echo oops >&2; exit 3", {
    onStdout: (text) => void (streamed.stdout += text),
    onStderr: (text) => void (streamed.stderr += text),
  });
  await assert.rejects(running, (error) => error instanceof CommandExitError && error.exitCode === 3);
  assert.deepEqual(streamed, { stdout: "héllo\n", stderr: "oops\n" });
});

test("a command takes a user, a folder and variables", async (context) => {
  const sandbox = await createSandbox(context);
  const options = { user: "root", cwd: "/tmp", envs: { WORD: "$(not run)" } };
  assert.equal(await stdoutOf(sandbox, 'echo "$(id -u) $PWD $WORD"', options), "0 /tmp $(not run)\n");
});

test("a large output arrives whole", async (context) => {
  const sandbox = await createSandbox(context);
  const expected = Array.from({ length: 200_000 }, (_, index) => `${index + 1}\n`).join("");
  assert((await stdoutOf(sandbox, "seq 200000")) === expected);
});

test("a command that outlasts its timeout is a timeout error", async (context) => {
  const sandbox = await createSandbox(context);
  await assert.rejects(sandbox.commands.run("sleep 600", { timeoutMs: 500 }), TimeoutError);
});

test("a background command is listed and killed by its pid", async (context) => {
  const sandbox = await createSandbox(context);
  const command = await sandbox.commands.run("sleep 600", { background: true });
  const [listed, ...others] = await sandbox.commands.list();
  assert.deepEqual([listed.pid, listed.args.at(-1), others], [command.pid, "sleep 600", []]);
  assert.equal(await sandbox.commands.kill(command.pid), true);
  await assert.rejects(command.wait(), CommandExitError);
  assert.deepEqual([await sandbox.commands.list(), await sandbox.commands.kill(command.pid)], [[], false]);
});

test("another client reconnects to a command and writes its stdin", async (context) => {
  const sandbox = await createSandbox(context);
  const started = await sandbox.commands.run("tr a-z A-Z", { background: true, stdin: true });
  await started.disconnect();
  const { commands } = await Sandbox.connect(sandbox.sandboxId);
  const command = await commands.connect(started.pid);
  await commands.sendStdin(command.pid, "one ");
  await commands.sendStdin(command.pid, "two");
  await commands.closeStdin(command.pid);
  assert.equal((await command.wait()).stdout, "ONE TWO");
});
