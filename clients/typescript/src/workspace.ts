// An instance's processes, files and ports.

import { ApiError, below, messages, pause, segment } from "./transport.js";

export interface Exit {
  status: number;
  signal: number | null;
  timed_out: boolean;
  /** Why it did not run, or was rolled back. */
  error: string | null;
}

export interface Process {
  id: string;
  pid: number | null;
  state: "waiting" | "running" | "ended";
  command: string[];
  env: Record<string, string>;
  cwd: string;
  tag: string | null;
  terminal: boolean;
  created: number;
  exit: Exit | null;
}

export interface Chunk {
  stream: "stdout" | "stderr" | "terminal";
  data: Uint8Array;
}

export interface Output {
  chunks: Chunk[];
  dropped: number;
  exit: Exit | null;
}

export interface Link {
  text: string;
  path: string;
  type: Entry["type"] | null;
}

export interface Entry {
  path: string;
  type: "file" | "directory" | "link" | "other";
  size: number;
  mode: number;
  owner: string;
  group: string;
  modified: number;
  attributes: Record<string, string>;
  link: Link | null;
}

export interface Change {
  type: "create" | "write" | "attributes" | "rename" | "remove";
  name: string;
  entry: Entry | null;
}

export interface Changes {
  changes: Change[];
  dropped: boolean;
  error: string | null;
}

export interface ProcessOptions {
  env?: Record<string, string>;
  cwd?: string;
  stdin?: boolean;
  terminal?: { rows: number; columns: number };
  timeout?: number;
  background?: boolean;
  keep_awake?: boolean;
  tag?: string;
}

/** A line for `sh -c`, or a program and its arguments. */
export type Command = string | string[];
/** A process, or its id. */
export type Running = Process | string;
/** `isOnce` repeats a request only if the instance surely did not get it. */
export type Sender = (url: string, init: RequestInit, isOnce: boolean) => Promise<Response>;

export class Workspace {
  readonly #url: string;
  readonly #user: string;
  readonly #send: Sender;

  constructor(url: string, user: string, send: Sender) {
    this.#url = url;
    this.#user = user;
    this.#send = send;
  }

  /** Run a command to its end. It is killed if its output exceeds `limit` bytes. */
  async run(command: Command, options: ProcessOptions = {}, limit = 2 ** 26) {
    const process = await this.start(command, options);
    const [stdout, stderr]: BlobPart[][] = [[], []];
    let size = 0;
    try {
      for await (const { chunks, dropped, exit } of this.output(process)) {
        for (const { stream, data } of chunks) {
          (stream === "stderr" ? stderr : stdout).push(data as BlobPart);
          size += data.length;
        }
        if (dropped || size > limit) {
          throw new ApiError(413, "too_large", `the output is over ${limit} bytes, or some is lost; use output()`);
        }
        if (exit?.error) throw new ApiError(403, "denied", exit.error);
        if (exit) return { exit, stdout: await new Blob(stdout).text(), stderr: await new Blob(stderr).text() };
      }
      throw new ApiError(502, "interrupted", "the output ended before the process did");
    } catch (error) {
      await this.signal(process, 9).catch(() => {});
      throw error;
    }
  }

  start(command: Command, options: ProcessOptions = {}): Promise<Process> {
    const words = typeof command === "string" ? ["/bin/sh", "-c", command] : command;
    return this.#begin("/processes", { ...options, command: words });
  }

  async processes(): Promise<Process[]> {
    return (await this.#read<{ processes: Process[] }>("/processes")).processes;
  }

  process(process: Running): Promise<Process> {
    return this.#read(pathOf(process));
  }

  /** Yield the output that is kept, and all that follows. A broken stream resumes. */
  async *output(process: Running, signal?: AbortSignal): AsyncGenerator<Output> {
    type Encoded = Omit<Output, "chunks"> & { chunks: { stream: Chunk["stream"]; data: string }[] };
    for await (const output of this.#follow<Encoded>(`${pathOf(process)}/output`, signal)) {
      const chunks = output.chunks.map(({ stream, data }) => ({
        stream,
        data: Uint8Array.from(atob(data), (character) => character.charCodeAt(0)),
      }));
      yield { ...output, chunks };
      if (output.exit) return;
    }
  }

  async send(process: Running, data: BodyInit = "", { close = false } = {}): Promise<void> {
    await this.#change("POST", `${pathOf(process)}/input?close=${close}`, data);
  }

  async signal(process: Running, signal = 15): Promise<void> {
    await this.#change("POST", `${pathOf(process)}/signal`, JSON.stringify({ signal }));
  }

  async resize(process: Running, rows: number, columns: number): Promise<void> {
    await this.#change("POST", `${pathOf(process)}/resize`, JSON.stringify({ rows, columns }));
  }

  /** The reply's body streams, and fails if it does not arrive whole. */
  read(path: string): Promise<Response> {
    return this.#send(`${this.#url}/files${this.#query({ path })}`, {}, false);
  }

  async write(path: string, content: BodyInit, mode?: number): Promise<Entry> {
    return (await this.#change("PUT", `/files${this.#query({ path, mode })}`, content)).json();
  }

  stat(path: string): Promise<Entry> {
    return this.#read(`/files/entry${this.#query({ path })}`);
  }

  async *entries(path: string, depth = 1): AsyncGenerator<Entry> {
    for (let cursor: string | null = ""; cursor !== null; ) {
      const page: { entries: Entry[]; next: string | null } = await this.#read(
        `/files/entries${this.#query({ path, depth, cursor })}`,
      );
      yield* page.entries;
      cursor = page.next;
    }
  }

  async makeDirectory(path: string, mode?: number): Promise<Entry> {
    return (await this.#change("POST", "/files/directories", JSON.stringify({ path, mode, user: this.#user }))).json();
  }

  async move(path: string, to: string): Promise<Entry> {
    return (await this.#change("POST", "/files/moves", JSON.stringify({ path, to, user: this.#user }))).json();
  }

  async remove(path: string): Promise<void> {
    await this.#change("DELETE", `/files${this.#query({ path })}`);
  }

  /** Give every change from now on. The watch ends with the iteration. */
  async watch(path: string, options: { recursive?: boolean; entries?: boolean } = {}, signal?: AbortSignal) {
    const { id } = await this.#begin<{ id: string }>("/watches", { path, ...options });
    return this.#changes(`/watches/${segment(id)}`, signal);
  }

  /** Send a request to any port of the guest. */
  call(port: number, path = "/", init: RequestInit = {}): Promise<Response> {
    return this.#send(below(this.portUrl(port), path), { method: init.body == null ? "GET" : "POST", ...init }, true);
  }

  /** For a WebSocket or another HTTP client, which must send the token. */
  portUrl(port: number): string {
    return `${this.#url}/ports/${Number(port)}/`;
  }

  async *#changes(watch: string, signal?: AbortSignal): AsyncGenerator<Changes> {
    try {
      for await (const changes of this.#follow<Changes>(`${watch}/changes`, signal)) {
        yield changes;
        if (changes.error) return;
      }
    } finally {
      await this.#change("DELETE", watch).catch(() => {});
    }
  }

  async *#follow<Item>(path: string, signal?: AbortSignal): AsyncGenerator<Item> {
    for (let position = ""; ; await pause(0)) {
      const response = await this.#send(this.#url + path, { signal, headers: { "Last-Event-ID": position } }, false);
      for await (const fields of messages(response)) {
        if (!fields.has("data")) continue;
        const said = JSON.parse(fields.get("data")!);
        if (fields.get("event") !== "error") {
          position = fields.get("id")!;
          yield said;
        } else if (said.error !== "unavailable") {
          throw new ApiError(said.status, said.error, said.message);
        }
      }
    }
  }

  #query(fields: Record<string, string | number | undefined>): string {
    const given = Object.entries({ ...fields, user: this.#user }).filter(([, value]) => value !== undefined);
    return `?${new URLSearchParams(given.map(([name, value]) => [name, `${value}`]))}`;
  }

  async #read<Reply>(path: string): Promise<Reply> {
    return (await this.#send(this.#url + path, {}, false)).json();
  }

  /** The key makes a repeat start nothing twice. */
  async #begin<Reply>(path: string, fields: object): Promise<Reply> {
    const headers = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
    const body = JSON.stringify({ ...fields, user: this.#user });
    return (await this.#send(this.#url + path, { method: "POST", body, headers }, false)).json();
  }

  #change(method: string, path: string, body?: BodyInit): Promise<Response> {
    return this.#send(this.#url + path, { method, body, duplex: "half" } as RequestInit, true);
  }
}

function pathOf(process: Running): string {
  return `/processes/${segment(typeof process === "string" ? process : process.id)}`;
}
