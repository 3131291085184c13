// Signs in, shows the view that the address names, and keeps it current.

import {send, session} from "./api.js";
import {approvals} from "./approvals.js";
import {checkpoints} from "./checkpoints.js";
import {cost} from "./cost.js";
import {faint, h, update} from "./dom.js";
import {fleet} from "./fleet.js";
import {instance} from "./instance.js";
import {instances} from "./instances.js";

const VIEWS = {fleet, instances, approvals, cost};
const NAMES = {fleet: "Fleet", instances: "Instances", approvals: "Approvals", cost: "Cost"};

const main = document.querySelector("main"), account = document.querySelector("#account");
let page = null;

// What a view is given: its address, and the means to show itself.
class Page {
  constructor() {
    const [path, query] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/s);
    // This reads a stray % as itself, where decodeURIComponent would throw.
    this.parts = path.split("/").map(part => new URLSearchParams(`=${part}`).get(""));
    this.parts[0] ||= location.pathname.endsWith("/approvals") ? "approvals" : "fleet";
    this.query = new URLSearchParams(query);
  }

  show(title, ...children) {
    document.title = `${this.parts[0] in NAMES ? NAMES[this.parts[0]] : title} · fleetspec`;
    this.heading = h("h1", {tabindex: -1}, title);
    main.replaceChildren(this.heading, ...children.flat().filter(Boolean));
    this.heading.focus({preventScroll: true});
  }

  // Returns an element that holds what `load` returns, and loads it again every few seconds.
  // After a failure it keeps what it had, and says how old that is.
  live(seconds, load) {
    const alert = h("p", {class: "notice bad", role: "alert"}), body = h("div", {}, faint("Loading…"));
    const element = h("div", {}, alert, body);
    let timer, turn = 0, loadedAt;
    element.refresh = async () => {
      const own = ++turn;
      clearTimeout(timer);
      if (page !== this) return;
      try {
        const content = !(document.hidden && loadedAt) && await load();
        if (own !== turn || page !== this) return;
        if (content) {
          update(body, content);
          update(alert);
          loadedAt = new Date();
        }
      } catch (error) {
        if (own !== turn || page !== this) return;
        if (error.status === 401) return signOut(error.message);
        const age = loadedAt ? ` What follows is from ${loadedAt.toLocaleTimeString()}.` : "";
        update(alert, `Not loaded: ${error.message}. Trying again.${age}`);
        if (!loadedAt) update(body);
      }
      timer = setTimeout(element.refresh, seconds * 1000);
    };
    queueMicrotask(element.refresh);
    return element;
  }
}

function route() {
  page = new Page();
  const [name, id, part] = page.parts, allowed = session.operator ? NAMES : {approvals: NAMES.approvals};
  update(document.querySelector("nav"), session.token && Object.entries(allowed).map(
    ([own, text]) => h("a", {href: `#/${own}`, "aria-current": own === name && "page"}, text)));
  if (!session.token) return askForToken();
  if (!session.operator && name !== "approvals") return location.replace("#/approvals");
  if (name === "instances" && id) return (part === "checkpoints" ? checkpoints : instance)(page, id);
  if (Object.hasOwn(VIEWS, name)) return VIEWS[name](page);
  page.show("Not found", faint("The console has no such view."));
}

function askForToken(problem = "") {
  const token = h("input", {type: "password", autocomplete: "current-password", required: true});
  const onsubmit = event => {
    event.preventDefault();
    signIn(token.value.trim());
  };
  page.show("Sign in",
    h("p", {class: "notice bad", role: "alert"}, problem),
    h("form", {class: "controls", onsubmit},
      h("label", {class: "wide"}, "Your token", token), h("button", {class: "primary"}, "Sign in")),
    faint("Use the token of one of the fleet's operators or approvers, or run `fleetspec console`."));
  token.focus();
}

async function signIn(token) {
  session.token = token;
  try {
    if (!/^[!-~]+$/.test(token)) throw new Error("a token has only ASCII characters, and no space");
    session.operator = await send("operator").catch(async error => {
      if (error.status !== 401) throw error;
      await send("approvals", {}).catch(other => {
        throw other.status === 401 ? new Error("that is not the token of an operator or approver here") : other;
      });
      return null;
    });
  } catch (error) {
    return signOut(error.message);
  }
  sessionStorage.setItem("token", token);
  const {name, role} = session.operator ?? {};
  update(account, name ? `${name} (${role})` : "Approver", h("button", {onclick: () => signOut()}, "Sign out"));
  route();
}

function signOut(problem) {
  Object.assign(session, {token: "", operator: null});
  sessionStorage.clear();
  update(account);
  route();
  if (problem) askForToken(`Not signed in: ${problem}.`);
}

function start() {
  const given = location.hash.match(/^#token=(.+)/)?.[1];
  if (given) history.replaceState(null, "", "#/fleet");
  const token = given ?? (session.token ? null : sessionStorage.getItem("token"));
  if (token) signIn(token);
  else route();
}

addEventListener("hashchange", start);
start();
