// Uses each part of the TypeScript client's workspace once, and prints what it saw.

import { Client } from "fleetspec-client";

declare const process: { env: Record<string, string>; argv: string[] };
const { URL: url, TOKEN: token } = process.env;
const fleet = new Client({ url, tenant: "sales", token });
const place = fleet.workspace(await fleet.create({ agent: "box" }));
const seen: unknown[] = [(await place.run("echo $A", { env: { A: "é" } })).stdout];

const watch = await place.watch(".");
await place.makeDirectory("d");
for await (const { changes } of watch) if (seen.push(changes[0].name)) break;
await place.write("d/a &b", new Blob(["streamed"]).stream());
seen.push(await (await place.read((await place.move("d/a &b", "d/c")).path)).text(), (await place.stat("d/c")).size);
for await (const { path } of place.entries("d")) await place.remove(path);
seen.push(await place.stat("d/c").catch((error) => error.error));

const shell = await place.start("sh", { terminal: { rows: 24, columns: 80 } });
await place.resize(shell, 45, 123);
await place.send(shell, "exit $(stty size | cut -d' ' -f1)\n");
for await (const { exit } of place.output(shell)) if (exit) seen.push(exit.status);
seen.push((await place.process(shell)).state, (await place.processes()).length);

const server = await place.start(["python3", process.argv[2], "0"], { background: true });
let said = "";
for await (const { chunks } of place.output(server)) {
  if ((said += chunks.map(({ data }) => new TextDecoder().decode(data)).join("")).endsWith("\n")) break;
}
seen.push((await (await place.call(Number(said.split(" ").pop()), "/a?b")).json()).path);
await place.signal(server);
console.log(JSON.stringify(seen));
