// The fleet at a glance, with what needs attention first.

import {callAll, missingHosts, session} from "./api.js";
import {address, badge, faint, h, section, table, tile, update} from "./dom.js";
import {count, counted, duration, moment, size, sum, visible} from "./format.js";

const BUDGETS = [
  ["Instances", "instances", count], ["Awake", "awake", count], ["Memory", "memory", size],
  ["Storage", "storage", size], ["Tokens today", "model_tokens_per_day", count],
];

export function fleet(page) {
  page.show("Fleet", page.live(3, async () => {
    const {replies, errors} = await callAll("status"), hosts = [...replies.values()];
    // With a host missing, a total is only a lower bound, and zero says nothing.
    const bound = (total, shown) => (!errors.size ? shown(total) : total ? `≥ ${shown(total)}` : "unknown");
    const inState = (...states) => bound(sum(hosts, host => instancesIn(host, states)), count);
    if (hosts.length) update(page.heading, `Fleet ${hosts[0].fleet}`);
    return [
      section("Needs attention", attention(hosts, errors)),
      h("div", {class: "tiles"},
        tile("Hosts up", `${hosts.length} of ${session.operator.hosts.length}`),
        tile(h("a", {href: address(["instances"], {state: "awake"})}, "Awake"), inState("awake", "waking")),
        tile(h("a", {href: address(["instances"], {state: "asleep"})}, "Asleep"), inState("asleep")),
        tile(h("a", {href: address(["instances"], {state: "stopped"})}, "Stopped"), inState("stopped"))),
      section("Hosts", table(
        ["Host", "State", "Awake", "Asleep", "Free memory", "Free storage", "Backup", "Applied"],
        [...[...errors.keys()].map(missingRow), ...hosts.map(hostRow)], {long: ["Host", "Applied"]})),
      section("Tenants and budgets", missingHosts(errors, "its usage and its share of each budget are left out"),
        table(["Tenant", ...BUDGETS.map(([heading]) => heading)], tenantRows(hosts, bound),
          {empty: "No tenant has agents on the hosts that answer."})),
    ];
  }));
}

const instancesIn = (host, states) => sum(states, state => host.instances[state] ?? 0);

function attention(hosts, errors) {
  const item = (kind, tone, ...content) => h("li", {}, badge(kind, tone), content);
  const lines = (key, kind, tone) =>
    hosts.flatMap(host => host[key].map(text => item(kind, tone, `${host.host}: ${visible(text)}`)));
  const waiting = sum(hosts, ({open_actions: open}) => (open.pending ?? 0) + (open.breached ?? 0));
  const crashed = hosts.flatMap(host => host.crashed).map(({instance, crashes}) =>
    item(crashes.looping ? "crash loop" : "crashed", crashes.looping ? "bad" : "warn",
      h("a", {href: address(["instances", instance])}, visible(instance)), " at ", moment(crashes.last_at)));
  const commits = new Set(hosts.map(host => host.applied?.commit?.id).filter(Boolean));
  const items = [
    ...[...errors].map(([host, error]) => item("missing", "bad", `${host}: ${error.message}`)),
    ...lines("problems", "problem", "bad"),
    ...crashed,
    waiting && item("approval", "warn", h("a", {href: "#/approvals"}, `${counted(waiting, "action")} to decide`)),
    commits.size > 1 && item("rollout", "warn", `The hosts run ${commits.size} different commits.`),
    ...lines("warnings", "warning", "warn"),
  ].filter(Boolean);
  return items.length ? h("ul", {class: "plain"}, items) : faint("Nothing needs attention.");
}

const missingRow = host => [host, badge("missing", "bad"), ...Array(6).fill("unknown")];

function hostRow(host) {
  const {backup, applied, problems} = host, commit = applied?.commit;
  return [
    host.host,
    problems.length ? badge(counted(problems.length, "problem"), "bad") : badge("healthy", "good"),
    count(instancesIn(host, ["awake", "waking"])),
    count(instancesIn(host, ["asleep"])),
    `${size(host.available_memory_bytes)} of ${size(host.memory_bytes)}`,
    size(host.free_bytes),
    !backup ? "" : backup.behind === null ? "none yet" : `${duration(Math.round(backup.behind))} behind`,
    !applied ? "not yet checked" : [
      commit ? h("code", {}, commit.id.slice(0, 12)) : "no commit", commit?.dirty && " with edits",
      ` by ${visible(applied.actor)}, `, moment(applied.at)],
  ];
}

function tenantRows(hosts, bound) {
  const shares = hosts.flatMap(host => host.tenants);
  return [...new Set(shares.map(share => share.name))].sort().map(name => {
    const own = shares.filter(share => share.name === name);
    return [h("a", {href: address(["instances"], {text: `${name}/`})}, name), ...BUDGETS.map(([heading, key, shown]) => {
      const used = sum(own, share => share.usage[key]), limit = sum(own, share => share.budget[key]);
      if (own.some(share => share.budget[key] === null)) return bound(used, shown);
      const levels = {value: used, max: limit || 1, low: limit * .75, high: limit * .9, optimum: 0};
      return [h("meter", {...levels, "aria-label": heading}), `${bound(used, shown)} of ${shown(limit)}`];
    })];
  });
}
