// Requests to the server. The token is part of this file's address, and so of every other.

const ROOT = new URL("..", import.meta.url);

/** A request that failed. `status` is 0 if no answer came. */
export class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Hears {doing, share} while the server reads the log, and null when it has finished. */
export const listeners = { busy: () => {} };

async function request(path, options) {
  for (;;) {
    const response = await fetch(new URL(path, ROOT), options).catch(() => {
      throw new Failure("The server does not answer. Check that 'octfl review' and any SSH tunnel still run.", 0);
    });
    if (response.status !== 503) listeners.busy(null);
    if (response.ok) return response;
    const json = response.headers.get("Content-Type") === "application/json";
    const body = json ? await response.json() : { error: await response.text() };
    if (response.status !== 503) throw new Failure(body.error, response.status);
    listeners.busy(body);
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
}

export async function ask(path, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await request(path, options)).json();
}

export const download = async (path) => (await request(path)).blob();
