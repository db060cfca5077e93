// What the JavaScript tests share. test_javascript.py starts the endpoint, and sets the SDK's variables.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { Sandbox } from "e2b";

/** Creates a sandbox that is killed when the test ends. */
export async function createSandbox(context, options = {}, kind = Sandbox) {
  const sandbox = await kind.create(options);
  context.after(() => sandbox.kill());
  return sandbox;
}

/** Runs a command that must succeed, and returns its stdout. */
export async function stdoutOf(sandbox, command, options) {
  return (await sandbox.commands.run(command, options)).stdout;
}

/** Polls `condition` until it gives a true value, and returns that value. */
export async function eventually(condition) {
  const deadline = Date.now() + 60_000;
  for (;;) {
    const value = await condition();
    if (value) return value;
    assert(Date.now() < deadline, `timed out waiting for ${condition}`);
    await sleep(20);
  }
}
