// A chat as text: the messages that the model gets, a title, and a document to export.

const MAX_TITLE_CHARS = 80;

/** A question's files come first, each in a fence longer than any that the file holds. */
export function textOf({ content, files = [] }) {
  const quoted = files.map(({ name, text }) => {
    const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
    const fence = "`".repeat(longest + 1);
    return `File: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
  });
  return [...quoted, content].filter(Boolean).join("\n\n");
}

export function messagesOf(system, turns) {
  const all = system ? [{ role: "system", content: system }, ...turns] : turns;
  return all.map((turn) => ({ role: turn.role, content: textOf(turn) }));
}

export function titleOf({ turns: [first] }) {
  const text = first?.content.trim() || first?.files?.[0]?.name || "Untitled";
  return text.slice(0, MAX_TITLE_CHARS).replace(/\s+/g, " ");
}

export function documentOf(data) {
  const messages = messagesOf(data.settings.system, data.turns);
  const sections = messages.map(({ role, content }) => `## ${role}\n\n${content}\n`);
  return [`# ${titleOf(data)}\n`, ...sections].join("\n");
}
