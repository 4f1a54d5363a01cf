// How to point each client at this server. A recipe gives a note, a title and the text to copy.
// Model names are always quoted, since on a gateway other servers choose them.

import { writesText } from "./roles.js";

const MAX_REPLY_TOKENS = 4096; // Continue's default, which it takes out of the context
const AGENT_NOTE = "It needs a model that calls tools, and a long context.";

const quoted = JSON.stringify; // good for YAML, TOML and Python too
const shell = (text) => (/^[\w:./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const vim = (text) => `'${text.replaceAll("'", "''").replaceAll("\n", " ")}'`;
const lines = (...parts) => parts.flat().filter((line) => typeof line === "string").join("\n");

/** Each recipe takes `address`, `models`, a model's name for `chat`, and a `key` if needed. */
export const RECIPES = {
  Continue: ({ address, models, key }) => ({
    note: "Each model is listed with the roles that it can fill.",
    title: "~/.continue/config.yaml",
    text: lines(
      "name: llama_serve",
      "version: 1.0.0",
      "schema: v1",
      "models:",
      models.flatMap((model) => continueModel(model, address, key)),
    ),
  }),

  curl: ({ address, chat, key }) => ({
    note: 'Add "stream": true to get the reply as it is written.',
    title: "shell",
    text: lines(
      `curl ${shell(`${address}/v1/chat/completions`)} \\`,
      key && `  -H 'Authorization: Bearer ${key}' \\`,
      `  -d ${shell(quoted({ model: chat, messages: [{ role: "user", content: "Hello" }] }))}`,
    ),
  }),

  "OpenAI SDK": ({ address, chat, key }) => ({
    note: "Cline, Open WebUI, gptel and LiteLLM take the same address, as an OpenAI provider.",
    title: "python",
    text: lines(
      "from openai import OpenAI",
      "",
      `client = OpenAI(base_url=${quoted(`${address}/v1`)}, api_key="${key ?? "none"}")`,
      "reply = client.chat.completions.create(",
      `    model=${quoted(chat)},`,
      '    messages=[{"role": "user", "content": "Hello"}],',
      ")",
      "print(reply.choices[0].message.content)",
    ),
  }),

  "Claude Code": ({ address, chat, key }) => ({
    note: AGENT_NOTE,
    title: "shell",
    text: lines(
      `export ANTHROPIC_BASE_URL=${shell(address)}`,
      `export ANTHROPIC_AUTH_TOKEN=${key ?? "none"}`,
      `export ANTHROPIC_MODEL=${shell(chat)}`,
      // Subagents and background tasks ask for these, and among several models a name must match.
      ["OPUS", "SONNET", "HAIKU"].map(
        (tier) => `export ANTHROPIC_DEFAULT_${tier}_MODEL=${shell(chat)}`,
      ),
      "claude",
    ),
  }),

  "Codex CLI": ({ address, chat, key }) => ({
    note: AGENT_NOTE,
    title: "~/.codex/config.toml",
    text: lines(
      `model = ${quoted(chat)}`,
      'model_provider = "llama_serve"',
      "",
      "[model_providers.llama_serve]",
      'name = "llama_serve"',
      `base_url = ${quoted(`${address}/v1`)}`,
      'wire_api = "responses"',
      key && `env_key = "LLAMA_SERVE_KEY"  # export LLAMA_SERVE_KEY=${key}`,
    ),
  }),

  aider: ({ address, chat, key }) => ({
    note: "The prefix openai/ tells aider which protocol to speak.",
    title: "shell",
    text: lines(
      `export OPENAI_API_BASE=${shell(`${address}/v1`)}`,
      `export OPENAI_API_KEY=${key ?? "none"}`,
      `aider --model ${shell(`openai/${chat}`)}`,
    ),
  }),

  "llama.vim": ({ address, models, chat, key }) => {
    const able = models.find(({ role }) => role === "infill") ?? models.find((m) => m.can_infill);
    return {
      note: able
        ? "SillyTavern, Tabby and twinny take this server as a llama.cpp provider too."
        : "It needs a model with infill markers, or with the role infill. This server has none.",
      title: "~/.vimrc",
      text: lines(
        "let g:llama_config = {",
        `    \\ 'endpoint_fim': ${vim(`${address}/infill`)},`,
        `    \\ 'model_fim': ${vim(able?.name ?? chat)},`,
        key && `    \\ 'api_key': '${key}',`,
        "    \\ }",
      ),
    };
  },
};

function continueModel({ name, role, can_infill, max_seq_len }, address, key) {
  const roles = {
    chat: `chat, edit, apply${can_infill ? ", autocomplete" : ""}`,
    infill: "autocomplete",
    embedding: "embed",
    rerank: "rerank",
  };
  const limits = [
    "    defaultCompletionOptions:",
    `      contextLength: ${max_seq_len}`,
    `      maxTokens: ${Math.min(MAX_REPLY_TOKENS, Math.ceil(max_seq_len / 4))}`,
  ];
  return [
    `  - name: ${quoted(name)}`,
    "    provider: openai",
    `    model: ${quoted(name)}`,
    `    apiBase: ${quoted(`${address}/v1`)}`,
    `    apiKey: ${key ?? "none"}`,
    `    roles: [${roles[role]}]`,
    ...(max_seq_len && writesText({ role }) ? limits : []),
  ];
}
