// One instance: its state, its timeline and its log. None of this wakes it.

import {call, callAll, locate, missingHosts} from "./api.js";
import {strip} from "./charts.js";
import {address, badge, faint, h, notice, section, table, tabs, update, withCode} from "./dom.js";
import {counted, duration, moment, size, visible} from "./format.js";
import {labelsOf, stateBadges} from "./instances.js";

const EVENTS = 30, MOST_EVENTS = 3000;
const LOG_CHARACTERS = 2 ** 18;
const STARTS = ["start", "wake", "cold-start"], ENDS = ["sleep", "lose-memory", "depart"];
const MARKS = {checkpoint: "checkpoint", restore: "restore", action: "action", call: "action", "lose-memory": "crash"};

export const instanceTabs = (name, current) => h("div", {class: "controls"}, tabs("Instance", {
  Overview: address(["instances", name]), Checkpoints: address(["instances", name, "checkpoints"]),
}, current));

export function instance(page, name) {
  const limit = Math.min(MOST_EVENTS, Math.max(EVENTS, parseInt(page.query.get("events")) || 0));
  const log = new Log();
  let info;
  page.show("Instance", instanceTabs(name, "Overview"), page.live(2, async () => {
    info = await locate(name, info?.host);
    update(page.heading, visible(info.name));
    // An instance that has moved has events on its earlier hosts.
    const [{replies, errors}] = await Promise.all([
      callAll("audit", {tenant: info.tenant, instance: info.name, instance_id: info.id, limit: limit + 1}),
      log.follow(info),
    ]);
    const own = [...replies.values()].flat().filter(event => [info.id, ""].includes(event.instance_id));
    const events = own.sort((a, b) => a.at - b.at).slice(-limit);
    const earlier = address(["instances", name], {events: limit * 10});
    return [
      info.problem && notice(visible(info.problem), "bad"),
      info.notice && notice(visible(info.notice)),
      section("State", facts(info)),
      section("Timeline", missingHosts(errors, "events there are left out"), events.length > 0 && chart(events, info),
        table(["Event", "When", "Took", "By", "Detail"], events.map(row).reverse(),
          {empty: "Nothing has happened to it yet.", long: ["By", "Detail"]}),
        own.length > limit && (limit < MOST_EVENTS ? h("a", {href: earlier}, "Earlier events")
          : faint("`fleetspec audit` has the earlier events."))),
    ];
  }), section("Log", log.note, log.element));
}

function facts(info) {
  const {crashes} = info;
  const known = {
    State: [stateBadges(info), info.since && "since ", moment(info.since)],
    Host: info.host,
    Id: info.id,
    "Fork of": info.forked_from && h("a", {href: address(["instances", info.forked_from])}, visible(info.forked_from)),
    Labels: labelsOf(info),
    "Saved memory": info.memory_bytes && size(info.memory_bytes),
    Thresholds: Object.entries(info.thresholds).map(([key, after]) => `${key} ${duration(after)}`).join(", "),
    Crashes: crashes.last_at && [
      `${counted(crashes.restarts, "restart")}, ${counted(crashes.out_of_memory_kills, "kill")} for memory; the last at `,
      moment(crashes.last_at)],
  };
  return h("dl", {}, Object.entries(known).map(([term, value]) => value ? [h("dt", {}, term), h("dd", {}, value)] : null));
}

function chart(events, info) {
  const done = events.filter(event => event.outcome === "ok" || event.action === "lose-memory");
  const began = events[0].at, now = Math.max(Date.now() / 1000, events.at(-1).at), awake = [];
  let since = null;
  for (const {action, at, seconds} of done) {
    if (STARTS.includes(action)) since ??= at;
    else if (ENDS.includes(action)) {
      if (since ?? !awake.length) awake.push([since ?? began, at + seconds]);
      since = null;
    }
  }
  if (info.state === "awake") awake.push([since ?? Math.max(began, info.since), now]);
  const marks = done.filter(event => MARKS[event.action]).map(event => [MARKS[event.action], event.at]);
  return strip(began, now, awake, marks, [...new Set(Object.values(MARKS))]);
}

const row = event => [
  [event.action === "lose-memory" ? badge("crash", "bad") : event.action, " ",
    event.outcome === "failed" && event.action !== "lose-memory" && badge("failed", "bad"), event.tier && badge(event.tier)],
  moment(event.at), event.seconds >= .05 && duration(event.seconds), visible(event.actor), visible(event.detail),
];

class Log {
  element = h("pre", {class: "log", tabindex: 0, "aria-label": "The agent's output", hidden: true});
  note = faint("Loading…");
  #host = "";
  #cursor = "";
  #isCut = false;

  async follow(info) {
    const {element} = this;
    if (info.host !== this.#host) [this.#host, this.#cursor, element.textContent] = [info.host, "", ""];
    try {
      const {text, cursor} = info.id ? await call(info.host, "logs", {instance: info.name, after: this.#cursor}) : {};
      const isAtEnd = element.scrollTop + element.clientHeight >= element.scrollHeight - 4;
      this.#cursor = cursor ?? "";
      // Colours and carriage returns are common in logs, and mean nothing here.
      if (text) element.append(visible(text.replace(/\x1b\[[0-9;]*m|\r(?=\n)/g, "").replaceAll("\t", "    ")));
      if (element.textContent.length > 2 * LOG_CHARACTERS) {
        element.textContent = element.textContent.slice(-LOG_CHARACTERS);
        this.#isCut = true;
      }
      element.hidden = !element.firstChild;
      if (isAtEnd) element.scrollTop = element.scrollHeight;
      update(this.note, element.hidden ? "It has printed nothing." : this.#isCut && withCode("`fleetspec agent logs` has the earlier output."));
    } catch (error) {
      update(this.note, `The log is not current: ${error.message}`);
    }
  }
}
