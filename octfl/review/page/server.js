// Requests to the server. The token is part of this file's address, and so of every other.

const ROOT = new URL("..", import.meta.url);
const PATIENCE_S = 10;

/** A request that failed. `status` is 0 if no answer came. */
export class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** `busy` hears {doing, share} while the server reads the log, and null when it has finished. */
export const listeners = { busy: () => {}, signedOut: () => {} };

/** Who is asking. It goes with every request. */
export const caller = { by: "", tab: "" };

/** One whole answer, body and all, within `seconds`. */
async function answer(path, options, seconds) {
  try {
    const response = await fetch(new URL(path, ROOT), { ...options, signal: AbortSignal.timeout(1000 * seconds) });
    return { status: response.status, headers: response.headers, body: await response.blob() };
  } catch (error) {
    const what = error.name === "TypeError" ? "does not answer" : `has not answered for ${seconds} seconds`;
    throw new Failure(`The server ${what}. Check that 'octfl review' and any SSH tunnel still run.`, 0);
  }
}

/** The answer's `headers` and `body`. With a `message` it is a POST. */
export async function request(path, message, seconds = PATIENCE_S) {
  const options = message && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify({ ...caller, ...message }) };
  for (;;) {
    const response = await answer(path, options, seconds);
    const { status, headers, body } = response;
    if (status !== 503) listeners.busy(null);
    if (status === 200) return response;
    const said = headers.get("Content-Type") === "application/json" ? JSON.parse(await body.text()) : { error: await body.text() };
    if (status === 401 && path !== "sign-in") listeners.signedOut();
    if (status !== 503) throw new Failure(said.error, status);
    listeners.busy(said);
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
}

export async function ask(path, message = {}, seconds = PATIENCE_S) {
  const { body } = await request(path, message, seconds);
  return JSON.parse(await body.text());
}
