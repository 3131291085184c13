// The boxed agent's twin in Node, with a dependency and a worker that would outlive it.
const fs = require("node:fs");
const sdk = require("fleetspec-guest");
const ms = require("ms");

const version = Number(fs.readFileSync("version", "utf8"));
console.log(`starting version ${version}`);
for (const [file, why] of [["broken", "image is broken"], ["/data/crash", "agent was told to crash"]]) {
  if (fs.existsSync(file)) {
    console.log(`the node ${why}`);
    process.exit(3);
  }
}
require("node:child_process").spawn("sleep", [String(ms("1d"))], { detached: true, stdio: "ignore" });

const hooks = [], forks = [];
sdk.quiesce(() => hooks.push("quiesce"));
sdk.afterRestore(() => hooks.push(sdk.reason()));
const routes = {
  "/sdk/state": () => ({ hooks, forks, greeting: process.env.GREETING, memory: require("node:os").totalmem() }),
  "/sdk/checkpoint": sdk.checkpoint,
  "/sdk/fork": async () => forks[forks.push(await sdk.fork()) - 1],
  "/sdk/crash": () => {
    fs.writeFileSync("/data/crash", "");
    return +setTimeout(process.exit, 100, 3);
  },
};

require("node:http").createServer(async (request, response) => {
  if (request.url in routes) return response.end(JSON.stringify(await routes[request.url]()));
  let fact = "";
  for await (const piece of request) fact += piece;
  fs.appendFileSync("/data/facts", fact && `${fact} `, { flush: true });
  response.end(JSON.stringify({ version, facts: fs.readFileSync("/data/facts", "utf8").trim() }));
}).listen(process.env.PORT);
