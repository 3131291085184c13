// The actions that wait for a person, each with its exact arguments.

import {ApiError, call, callAll, hasRole, missingHosts, send, session} from "./api.js";
import {address, badge, faint, h, notice, update} from "./dom.js";
import {count, date, visible} from "./format.js";

const UNDECIDED = ["pending", "breached"];
const MOST_SHOWN = 50, MOST_LISTED = 100000;

export function approvals(page) {
  // Cards are only ever added, so that no button moves under a finger.
  const only = page.parts[1], cards = new Map(), list = h("div");
  page.show(only ? "Approval" : "Approvals", page.live(3, async () => {
    const {found, errors} = await find(only ? {id: only} : {});
    const open = found.filter(({action}) => only || UNDECIDED.includes(action.state));
    for (const brief of open.slice(0, MOST_SHOWN)) {
      const {id, state} = brief.action;
      if (cards.get(id)?.state === state || (cards.has(id) && !UNDECIDED.includes(state))) continue;
      const card = new Card(only ? brief : await whole(brief));
      cards.get(id)?.close(state);
      cards.set(id, card);
      list.append(card.element);
    }
    for (const [id, card] of cards) {
      const now = found.find(({action}) => action.id === id)?.action.state;
      if (now !== card.state && !errors.has(card.host)) card.close(now ?? "no longer waiting");
    }
    return [missingHosts(errors, "its actions are not shown"),
      h("p", {class: "faint", role: "status"}, summary(only, open.length, errors.size))];
  }), list, only && h("a", {href: "#/approvals"}, "All approvals"));
}

function summary(only, waiting, missing) {
  const where = !session.operator ? " for you on this host" : missing ? " on the hosts that answer" : "";
  if (only) return waiting ? "" : `There is no such action${where}.`;
  const rest = waiting > MOST_SHOWN ? ` The first ${MOST_SHOWN} are shown.` : "";
  return waiting ? `Waiting${where}: ${count(waiting)}.${rest}` : `Nothing waits${where}.`;
}

// An approver's token works on one host, and an operator's on all.
async function find(query) {
  if (!session.operator) return {found: await send("approvals", query), errors: new Map()};
  const {replies, errors} = await callAll("actions", {...query, limit: MOST_LISTED});
  return {found: [...replies.values()].flat().sort((a, b) => a.action.created - b.action.created), errors};
}

async function whole({host, action: {id}}) {
  const [shown] = await (session.operator ? call(host, "actions", {id}) : send("approvals", {id}));
  if (!shown) throw new ApiError("more than one host answers at this address, so open the console at one host's own");
  return shown;
}

class Card {
  #buttons = [];
  #status = h("p", {class: "notice", role: "status"});
  #isClosed = false;

  constructor({host, action, intent, seen = `${action.state}:${action.digest}`}) {
    Object.assign(this, {host, state: action.state});
    const waits = UNDECIDED.includes(action.state), mayDecide = !session.operator || session.operator.signs;
    const reason = h("input", {maxlength: 500});
    const decide = decision => () => this.#decide({id: action.id, decision, seen, reason: reason.value});
    this.#buttons = [
      h("button", {class: "primary", onclick: decide("approve"), hidden: !intent}, "Approve"),
      h("button", {class: "danger", onclick: decide("reject")}, "Reject")];
    this.element = h("article", {},
      h("h2", {}, h("a", {href: address(["approvals", action.id])}, visible(action.what))),
      h("p", {}, badge(action.tier, "warn"), `${visible(action.instance)} on ${host}`,
        waits && `, until ${date(action.expires)}`),
      warnings(action, intent).map(text => notice(visible(text), "bad")),
      h("pre", {tabindex: 0, "aria-label": "The exact arguments"}, visible(exactly(intent))),
      waits && (mayDecide
        ? h("div", {class: "controls"}, h("label", {class: "wide"}, "Reason (optional)", reason), this.#buttons)
        : faint(`Only one of the approvers ${action.approvers} can decide. They sign in at ${host}'s own address.`)),
      this.#status);
    if (!waits) this.close(action.state);
  }

  close(state) {
    if (!this.#isClosed) this.#end(`It is ${state.replace("_", " ")}.`);
  }

  async #decide(statement) {
    for (const button of this.#buttons) button.disabled = true;
    try {
      // A security key may wait for a touch.
      await send(session.operator ? `hosts/${encodeURIComponent(this.host)}/approvals` : "approvals", statement, 120);
      this.#end(statement.decision === "approve" ? "Approved." : "Rejected.");
    } catch (error) {
      update(this.#status, `${error.status ? "Not decided" : "It may not be decided"}: ${error.message}`);
      for (const button of this.#buttons) button.disabled = this.#isClosed;
    }
  }

  #end(text) {
    this.#isClosed = true;
    for (const button of this.#buttons) button.disabled = true;
    update(this.#status, text);
  }
}

const warnings = (action, intent) => [
  action.state === "breached" && `It has run, and ${action.detail}. Approve to keep that, or reject to roll it back.`,
  action.repeats && `A possible repeat of action ${action.repeats}.`,
  intent?.unreadable && `No rule could read it: ${intent.unreadable}.`,
].filter(Boolean);

function exactly(intent) {
  if (!intent) {
    return session.operator && !hasRole("operator") ? "The role viewer does not see arguments."
      : "Its arguments cannot be read, so it cannot be approved.";
  }
  if (["guest", "workspace"].includes(intent.kind)) return `${intent.tool}\n\n${bodyOf(intent.body)}`;
  const target = `${intent.path || "/"}${intent.query && "?"}${intent.query}`;
  const headers = intent.headers.map(([name, value]) => `${name}: ${value}`);
  return [`${intent.method} ${target}`, ...headers, "", bodyOf(intent.body)].join("\n");
}

function bodyOf(base64) {
  const bytes = Uint8Array.from(atob(base64), letter => letter.charCodeAt(0));
  try {
    return new TextDecoder("utf-8", {fatal: true, ignoreBOM: true}).decode(bytes);
  } catch {
    return `(${bytes.length} bytes that are not text, in base64)\n${base64}`;
  }
}
