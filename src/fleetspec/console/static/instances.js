// Searches the instances of all hosts, a page at a time.

import {callAll, missingHosts} from "./api.js";
import {address, badge, h, instanceAddress, table} from "./dom.js";
import {moment, visible} from "./format.js";

const PAGE = 50;
const STATES = ["", "awake", "asleep", "stopped", "new"];
const TYPING_MS = 200;

export function instances(page) {
  const text = h("input", {
    type: "search", maxlength: 256, value: page.query.get("text"), autocapitalize: "none",
    placeholder: "A part of a name, an id, or LABEL=VALUE",
  });
  const state = h("select", {}, STATES.map(
    value => h("option", {value, selected: value === page.query.get("state")}, value || "any")));
  let after = page.query.get("after"), typing;
  const filter = () => ({text: text.value, state: state.value});

  const results = page.live(5, async () => {
    const [tenant = "", agent = "", ...key] = after?.split("/") ?? [];
    const {replies, errors} = await callAll("search", {
      text: text.value.trim(), state: state.value || null, after: [tenant, agent, key.join("/")], limit: PAGE + 1});
    const found = [...replies.values()].flat().sort(byName), shown = found.slice(0, PAGE);
    const next = address(["instances"], {...filter(), after: shown.at(-1)?.name});
    return [missingHosts(errors, "its instances are not listed"), h("section", {"aria-label": "Results"},
      table(["Instance", "State", "Since", "Host", "Labels"], shown.map(row),
        {empty: errors.size ? "No instance matches on the hosts that answer." : "No instance matches.", long: ["Instance", "Labels"]}),
      h("p", {class: "controls"},
        after && h("a", {href: address(["instances"], filter())}, "First page"),
        found.length > PAGE && h("a", {href: next}, "Next page")))];
  });

  const search = event => {
    event.preventDefault();
    after = null;
    history.replaceState(null, "", address(["instances"], filter()));
    clearTimeout(typing);
    typing = setTimeout(results.refresh, TYPING_MS);
  };
  page.show("Instances",
    h("form", {class: "controls", role: "search", oninput: search, onsubmit: search},
      h("label", {class: "wide"}, "Search", text), h("label", {}, "State", state)),
    results);
}

export const stateBadges = info => [
  badge(info.waiting ? "asleep, waiting" : info.state, {awake: "good", waking: "good", stopped: "warn"}[info.state]),
  info.quarantined && badge("quarantined", "bad"),
  info.crashes.looping ? badge("crash loop", "bad") : info.problem && badge("problem", "bad"),
  info.canary && badge("canary"),
];

export const labelsOf = info =>
  visible(Object.entries(info.labels).map(([name, value]) => `${name}=${value}`).join(", "));

const row = info => [
  h("a", {href: instanceAddress(info)}, visible(info.name)),
  stateBadges(info), moment(info.since), info.host, labelsOf(info),
];

// Hosts order names by their UTF-8, which differs from JavaScript's order of strings.
function byName(a, b) {
  const [first, second] = [a, b].map(
    ({tenant, agent, key}) => new TextEncoder().encode([tenant, agent, key].join("\0")));
  const place = first.findIndex((byte, index) => byte !== second[index]);
  return place < 0 ? first.length - second.length : first[place] - (second[place] ?? -1);
}
