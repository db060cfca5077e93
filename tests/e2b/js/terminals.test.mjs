// Tests interactive terminals.

import assert from "node:assert/strict";
import test from "node:test";

import { CommandExitError } from "e2b";

import { createSandbox, eventually } from "./fixtures.mjs";

function recorder() {
  const screen = { text: "", onData: (data) => void (screen.text += Buffer.from(data)) };
  return screen;
}

test("a terminal takes input, is resized and reports its exit code", async (context) => {
  const { pty } = await createSandbox(context);
  const screen = recorder();
  const terminal = await pty.create({ cols: 80, rows: 24, onData: screen.onData });
  await pty.sendInput(terminal.pid, Buffer.from("stty size\n"));
  await eventually(() => screen.text.includes("24 80"));
  await pty.resize(terminal.pid, { cols: 132, rows: 50 });
  await pty.sendInput(terminal.pid, Buffer.from("stty size; exit 7\n"));
  await assert.rejects(terminal.wait(), { exitCode: 7 });
  assert.match(screen.text, /50 132/);
});

test("a terminal keeps its state for a client that reconnects, until it is killed", async (context) => {
  const { pty } = await createSandbox(context);
  const first = await pty.create({ cols: 80, rows: 24, envs: { BASE: "40" }, onData() {} });
  await pty.sendInput(first.pid, Buffer.from("extra=2\n"));
  await first.disconnect();

  const screen = recorder();
  const second = await pty.connect(first.pid, { onData: screen.onData });
  await pty.sendInput(first.pid, Buffer.from("echo sum=$((BASE + extra))\n"));
  await eventually(() => screen.text.includes("sum=42"));
  assert.equal(await pty.kill(first.pid), true);
  await assert.rejects(second.wait(), CommandExitError);
});
