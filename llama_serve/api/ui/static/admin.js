// The admin's view: running requests, and models to load and unload. It asks only while shown.

import { button, byId, el, keyedRows } from "./dom.js";
import { explain, getAdminKey, request, setAdminKey } from "./server.js";
import { dotted, whole } from "./units.js";
import { drawUsage } from "./usage.js";

const STATES = {
  loaded: "Loaded",
  unloaded: "Not loaded",
  loading: "Loading",
  unloading: "Unloading",
};

const [view, panels] = ["admin-view", "admin-panels"].map(byId);
const [keyForm, problem] = ["admin-key-form", "admin-problem"].map(byId);

let isOnline = false;
let isRefused = false; // Asking again each second would only fill the server's log.
let isAsking = false;
let keepsUsage = false;
let hasUsage = false;

const manage = async (path, body) => (await request(path, { body, key: getAdminKey() })).json();

export function update(status) {
  isOnline = status !== null;
  byId("admin-offline").hidden = isOnline;
  keepsUsage = Boolean(status?.keeps_usage);
  byId("no-usage").hidden = keepsUsage;
  byId("refresh-usage").hidden = !keepsUsage;
  if (status) drawModels(status.models.filter((model) => !model.upstreams));
  else panels.hidden = true;
  refresh();
}

async function refresh() {
  if (view.hidden || !isOnline || isRefused || isAsking) return;
  isAsking = true;
  try {
    const { requests } = await manage("admin/requests");
    drawRequests(requests.filter(({ route }) => !route.startsWith("/page/")));
    [panels.hidden, keyForm.hidden] = [false, true];
    if (keepsUsage && !hasUsage) showUsage();
  } catch (error) {
    isRefused = [401, 403].includes(error.status);
    if (isRefused) askForAdminKey(error); // Any other failure shows in the page's own banner.
  }
  isAsking = false;
}

function askForAdminKey(error) {
  [panels.hidden, keyForm.hidden] = [true, false];
  const refusal = getAdminKey() ? "That key was refused. " : "";
  byId("admin-refusal").textContent = `${refusal}${error.message}.`;
  setAdminKey("");
}

async function showUsage() {
  hasUsage = true;
  try {
    drawUsage(byId("usage"), await manage("admin/usage"));
  } catch (error) {
    byId("usage").replaceChildren(el("p.error", explain(error)));
  }
}

async function order(path, body) {
  problem.textContent = "";
  try {
    await manage(path, body);
  } catch (error) {
    problem.textContent = explain(error);
  }
  refresh();
}

/** A row of a list, with a title, a line of facts and a button. */
function row(onClick) {
  const parts = { title: el("b"), facts: el("p.hint"), action: button("", onClick) };
  return { ...parts, node: el("li", el("div", parts.title, parts.facts), parts.action) };
}

const drawRequests = keyedRows(byId("requests"), "id", (id) => {
  const { node, title, facts, action } = row(() => order(`admin/requests/${id}/cancel`, {}));
  Object.assign(action, { textContent: "Cancel", ariaLabel: `Cancel ${id}` });
  const fill = (each) => {
    title.textContent = dotted(each.key ?? each.address, each.model, each.state);
    facts.textContent = dotted(
      id,
      each.route,
      `${whole(each.age_s)} s`,
      `prompt ${whole(each.processed_tokens)} of ${whole(each.prompt_tokens)}`,
      `reply ${whole(each.completion_tokens)}`,
    );
  };
  return { node, fill };
});

const drawModels = keyedRows(byId("admin-models"), "name", (model) => {
  let verb;
  const onClick = () => order(`models/${verb.toLowerCase()}`, { model });
  const { node, title, facts, action } = row(onClick);
  title.textContent = model;
  const fill = ({ role, status }) => {
    verb = ["loaded", "loading"].includes(status.value) ? "Unload" : "Load";
    facts.textContent = dotted(role, STATES[status.value], status.error);
    Object.assign(action, { textContent: verb, ariaLabel: `${verb} ${model}` });
  };
  return { node, fill };
});

function startOver() {
  isRefused = hasUsage = false;
  refresh();
}

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  setAdminKey(byId("admin-key").value.trim());
  byId("admin-refusal").textContent = "";
  keyForm.reset();
  startOver();
});
byId("refresh-usage").addEventListener("click", showUsage);
addEventListener("hashchange", startOver);
