// Outside a VM the readers return undefined, and holds and callbacks do nothing.

type Callback = () => unknown;

/** The tool was not run, or its changes were not kept. The message is written for a model. */
export class NotRun extends Error {}

/** A number that rises at every start, wake, restore and fork. */
export function generation(): number | undefined;

/**
 * A random token, new in each generation. Forks share the state of `Math.random` and of
 * `node:crypto`, which Node cannot reseed, so mix this into what they must not share.
 */
export function restoreToken(): string | undefined;

/** Why `afterRestore` runs: start, wake, restore, fork, drill, resume, schedule or secrets. */
export function reason(): string | undefined;

export function instance(): string | undefined;

/** A secret's current value. The environment keeps the value from the process's start. */
export function secret(name: string): string | undefined;

/** Stay awake until the work ends, or for `seconds`: 300 by default, and at most 3,600. */
export function hold<T>(work: () => T | Promise<T>, seconds?: number): Promise<T>;

/** The callback runs before every capture. Flush, and stop writing until `afterRestore`. */
export function quiesce(callback: Callback): void;

/** The callback runs when the agent resumes after a capture. Read secrets again in it. */
export function afterRestore(callback: Callback): void;

/** The callback throws, or returns false, to say that the state is wrong and hold requests. */
export function verify(callback: Callback): void;

/** The write log did not acknowledge an entry. It may still have it, and replay it. */
export class NotAppended extends Error {}

/** Add plain data to the write log, and return its index once it is durable outside the VM. */
export function append(entry: unknown): Promise<number | undefined>;

/** The callback runs for each entry that a crash or a recovery may have lost, in order. */
export function replay(
  callback: (logged: { index: number; time: number; entry: any }) => unknown,
): void;

/**
 * Run a tool once its tier's checkpoint and approval allow it, and wait for its review.
 * `key` is the framework's id for the call, under which a new process gets the first result.
 */
export function gate<T>(
  tool: string,
  args: Record<string, unknown>,
  work: () => T | Promise<T>,
  key?: string,
): Promise<T>;

/** Take a checkpoint, and return its id. After a restore to it, this call returns again. */
export function checkpoint(): Promise<string>;

/** Copy this instance. The call returns in both, with the fork's id. */
export function fork(): Promise<{ id: string; isFork: boolean }>;
