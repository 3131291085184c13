// What the API takes and replies. /v1/openapi.json describes each field, and times are Unix times.

export type State = "new" | "waking" | "awake" | "asleep" | "stopped";

export interface Settings {
  labels?: Record<string, string>;
  lifetime?: number | null;
}

export interface Creation extends Settings {
  agent: string;
  key?: string;
  env?: Record<string, string>;
  image?: string;
  size?: string;
}

export interface Filter {
  agent?: string;
  key?: string;
  state?: State;
  labels?: Record<string, string>;
  /** For each page. */
  limit?: number;
}

export interface Crashes {
  restarts: number;
  exit_status: number | null;
  out_of_memory_kills: number;
  last_at: number | null;
  looping: boolean;
  disk_full: boolean;
}

export interface Instance {
  /** It is null for a declared instance that has never started. */
  id: string | null;
  agent: string;
  key: string;
  state: State;
  generation: number;
  created: number | null;
  since: number | null;
  expires: number | null;
  labels: Record<string, string>;
  image: string | null;
  size: string | null;
  forked_from: string | null;
  coherent: boolean;
  quarantined: boolean;
  notice: string | null;
  crashes: Crashes;
}

export interface Restored extends Instance {
  /** The checkpoint of the state that was replaced. */
  undo: string | null;
}

export interface Checkpoint {
  id: string;
  name: string | null;
  created: number;
  reason: string;
  consistency: "application" | "crash";
  stored_bytes: number;
  pinned: boolean;
}

export interface Action {
  id: string;
  what: string;
  tier: "low" | "medium" | "high" | "critical";
  state: string;
  created: number;
  decided_by: string | null;
}

export interface Log {
  text: string;
  cursor: string;
}

export interface InstanceUsage {
  awake_seconds: number;
  wakes: number;
  stored_bytes: number;
}

export interface TenantUsage {
  instances: number;
  awake: number;
  memory: number;
  storage: number;
  model_tokens_per_day: number;
  missing_hosts: string[];
}

export interface Token {
  token: string;
  expires: number;
  path: string;
}

export interface Event {
  type: "wake" | "sleep" | "crash" | "approval" | "checkpoint" | "restore" | "fork" | "erase" | "quarantine";
  at: number;
  instance: string;
  agent: string;
  outcome: "ok" | "failed";
  action: string | null;
  state: string | null;
}

/** A host's events stop, or go on with those that were missed. */
export interface MissingHost {
  type: "host";
  host: string;
  missing: boolean;
}
