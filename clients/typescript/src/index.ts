// A client for fleetspec's API, and for the agents behind it. Each change carries an idempotency
// key, so it is repeated safely after a failure.

import type * as api from "./records.js";
import { below, messages, pause, segment, send } from "./transport.js";
import { Workspace } from "./workspace.js";

export * from "./records.js";
export * from "./workspace.js";
export { ApiError } from "./transport.js";

/** An instance, or its id. */
export type Target = api.Instance | string;

export interface Options {
  /** Any host's ingress. Node trusts another CA through NODE_EXTRA_CA_CERTS. */
  url: string;
  tenant: string;
  token: string;
  /** 5 by default. */
  retries?: number;
}

/** A list has ended without the instances of these hosts. */
export class MissingHostsError extends Error {
  name = "MissingHostsError";
  constructor(readonly hosts: string[]) {
    super(`the list lacks the instances of ${hosts.join(", ")}`);
  }
}

type Query = Record<string, string | number | string[] | undefined>;
type Page<Name extends string, Item> = Record<Name, Item[]> & { next: string | null; missing_hosts?: string[] };

export class Client {
  readonly #url: string;
  readonly #tenant: string;
  readonly #authorization: string;
  readonly #retries: number;

  constructor(options: Options) {
    this.#url = options.url.replace(/\/+$/, "");
    this.#tenant = segment(options.tenant);
    this.#authorization = `Bearer ${options.token.trim()}`;
    this.#retries = options.retries ?? 5;
  }

  /** Send a request to an instance. The reply streams, and the agent's own errors do not throw. */
  async call(target: Target | { agent: string; key?: string }, path = "/", init: RequestInit = {}): Promise<Response> {
    // An address by name needs no scope but `call`.
    const base =
      typeof target === "string" || ("forked_from" in target && target.forked_from)
        ? `/v1/tenants/${this.#tenant}${instance(target)}/-/`
        : `/v1/agents/${this.#tenant}/${[target.agent, target.key ?? ""].filter(Boolean).map(segment).join("/")}/-/`;
    return this.#authorized(below(this.#url + base, path), { method: init.body == null ? "GET" : "POST", ...init }, true);
  }

  /** An instance's processes, files and ports, as one of its image's users or else as the agent's. */
  workspace(target: Target, user = ""): Workspace {
    return new Workspace(`${this.#url}/v1/tenants/${this.#tenant}${instance(target)}`, user, this.#authorized.bind(this));
  }

  create(creation: api.Creation): Promise<api.Instance> {
    return this.#change("POST", "/instances", creation);
  }

  get(target: Target): Promise<api.Instance> {
    return this.#read(instance(target));
  }

  /** Yield the instances of all hosts, and then throw MissingHostsError if any was missing. */
  instances({ labels = {}, ...filter }: api.Filter = {}): AsyncGenerator<api.Instance> {
    const label = Object.entries(labels).map((pair) => pair.join("="));
    return this.#list("", "instances", { ...filter, label });
  }

  update(target: Target, settings: api.Settings): Promise<api.Instance> {
    return this.#change("PATCH", instance(target), settings);
  }

  sleep(target: Target): Promise<api.Instance> {
    return this.#change("POST", `${instance(target)}/sleep`);
  }

  wake(target: Target): Promise<api.Instance> {
    return this.#change("POST", `${instance(target)}/wake`);
  }

  fork(target: Target, checkpoint?: api.Checkpoint | string): Promise<api.Instance> {
    return this.#change("POST", `${instance(target)}/fork`, { checkpoint: checkpoint && idOf(checkpoint) });
  }

  erase(target: Target): Promise<void> {
    return this.#change("DELETE", instance(target));
  }

  checkpoint(target: Target, name?: string): Promise<api.Checkpoint> {
    return this.#change("POST", `${instance(target)}/checkpoints`, { name });
  }

  checkpoints(target: Target): AsyncGenerator<api.Checkpoint> {
    return this.#list(instance(target), "checkpoints");
  }

  deleteCheckpoint(target: Target, checkpoint: api.Checkpoint | string): Promise<api.Checkpoint> {
    return this.#change("DELETE", `${instance(target)}/checkpoints/${segment(idOf(checkpoint))}`);
  }

  restore(target: Target, checkpoint: api.Checkpoint | string): Promise<api.Restored> {
    return this.#change("POST", `${instance(target)}/restore`, { checkpoint: idOf(checkpoint) });
  }

  logs(target: Target, cursor?: string): Promise<api.Log> {
    return this.#read(`${instance(target)}/logs`, { cursor });
  }

  usage(target: Target, since?: number): Promise<api.InstanceUsage> {
    return this.#read(`${instance(target)}/usage`, { since });
  }

  tenantUsage(): Promise<api.TenantUsage> {
    return this.#read("/usage");
  }

  actions(target: Target): AsyncGenerator<api.Action> {
    return this.#list(instance(target), "actions");
  }

  mintToken(target: Target, lifetime?: number): Promise<api.Token> {
    return this.#change("POST", `${instance(target)}/tokens`, { lifetime });
  }

  /** Yield events from the first iteration on. A broken stream resumes, and misses none. */
  async *events(signal?: AbortSignal): AsyncGenerator<api.Event | api.MissingHost> {
    for (let position = ""; ; await pause(0)) {
      const response = await this.#send("/events", { signal }, position ? { "Last-Event-ID": position } : {});
      for await (const fields of messages(response)) {
        position = fields.get("id") ?? position;
        if (fields.has("data")) yield { type: fields.get("event"), ...JSON.parse(fields.get("data")!) };
      }
    }
  }

  async *#list<Name extends string, Item>(owner: string, name: Name, query: Query = {}): AsyncGenerator<Item> {
    const missing = new Set<string>();
    let cursor: string | undefined;
    do {
      const page: Page<Name, Item> = await this.#read(`${owner}/${name}`, { ...query, cursor });
      page.missing_hosts?.forEach((host) => missing.add(host));
      yield* page[name];
      cursor = page.next ?? undefined;
    } while (cursor);
    if (missing.size) throw new MissingHostsError([...missing].sort());
  }

  async #read<Reply>(path: string, query: Query = {}): Promise<Reply> {
    const pairs = Object.entries(query).flatMap(([name, value]) => [value ?? []].flat().map((each) => [name, `${each}`]));
    return (await this.#send(`${path}?${new URLSearchParams(pairs)}`)).json();
  }

  async #change<Reply>(method: string, path: string, body?: object): Promise<Reply> {
    const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
    const headers = { "Content-Type": "application/json", "Idempotency-Key": key };
    const response = await this.#send(path, { method, body: JSON.stringify(body) }, headers);
    return response.status === 204 ? (undefined as Reply) : response.json();
  }

  #send(path: string, init: RequestInit = {}, headers: Record<string, string> = {}): Promise<Response> {
    return this.#authorized(`${this.#url}/v1/tenants/${this.#tenant}${path}`, { ...init, headers }, false);
  }

  #authorized(url: string, init: RequestInit, isForAgent: boolean): Promise<Response> {
    const headers = new Headers(init.headers);
    headers.set("Authorization", this.#authorization);
    return send(url, { ...init, headers }, this.#retries, isForAgent);
  }
}

function idOf(checkpoint: api.Checkpoint | string): string {
  return typeof checkpoint === "string" ? checkpoint : checkpoint.id;
}

function instance(target: Target): string {
  const id = typeof target === "string" ? target : target.id;
  if (id === null) throw new TypeError("the instance has never started, so it has no id; create it first");
  return `/instances/${segment(id)}`;
}
