// The same application as application.py.

import { Client, type Instance } from "fleetspec-client";

declare const process: { env: Record<string, string>; argv: string[] };

const fleet = new Client({ url: process.env.URL, tenant: process.env.TENANT, token: process.env.TOKEN });

async function notes(instance: Instance, body?: string): Promise<string[]> {
  return (await (await fleet.call(instance, "/", { body })).json()).notes;
}

const agent = await fleet.create({ agent: "notes", key: process.argv[2], labels: { plan: "trial" } });
await notes(agent, "buy milk");
await fleet.checkpoint(agent, "clean");

const copy = await fleet.fork(agent);
console.log(["copy:", ...(await notes(copy, "an experiment"))].join("\n  "));

await notes(agent, "a mistake");
await fleet.restore(agent, "clean");
console.log(["restored:", ...(await notes(agent))].join("\n  "));

await fleet.erase(agent);
let left = 0;
for await (const _ of fleet.instances({ labels: { plan: "trial" } })) left++;
console.log(`left: ${left}`);
