// Requests to the server. Paths are relative, so the page works under a proxy's prefix.

const KEY_ITEM = "llama_serve.key";
const ADMIN_KEY_ITEM = "llama_serve.admin_key";

export const address = new URL(".", location.href).href.replace(/\/$/, "");

export const getKey = () => sessionStorage.getItem(KEY_ITEM) ?? "";
export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, key);
export const getAdminKey = () => sessionStorage.getItem(ADMIN_KEY_ITEM) ?? "";
export const setAdminKey = (key) => sessionStorage.setItem(ADMIN_KEY_ITEM, key);

export class Refusal extends Error {
  constructor(status, message, details) {
    super(message);
    this.status = status;
    this.details = details; // the `error` of the server's reply
  }
}

/** The message to show for an error. Any error but a Refusal is the network's. */
export const explain = (error) =>
  error instanceof Refusal ? error.message : "The connection to the server was lost.";

/** Whether the same request may succeed once the server is back, or has a key. */
export const isPassing = (error) =>
  !(error instanceof Refusal) || [401, 502, 503, 504].includes(error.status);

/** A GET, or with a `body` a POST. Any status but success is thrown. */
export async function request(path, { body, signal, key } = {}) {
  // A header holds bytes. X-Api-Key leaves Authorization free for a proxy's own log-in.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key || getKey()));
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { ...(bytes && { "X-Api-Key": bytes }), "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null); // A proxy's errors are not JSON.
  const message = reply?.error?.message ?? `HTTP status ${response.status}`;
  throw new Refusal(response.status, message, reply?.error);
}

/** The objects of an event stream, up to its [DONE]. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(event.error.code, event.error.message, event.error);
      yield event;
    }
  }
  throw new Error("the stream broke off");
}
