// Tests the code interpreter, on the Jupyter kernel of the image `host`.

import assert from "node:assert/strict";
import test from "node:test";

import { Sandbox } from "@e2b/code-interpreter";

import { createSandbox } from "./fixtures.mjs";

test("the code interpreter", async (context) => {
  const sandbox = await createSandbox(context, {}, Sandbox);

  await context.test("keeps state between calls, and streams output", async () => {
    await sandbox.runCode("number = 41");
    const lines = [];
    const onStdout = ({ line }) => void lines.push(line);
    const execution = await sandbox.runCode("print('adding'); number + 1", { onStdout });
    assert.deepEqual([execution.text, lines.join("")], ["42", "adding\n"]);
  });

  await context.test("reports an error with its traceback", async () => {
    const { error } = await sandbox.runCode("def divide():\n    return 1 / 0\ndivide()");
    assert.deepEqual([error.name, error.value], ["ZeroDivisionError", "division by zero"]);
    assert.match(error.traceback, /divide/);
  });

  await context.test("keeps contexts apart", async () => {
    await sandbox.runCode("private = 1");
    const other = await sandbox.createCodeContext({ cwd: "/tmp" });
    const execution = await sandbox.runCode("import os; print(os.getcwd()); private", { context: other });
    assert.deepEqual([execution.logs.stdout.join(""), execution.error.name], ["/tmp\n", "NameError"]);
    await sandbox.removeCodeContext(other);
    assert(!(await sandbox.listCodeContexts()).some(({ id }) => id === other.id));
  });

  await context.test("returns a chart as PNG and a table as HTML", async () => {
    const chart = await sandbox.runCode("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()");
    assert.equal(Buffer.from(chart.results[0].png, "base64").toString("latin1", 1, 4), "PNG");
    const table = await sandbox.runCode("import pandas; pandas.DataFrame({'price': [17]})");
    assert.match(table.results[0].html, /<th>price<\/th>[^]*<td>17<\/td>/);
  });
});
