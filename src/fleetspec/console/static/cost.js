// What tenants, agents and users cost, at the prices that the hosts have.

import {callAll, missingHosts} from "./api.js";
import {bars} from "./charts.js";
import {address, faint, h, instanceAddress, notice, section, table, tabs, tile} from "./dom.js";
import {count, duration, moneyFormat, sum, visible} from "./format.js";

// Each period's number of steps, and their length in seconds.
const PERIODS = {"24 hours": [24, 3600], "7 days": [28, 21600], "30 days": [30, 86400]};
const GROUPS = ["tenant", "agent", "user"];
const CHARGES = {Running: "running", Snapshots: "snapshots", Storage: "storage", Models: "tokens"};
const PLOTTED = 5, LISTED_USERS = 50, ANSWER_SECONDS = 120;

export function cost(page) {
  const by = GROUPS.find(each => each === page.query.get("by")) ?? "tenant";
  const period = Object.keys(PERIODS).find(each => each === page.query.get("period")) ?? "7 days";
  const tenant = page.query.get("tenant");
  const at = change => address(["cost"], {by, period, tenant, ...change});
  const choices = (key, values, current) => tabs(key, Object.fromEntries(values.map(
    value => [key === "by" ? `By ${value}` : value, at({[key]: value})])), current);

  page.show(tenant ? `Cost of ${visible(tenant)}` : "Cost",
    h("div", {class: "controls"}, choices("by", GROUPS, `By ${by}`), choices("period", Object.keys(PERIODS), period),
      tenant && h("nav", {"aria-label": "tenant"}, h("a", {href: at({tenant: null})}, "All tenants"))),
    page.live(30, async () => {
      const [steps, length] = PERIODS[period], until = Math.ceil(Date.now() / 1000 / length) * length;
      const query = {since: until - steps * length, until, steps, tenants: tenant ? [tenant] : []};
      const whole = await spending(query), parts = by === "user" ? await dearestUsers(query, whole.worth) : whole;
      const errors = new Map([...whole.errors, ...parts.errors]), {worth, priced} = whole;
      const total = sum(whole.lines, worth), shown = priced ? moneyFormat(whole.currency, total) : duration;
      const groups = grouped(parts.lines, by, worth), name = group => nameOf(group[0], by, parts.keys);
      const link = group => h("a", {href: {
        tenant: at({by: "agent", tenant: group[0].tenant}), agent: at({by: "user", tenant: group[0].tenant}),
        user: instanceAddress({...group[0], id: group[0].user}),
      }[by]}, name(group));
      const charges = lines => (priced ? Object.values(CHARGES).map(key => shown(sum(lines, line => line.charge[key]))) : []);
      const row = group => [link(group), duration(sum(group, line => line.awake)), count(sum(group, line => line.wakes)),
        count(sum(group, tokensOf)), ...charges(group), ...(priced ? [h("b", {}, shown(sum(group, worth)))] : [])];
      const bound = errors.size || whole.lost.length ? "≥ " : "", what = priced ? "Cost" : "Time awake";
      return [
        missingHosts(errors, "what it recorded is left out"),
        whole.lost.length > 0 && notice(`The records of the lost ${whole.lost.join(", ")} end at the last backup.`),
        whole.unpriced.length > 0 && notice(`The spec's prices lack these models, whose tokens are left out: ${whole.unpriced.join(", ")}.`),
        whole.answered && !priced && notice("The hosts have no prices, or not in one currency, so this shows time awake."),
        !whole.lines.length ? whole.answered && faint("Nothing was recorded in this period.") : [
          h("div", {class: "tiles"}, tile(what, bound + shown(total)),
            charges(whole.lines).map((amount, index) => tile(Object.keys(CHARGES)[index], bound + amount))),
          section(`${what} in steps of ${duration(length)}`,
            bars(`${what} by ${by}`, series(groups, whole.lines, steps, name, worth), query.since, length, shown)),
          section(by === "user" ? `The dearest users, up to ${LISTED_USERS}` : `By ${by}`,
            table([by[0].toUpperCase() + by.slice(1), "Awake", "Wakes", "Tokens", ...(priced ? [...Object.keys(CHARGES), "Total"] : [])],
              groups.map(row), {empty: "No user has records in this period."}),
            faint("`fleetspec cost` has every user, names any host whose records are gone, and adds templates, images, drills and the bucket."))],
      ];
    }));
}

// A host's records count once: its own while it answers, and then the latest copy.
async function spending(query) {
  const {replies, errors} = await callAll("spending", query, ANSWER_SECONDS), answers = [...replies.values()];
  const meters = answers.flatMap(answer => answer.meters).sort((a, b) => (a.copied ?? 1e18) - (b.copied ?? 1e18));
  const currencies = new Set(answers.map(answer => answer.currency));
  const priced = currencies.size === 1 && !currencies.has(null);
  const counted = [...new Map(meters.map(each => [each.meter, each])).values()];
  return {
    errors, priced, answered: answers.length > 0, currency: [...currencies][0],
    lines: counted.flatMap(each => each.lines),
    lost: counted.filter(each => each.recovered >= query.since).map(each => each.meter.split("@")[0]),
    keys: new Map(answers.flatMap(answer => Object.entries(answer.keys))),
    unpriced: [...new Set(answers.flatMap(answer => answer.unpriced_models))],
    worth: line => (priced ? sum(Object.values(line.charge), amount => amount) : line.awake),
  };
}

// Each host names its dearest. All are then asked about those, since a user may have moved.
async function dearestUsers(query, worth) {
  const named = await spending({...query, steps: 1, by_user: true, most: LISTED_USERS});
  const users = grouped(named.lines, "user", worth).slice(0, LISTED_USERS).map(([line]) => line.user);
  return users.length ? spending({...query, by_user: true, users}) : named;
}

// Returns lists of lines, the dearest first.
function grouped(lines, by, worth) {
  const groups = new Map();
  for (const line of lines) {
    const key = by === "agent" ? `${line.tenant}/${line.agent}` : line[by];
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(line);
  }
  return [...groups.values()].sort((a, b) => sum(b, worth) - sum(a, worth));
}

function nameOf({tenant, agent, user}, by, keys) {
  if (by !== "user") return by === "tenant" ? tenant : `${tenant}/${agent}`;
  const key = keys.get(user) ?? `(gone) ${user}`;
  return visible(key ? `${tenant}/${agent}/${key}` : `${tenant}/${agent}`);
}

function series(groups, all, steps, name, worth) {
  const inSteps = lines => {
    const values = Array(steps).fill(0);
    for (const line of lines) values[line.step] += worth(line);
    return values;
  };
  const first = groups.slice(0, PLOTTED).map(group => ({name: name(group), values: inSteps(group)}));
  const rest = inSteps(all).map((value, step) => Math.max(0, value - sum(first, ({values}) => values[step])));
  return groups.length > PLOTTED || !first.length ? [...first, {name: "others", values: rest}] : first;
}

const tokensOf = line => sum(Object.values(line.tokens).flatMap(Object.values), amount => amount);
