// The SDK for Node agents. index.d.ts describes each function.
"use strict";

const crypto = require("node:crypto");
const fs = require("node:fs");
const http = require("node:http");
const net = require("node:net");

const DIRECTORY = "/run/fleetspec";
const MAX_HOLD_SECONDS = 3600;
const MAX_RESULT_CHARACTERS = 2 ** 16;

const callbacks = new Map([["quiesce", []], ["after_restore", []], ["verify", []], ["replay", []]]);
const keysUsed = new Set();
let isListening = false;

class NotRun extends Error {
  name = "NotRun";
}

class NotAppended extends Error {
  name = "NotAppended";
}

function read(name) {
  try {
    return fs.readFileSync(`${DIRECTORY}/${name}`, "utf8");
  } catch (error) {
    if (error.code === "ENOENT") return undefined;
    throw error;
  }
}

const line = (name) => read(name)?.replace(/\n$/, "");

// Copies of a VM share the state of Node's generators, so a name also needs the restore token.
const uniqueName = () => `${line("restore_token") ?? ""}-${crypto.randomBytes(8).toString("hex")}`;

async function hold(work, seconds = 300) {
  if (!(seconds > 0 && seconds <= MAX_HOLD_SECONDS)) {
    throw new RangeError(`a hold lasts up to ${MAX_HOLD_SECONDS} seconds; take another after it`);
  }
  if (!fs.existsSync(`${DIRECTORY}/holds`)) return work();
  const path = `${DIRECTORY}/holds/node${uniqueName()}`;
  fs.writeFileSync(path, String(seconds));
  try {
    return await work();
  } finally {
    fs.rmSync(path, { force: true });
  }
}

async function runHook(hook) {
  if (hook === "has_after_restore") return callbacks.get("after_restore").length ? "ok" : "no";
  if (hook === "has_replay") return callbacks.get("replay").length ? "yes" : "no";
  try {
    for (const callback of hook === "replay" ? [replay] : (callbacks.get(hook) ?? [])) {
      if ((await callback()) === false) return "it returned False";
    }
  } catch (error) {
    return String(error).replace(/\s+/g, " ");
  }
  return "ok";
}

async function replay() {
  for (const text of read("replay").split("\n").filter(Boolean)) {
    for (const callback of callbacks.get("replay")) await callback(JSON.parse(text));
  }
}

async function append(entry) {
  const request = `${JSON.stringify({ entry: entry ?? null }, strictly)}\n`;
  if (!fs.existsSync(DIRECTORY)) return undefined;
  if (!fs.existsSync(`${DIRECTORY}/log`)) {
    throw new NotAppended("fleetspec: give the agent a `write_log` in the spec");
  }
  const answer = await new Promise((resolve) => {
    let text = "";
    const connection = net.connect(`${DIRECTORY}/log`).end(request);
    connection.on("data", (piece) => (text += piece)).on("error", () => {});
    connection.on("close", () =>
      resolve(text.endsWith("\n") ? JSON.parse(text) : { error: "the write log did not answer" }),
    );
  });
  if (answer.error) throw new NotAppended(`fleetspec: ${answer.error}`);
  return answer.index;
}

function register(hook, callback) {
  callbacks.get(hook).push(callback);
  if (isListening || !fs.existsSync(`${DIRECTORY}/callbacks`)) return;
  isListening = true;
  const server = net.createServer((connection) => {
    connection.on("error", () => {}); // The supervisor gave up waiting, and has reported that.
    connection.once("data", async (asked) => {
      connection.end(`${await runHook(asked.toString().trim())}\n`);
    });
  });
  server.listen(`${DIRECTORY}/callbacks/${crypto.randomBytes(8).toString("hex")}`).unref();
}

// `fetch` would give up on an approval after five minutes.
function askGate(path, content) {
  return new Promise((resolve, reject) => {
    const base = process.env.FLEETSPEC_GATEWAY_URL;
    if (!base) throw new NotRun("fleetspec: there is no gate to ask; give the agent a `risk` policy");
    const failed = (error) => reject(new NotRun(`fleetspec: the gate could not be asked: ${error}`));
    const options = { method: "POST", agent: false, headers: { "Content-Type": "application/json" } };
    const request = http.request(base + path, options, async (reply) => {
      try {
        const pieces = [];
        for await (const piece of reply) pieces.push(piece);
        const answer = JSON.parse(Buffer.concat(pieces).toString());
        if (reply.statusCode === 200) resolve(answer);
        else reject(new NotRun(answer.error.message));
      } catch (error) {
        failed(error);
      }
    });
    request.on("error", failed).end(JSON.stringify(content));
  });
}

// An approver must see the arguments that the tool gets, so nothing may vanish on the way.
function strictly(name, value) {
  const kind = typeof value;
  const isLost = ["function", "symbol", "bigint"].includes(kind);
  if (isLost || value instanceof Map || value instanceof Set || (kind === "number" && !isFinite(value))) {
    throw new TypeError(`\`${name}\` is not plain data`);
  }
  return value;
}

function recordable(result) {
  try {
    const text = JSON.stringify(result ?? null, strictly);
    return text.length <= MAX_RESULT_CHARACTERS ? JSON.parse(text) : text.slice(0, MAX_RESULT_CHARACTERS);
  } catch {
    return String(result).slice(0, MAX_RESULT_CHARACTERS);
  }
}

async function gate(tool, args, work, key) {
  if (!process.env.FLEETSPEC_GATEWAY_URL && process.env.FLEETSPEC_UNGATED === "1") return work();
  try {
    JSON.stringify(args, strictly);
  } catch (error) {
    throw new NotRun(`fleetspec: the arguments of ${tool} cannot be sent to the gate: ${error.message}`);
  }
  // A model may reuse a call id, so only a key's first use in this process counts as a replay.
  const ticket = await askGate("/begin", { tool, arguments: args, key: keysUsed.has(key) ? null : key });
  if (key) keysUsed.add(key);
  if (!ticket.run) return ticket.result;
  const end = (result) => ticket.id && askGate("/end", { id: ticket.id, result: recordable(result) });
  let result;
  try {
    result = await work();
  } catch (error) {
    await end(`it failed: ${error?.message ?? error}`);
    throw error;
  }
  await end(result);
  return result;
}

exports.NotRun = NotRun;
exports.generation = () => (line("generation") === undefined ? undefined : Number(line("generation")));
exports.restoreToken = () => line("restore_token");
exports.reason = () => line("reason");
exports.instance = () => line("instance");
exports.secret = (name) => read(`secrets/${name}`);
exports.hold = hold;
exports.quiesce = (callback) => register("quiesce", callback);
exports.afterRestore = (callback) => register("after_restore", callback);
exports.verify = (callback) => register("verify", callback);
exports.NotAppended = NotAppended;
exports.append = append;
exports.replay = (callback) => register("replay", callback);
exports.gate = gate;
exports.checkpoint = async () => (await askGate("/checkpoint", {})).id;
exports.fork = async () => {
  const answer = await askGate("/fork", {});
  return { id: answer.id, isFork: answer.is_fork };
};
