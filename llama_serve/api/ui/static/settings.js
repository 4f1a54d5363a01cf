// A chat's system prompt, thinking switch and sampling. An empty field leaves it to the server.

import { byId, toggles } from "./dom.js";

const [form, opener] = ["settings", "show-settings"].map(byId);
const setShown = toggles(opener, form);
const fields = [...form.elements].filter((field) => field.name);

/** The fields that are set. The numbers are named as in the chat route. */
export function readSettings() {
  const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  const given = fields.filter((field) => field.value !== "" && field.validity.valid);
  return Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
}

export function showSettings(settings) {
  for (const field of fields) field.value = settings[field.name] ?? "";
  showCount();
}

/** Returns whether all fields are valid, and else points to the first that is not. */
export function checkSettings() {
  if (!form.checkValidity()) setShown(true);
  return form.reportValidity();
}

export function requestFields({ system, thinking, ...sampling }) {
  const variables = thinking && { chat_template_kwargs: { enable_thinking: thinking === "on" } };
  return { ...sampling, ...variables };
}

export function onSettingsChange(listener) {
  form.addEventListener("change", listener);
}

function showCount() {
  const numSet = Object.keys(readSettings()).length;
  opener.textContent = numSet ? `Settings (${numSet})` : "Settings";
}

form.addEventListener("input", showCount);
form.addEventListener("submit", (event) => event.preventDefault());
byId("clear-settings").addEventListener("click", () => {
  showSettings({});
  form.dispatchEvent(new Event("change"));
});
