// Uses each part of E2B's JavaScript SDK once.

import assert from "node:assert/strict";
import { CommandExitError, Sandbox, TimeoutError } from "e2b";

const sandbox = await Sandbox.create("box", { metadata: { user: "a&b=c" }, timeoutMs: 600_000 });
const { commands, files, pty } = sandbox;
assert.equal((await commands.run("echo $A", { envs: { A: "é" } })).stdout, "é\n");
await assert.rejects(commands.run("echo no >&2; exit 3"), (e) => e instanceof CommandExitError && e.exitCode === 3);
await assert.rejects(commands.run("sleep 60", { timeoutMs: 500 }), TimeoutError);

const changes = [];
const watch = await files.watchDir(".", (event) => changes.push(`${event.type} ${event.name}`), { timeoutMs: 0 });
await files.write("a.txt", "one");
await files.write([{ path: "d/b.txt", data: "two" }, { path: "d/c.txt", data: new Blob(["three"]) }], { gzip: true });
const absolute = (await files.getInfo("d")).path;
await files.write([{ path: `${absolute}/e.txt`, data: "four" }, { path: "d/f.txt", data: "" }]);
assert.deepEqual((await files.list("d")).map((each) => each.name), ["b.txt", "c.txt", "e.txt", "f.txt"]);
assert.equal(await files.read((await files.rename("d/c.txt", "c.txt")).path), "three");
assert.deepEqual([await files.makeDir("d"), await files.exists("none")], [false, false]);
while (!changes.includes("write a.txt")) await new Promise((resolve) => setTimeout(resolve, 20));
await watch.stop();

const cat = await commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });
assert.deepEqual([await sandbox.pause(), await sandbox.isRunning(), await sandbox.pause()], [true, false, false]);
await sandbox.connect();
assert.ok((await commands.list()).some((each) => each.pid === cat.pid));
await commands.sendStdin(cat.pid, "still here");
await commands.closeStdin(cat.pid);
assert.equal((await cat.wait()).stdout, "still here");

let screen = "";
const terminal = await pty.create({ cols: 80, rows: 24, onData: (data) => (screen += Buffer.from(data)) });
await pty.resize(terminal.pid, { cols: 123, rows: 45 });
await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(screen, /45 123/);

const listed = await Sandbox.list({ query: { metadata: { user: "a&b=c" } } }).nextItems();
assert.deepEqual(listed.map((each) => each.sandboxId), [sandbox.sandboxId]);
await assert.rejects(sandbox.updateNetwork({ allowOut: [] }), /does not support/);
await sandbox.kill();
assert.equal(await sandbox.isRunning(), false);
console.log("done");
