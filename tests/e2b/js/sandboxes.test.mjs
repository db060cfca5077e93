// Tests the life cycle of a sandbox.

import assert from "node:assert/strict";
import test from "node:test";

import { AuthenticationError, NotFoundError, Sandbox } from "e2b";

import { createSandbox, eventually, stdoutOf } from "./fixtures.mjs";

async function listIds(options) {
  const [pages, ids] = [Sandbox.list(options), []];
  while (pages.hasNext) ids.push(...(await pages.nextItems()).map((info) => info.sandboxId));
  return ids.sort();
}

test("a sandbox is created, connected to and killed", async (context) => {
  const sandbox = await createSandbox(context, { envs: { WORD: "a b" }, metadata: { team: "é & ü=1" } });
  const info = await sandbox.getInfo();
  assert.deepEqual([info.state, info.metadata], ["running", { team: "é & ü=1" }]);
  const connected = await Sandbox.connect(sandbox.sandboxId);
  assert.equal(await stdoutOf(connected, 'echo "$WORD $(whoami)"'), "a b user\n");

  assert.deepEqual([await sandbox.kill(), await sandbox.kill()], [true, false]);
  assert.equal(await connected.isRunning(), false);
  await assert.rejects(Sandbox.connect(sandbox.sandboxId), NotFoundError);
});

test("a list is filtered by metadata and comes in pages", async (context) => {
  const create = (batch) => createSandbox(context, { metadata: { batch } });
  const [first, second] = await Promise.all(["a&b", "a&b", "a"].map(create));
  const ids = await listIds({ query: { metadata: { batch: "a&b" } }, limit: 1 });
  assert.deepEqual(ids, [first.sandboxId, second.sandboxId].sort());
});

test("another key does not find a sandbox, and an unknown key is refused", async (context) => {
  const { sandboxId } = await createSandbox(context);
  const apiKey = process.env.OTHER_KEY;
  assert.deepEqual(await listIds({ apiKey }), []);
  await assert.rejects(Sandbox.connect(sandboxId, { apiKey }), NotFoundError);
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${"0".repeat(40)}` }), AuthenticationError);
});

test("a new timeout replaces the old one, and ends the sandbox", async (context) => {
  const sandbox = await createSandbox(context, { timeoutMs: 300_000 });
  const before = (await sandbox.getInfo()).endAt;
  await sandbox.setTimeout(1_200_000);
  assert((await sandbox.getInfo()).endAt - before > 800_000);
  await sandbox.setTimeout(1000);
  await eventually(async () => !(await sandbox.isRunning()));
});

test("metrics report the memory in use", async (context) => {
  const sandbox = await createSandbox(context);
  const hold = `python3 -uc 'import time; data = b"x" * (64 << 20); print("holding"); time.sleep(600)'`;
  const command = await sandbox.commands.run(hold, { background: true });
  await eventually(() => command.stdout);
  await command.disconnect();
  const [metrics] = await sandbox.getMetrics();
  assert(64 << 20 < metrics.memUsed && metrics.memUsed < metrics.memTotal, JSON.stringify(metrics));
});

test("a paused sandbox resumes with its processes", async (context) => {
  const sandbox = await createSandbox(context);
  const command = await sandbox.commands.run("sleep 600", { background: true });
  await command.disconnect();
  assert.equal(await sandbox.pause(), true);
  assert.equal(await sandbox.isRunning(), false);
  assert.deepEqual(await listIds({ query: { state: ["paused"] } }), [sandbox.sandboxId]);
  await sandbox.connect();
  assert.equal(await stdoutOf(sandbox, `cat /proc/${command.pid}/comm`), "sleep\n");
});

test("a snapshot starts new sandboxes with the files that it saved", async (context) => {
  const sandbox = await createSandbox(context);
  await sandbox.files.write("note", "saved");
  const { snapshotId } = await sandbox.createSnapshot();
  await sandbox.files.write("note", "changed");
  const copy = await createSandbox(context, { template: snapshotId });
  assert.equal(await copy.files.read("note"), "saved");
  await copy.kill();
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);
  await assert.rejects(Sandbox.create(snapshotId), /not found|no template|does not exist/i);
});

test("a denied connection is explained in stderr", async (context) => {
  const sandbox = await createSandbox(context, { allowInternetAccess: false });
  const lookUp = `python3 -c 'import socket; socket.gethostbyname("denied.example.com")' 2>/dev/null`;
  await assert.rejects(sandbox.commands.run(lookUp), { stderr: /denied\.example\.com/ });
});
