// An instance's checkpoints: compares two, and restores one after a confirmation.

import {call, hasRole, locate} from "./api.js";
import {address, badge, faint, h, notice, section, table, update} from "./dom.js";
import {count, date, duration, moment, size, visible} from "./format.js";
import {instanceTabs} from "./instance.js";

const WORK_SECONDS = 3600;
const DIFF_LINES = 200, LISTED_ACTIONS = 5, MOST_ACTIONS = 1000;

const titleOf = checkpoint => checkpoint.name ?? checkpoint.id;

export function checkpoints(page, name) {
  const outcome = h("div", {role: "status"}), comparison = h("div");
  const [older, newer] = [h("select"), h("select")];
  let info, asked = ["old", "new"].map(key => page.query.get(key));

  const onsubmit = event => {
    event.preventDefault();
    const pair = {old: older.value, new: newer.value};
    history.replaceState(null, "", address(["instances", name, "checkpoints"], pair));
    compare(info, pair, comparison);
  };
  const form = h("form", {class: "controls", onsubmit, hidden: true},
    h("label", {}, "From", older), h("label", {}, "To", newer), h("button", {}, "Compare"));

  const list = page.live(5, async () => {
    info = await locate(name, info?.host);
    update(page.heading, visible(info.name));
    const snapshots = info.id ? await call(info.host, "snapshots", {instance: info.name}) : [];
    const saved = snapshots.filter(each => each.kind === "checkpoint").reverse();
    form.hidden = saved.length < 2 || !hasRole("admin");
    [older, newer].forEach((choice, index) => {
      const chosen = asked[index] || choice.value || saved[1 - index]?.id;
      update(choice, saved.map(each => h("option", {value: each.id}, `${titleOf(each)}, ${date(each.created)}`)));
      choice.value = chosen;
    });
    if (asked.every(Boolean)) compare(info, {old: asked[0], new: asked[1]}, comparison);
    asked = [null, null];
    const row = each => [
      [titleOf(each), " ", each.pinned && badge("pinned"), each.cut && badge("cut")],
      moment(each.created), each.reason, each.consistency, size(each.stored_bytes),
      hasRole("operator") && h("button", {
        "aria-label": `Restore ${titleOf(each)}`, onclick: () => confirm(info, each, outcome, list.refresh)}, "Restore…"),
    ];
    return section("Checkpoints", table(["Checkpoint", "Taken", "Reason", "Consistency", "Stored", ""], saved.map(row),
      {empty: "It has no checkpoint yet. `fleetspec snapshot create` takes one."}));
  });

  page.show("Instance", instanceTabs(name, "Checkpoints"), outcome, list,
    section("Compare", faint(hasRole("admin") ? "What changed in memory, files, models and stores between two checkpoints."
      : "A comparison shows the agent's data, so it needs the role admin."), form, comparison));
}

async function compare(info, pair, place) {
  const turn = place.turn = Symbol();
  update(place, faint("Comparing… This starts scratch VMs, and may take a minute."));
  const content = await call(info.host, "diff", {instance: info.name, ...pair, limit: DIFF_LINES}, WORK_SECONDS).then(
    ({layers}) => layers.map(({name, summary, changes, more}) => [
      h("p", {}, h("b", {}, name), `: ${visible(summary)}`),
      changes.length > 0 && h("pre", {}, changes.map(line => visible(line.replaceAll("\n", "\\n"))).join("\n")),
      more > 0 && faint(`And ${count(more)} more. \`fleetspec snapshot diff --limit\` shows them.`)]),
    error => notice(`Not compared: ${error.message}`, "bad"));
  if (place.turn === turn) update(place, content);
}

async function confirm(info, checkpoint, outcome, refresh) {
  const target = {instance: info.name, snapshot: checkpoint.id};
  let detail, actions;
  try {
    [detail, actions] = await Promise.all([
      call(info.host, "show", target),
      call(info.host, "actions", {instance: info.name, closed: true, limit: MOST_ACTIONS})]);
  } catch (error) {
    return update(outcome, notice(`Not restored: ${error.message}`, "bad"));
  }
  const sent = actions.map(({action}) => action).filter(
    action => action.instance_id === info.id && action.sent > checkpoint.created && !action.in_guest && action.state !== "failed");
  const dialog = h("dialog", {"aria-label": "Confirm the restore", onclose: () => dialog.remove()},
    h("h2", {}, `Restore ${visible(info.name)} to ${titleOf(checkpoint)}?`),
    h("ul", {}, consequences(checkpoint, detail, sent).map(text => h("li", {}, text))),
    h("div", {class: "controls"},
      h("button", {autofocus: true, onclick: () => dialog.close()}, "Cancel"),
      h("button", {class: "danger", onclick: restore}, detail.memory_refused ? "Restore the disk alone" : "Restore")));
  outcome.after(dialog);
  dialog.showModal();

  async function restore() {
    dialog.close();
    update(outcome, notice(`Restoring ${titleOf(checkpoint)}…`));
    const accepted = {alone: Boolean(checkpoint.cut), allow_disk_only: Boolean(detail.memory_refused)};
    update(outcome, await call(info.host, "restore", {...target, ...accepted}, WORK_SECONDS).then(
      ({instance, undo}) => [
        notice(`It went back to ${titleOf(checkpoint)}.${undo ? ` To undo that, restore ${undo}.` : ""}`, "good"),
        !instance.coherent && notice(visible(instance.problem ?? "It is not coherent."), "bad")],
      error => notice(error.code || error.status === 403 ? `The restore failed: ${error.message}`
        : `The outcome is unknown, so look at its timeline: ${error.message}`, "bad")));
    refresh();
  }
}

function consequences(checkpoint, detail, sent) {
  const age = duration(Math.max(0, Math.round(Date.now() / 1000 - checkpoint.created)));
  const named = sent.slice(-LISTED_ACTIONS).map(action => visible(action.what)).join("; ");
  const more = sent.length > LISTED_ACTIONS ? `, and ${count(sent.length - LISTED_ACTIONS)} or more before those` : "";
  return [
    `It loses what it has done in the last ${age}, since ${date(checkpoint.created)}: in memory, in its files and in its stores. Open requests are cut.`,
    detail.memory_refused && `It loses all of its memory, and starts from the checkpoint's disk: ${detail.memory_refused}.`,
    sent.length > 0 && `It forgets these actions, which stay done: ${named}${more}.`,
    checkpoint.cut && `The rest of this cut stays as it is (${visible(checkpoint.cut.members.join(", "))}). The command line takes them all back together.`,
    "Its present state is saved as a checkpoint first, so you can undo this.",
  ].filter(Boolean);
}
