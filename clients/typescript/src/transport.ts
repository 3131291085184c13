// Sends requests, and repeats those for which that is safe.

/** fleetspec refused a request, or it failed. `error` is a code, such as `unknown`. */
export class ApiError extends Error {
  name = "ApiError";
  constructor(readonly status: number, readonly error: string, message: string) {
    super(`${status} ${error}: ${message}`);
  }
}

// After these errors of Node's, no connection was made.
const UNSENT = ["ECONNREFUSED", "ENOTFOUND", "EAI_AGAIN", "UND_ERR_CONNECT_TIMEOUT"];

/** Wait about 0.5, 1, 2, 4 and then 8 seconds. */
export function pause(attempt: number): Promise<void> {
  const seconds = Math.min(0.5 * 2 ** attempt, 8) * (0.75 + Math.random() / 2);
  return new Promise((resolve) => setTimeout(resolve, seconds * 1000));
}

/** A request for an agent is repeated only if the agent surely did not get it. */
export async function send(url: string, init: RequestInit, retries: number, isForAgent: boolean): Promise<Response> {
  for (let attempt = 0; ; attempt++) {
    const isLast = attempt >= retries || init.body instanceof ReadableStream;
    let response: Response;
    try {
      response = await fetch(url, { redirect: "manual", ...init });
    } catch (error) {
      const code = (error as { cause?: { code?: string } }).cause?.code ?? "";
      if (isLast || init.signal?.aborted || (isForAgent && !UNSENT.includes(code))) throw error;
      await pause(attempt);
      continue;
    }
    const refused = response.headers.get("Fleetspec-Refused");
    if (isForAgent ? refused === null : response.ok) return response;
    const said = await response.json().catch(() => ({}));
    const mayRepeat = isForAgent
      ? refused === "limited" || refused === "unavailable"
      : [429, 502, 503, 504].includes(response.status);
    if (isLast || !mayRepeat) {
      throw new ApiError(response.status, said?.error ?? "failed", said?.message ?? "the answer was not fleetspec's");
    }
    await pause(attempt);
  }
}

/** Yield the fields of each server-sent message, until the stream ends or breaks. */
export async function* messages(response: Response): AsyncGenerator<Map<string, string>> {
  const reader = response.body!.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let rest = ""; ; ) {
      const { value } = await reader.read().catch(() => ({ value: undefined }));
      if (value === undefined) return;
      const whole = (rest + value).split("\n\n");
      rest = whole.pop()!;
      for (const message of whole) {
        yield new Map(message.split("\n").map((line) => line.split(/: (.*)/s, 2) as [string, string]));
      }
    }
  } finally {
    await reader.cancel().catch(() => {});
  }
}

export function segment(text: string): string {
  if (/^\.{0,2}$/.test(text)) throw new TypeError(`a URL cannot hold the name "${text}"`);
  return encodeURIComponent(text);
}

/** A URL's `..` is resolved before it is sent, and could lead to another user's instance. */
export function below(base: string, path: string): string {
  const url = new URL(base + path.replace(/^\//, "")).href;
  if (!url.startsWith(new URL(base).href)) throw new TypeError("the path leaves the instance");
  return url;
}
