// How to point each client at this server. A recipe gives a note, and blocks of text to copy: each
// is a file, or commands whose last line starts the client. `python -m conformance.clients` sets up
// the real clients from these blocks.
// Model names are always quoted, since on a gateway other servers choose them.

import { writesText } from "./roles.js";

// Clients take a reply's limit out of the context. These are their defaults.
const CONTINUE_REPLY_TOKENS = 4096;
const AGENT_REPLY_TOKENS = 32000;
const AGENT_NOTE = "It needs a model that calls tools, and a long context.";
const PROVIDER = "llama_serve";

const quoted = JSON.stringify; // good for YAML, TOML and Python too
const shell = (text) => (/^[\w:./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const vim = (text) => `'${text.replaceAll("'", "''").replaceAll("\n", " ")}'`;
const json = (value) => JSON.stringify(value, null, 2);
const block = (title, ...lines) => ({
  title,
  text: lines.flat().filter((line) => typeof line === "string").join("\n"),
});
const replyTokens = (context, most = AGENT_REPLY_TOKENS) => Math.min(most, Math.ceil(context / 4));

/**
 * What every recipe takes. `models` is the list in /page/status, and `key` is null if none is needed.
 * `chat` is the name of the model for chat, and `context` its length in tokens, or null if unknown.
 */
export function factsOf(address, models, key) {
  const chat = models.find(({ role }) => role === "chat") ?? models[0];
  return { address, models, key, chat: chat?.name ?? "MODEL", context: chat?.max_seq_len || null };
}

export const RECIPES = {
  Continue: ({ address, models, key }) => ({
    note: "The extensions and the command line, cn, share this file. Each model has the roles that it can fill.",
    blocks: [
      block(
        "~/.continue/config.yaml",
        `name: ${PROVIDER}`,
        "version: 1.0.0",
        "schema: v1",
        "models:",
        models.flatMap((model) => continueModel(model, address, key)),
      ),
    ],
  }),

  curl: ({ address, chat, key }) => ({
    note: 'Add "stream": true to get the reply as it is written.',
    blocks: [
      block(
        "shell",
        `curl ${shell(`${address}/v1/chat/completions`)} \\`,
        key && `  -H 'Authorization: Bearer ${key}' \\`,
        `  -d ${shell(quoted({ model: chat, messages: [{ role: "user", content: "Hello" }] }))}`,
      ),
    ],
  }),

  "OpenAI SDK": ({ address, chat, key }) => ({
    note: "Cline, Open WebUI, gptel and LiteLLM take the same address, as an OpenAI provider.",
    blocks: [
      block(
        "python",
        "from openai import OpenAI",
        "",
        `client = OpenAI(base_url=${quoted(`${address}/v1`)}, api_key="${key ?? "none"}")`,
        "reply = client.chat.completions.create(",
        `    model=${quoted(chat)},`,
        '    messages=[{"role": "user", "content": "Hello"}],',
        ")",
        "print(reply.choices[0].message.content)",
      ),
    ],
  }),

  "Claude Code": ({ address, chat, context, key }) => ({
    note: AGENT_NOTE,
    blocks: [
      block(
        "shell",
        `export ANTHROPIC_BASE_URL=${shell(address)}`,
        `export ANTHROPIC_AUTH_TOKEN=${key ?? "none"}`,
        `export ANTHROPIC_MODEL=${shell(chat)}`,
        // Subagents and background tasks ask for these, and among several models a name must match.
        ["OPUS", "SONNET", "HAIKU"].map(
          (tier) => `export ANTHROPIC_DEFAULT_${tier}_MODEL=${shell(chat)}`,
        ),
        context && `export CLAUDE_CODE_MAX_CONTEXT_TOKENS=${context}`,
        context && `export CLAUDE_CODE_MAX_OUTPUT_TOKENS=${replyTokens(context)}`,
        "claude",
      ),
    ],
  }),

  "Codex CLI": ({ address, chat, context, key }) => ({
    note: AGENT_NOTE,
    blocks: [
      block(
        "~/.codex/config.toml",
        `model = ${quoted(chat)}`,
        `model_provider = "${PROVIDER}"`,
        context && `model_context_window = ${context}`,
        "",
        `[model_providers.${PROVIDER}]`,
        `name = "${PROVIDER}"`,
        `base_url = ${quoted(`${address}/v1`)}`,
        'wire_api = "responses"',
        key && 'env_key = "LLAMA_SERVE_KEY"',
      ),
      block("shell", key && `export LLAMA_SERVE_KEY=${key}`, "codex"),
    ],
  }),

  opencode: ({ address, models, chat, key }) => {
    const entries = models.filter(({ name, role }) => role === "chat" || name === chat);
    const provider = {
      npm: "@ai-sdk/openai-compatible",
      options: { baseURL: `${address}/v1`, apiKey: key ?? "none" },
      models: Object.fromEntries(entries.map((model) => [model.name, opencodeModel(model)])),
    };
    const config = { model: `${PROVIDER}/${chat}`, provider: { [PROVIDER]: provider } };
    return {
      note: AGENT_NOTE,
      blocks: [block("~/.config/opencode/opencode.json", json(config))],
    };
  },

  aider: ({ address, chat, context, key }) => {
    const name = `openai/${chat}`;
    const metadata = {
      litellm_provider: "openai",
      mode: "chat",
      max_input_tokens: context,
      max_output_tokens: replyTokens(context),
    };
    return {
      note: "The prefix openai/ tells aider which protocol to speak.",
      blocks: [
        ...(context ? [block("~/.aider.model.metadata.json", json({ [name]: metadata }))] : []),
        block(
          "shell",
          `export OPENAI_API_BASE=${shell(`${address}/v1`)}`,
          `export OPENAI_API_KEY=${key ?? "none"}`,
          `aider --model ${shell(name)}`,
        ),
      ],
    };
  },

  // It has no setting for the context's length. /infill trims what does not fit.
  "llama.vim": ({ address, models, chat, key }) => {
    const able = models.find(({ role }) => role === "infill") ?? models.find((m) => m.can_infill);
    return {
      note: able
        ? "SillyTavern, Tabby and twinny take this server as a llama.cpp provider too."
        : "It needs a model with infill markers, or with the role infill. This server has none.",
      blocks: [
        block(
          "~/.vimrc",
          "let g:llama_config = {",
          `    \\ 'endpoint_fim': ${vim(`${address}/infill`)},`,
          `    \\ 'model_fim': ${vim(able?.name ?? chat)},`,
          `    \\ 'endpoint_inst': ${vim(`${address}/v1/chat/completions`)},`,
          `    \\ 'model_inst': ${vim(chat)},`,
          key && `    \\ 'api_key': '${key}',`,
          "    \\ }",
        ),
      ],
    };
  },
};

function opencodeModel({ max_seq_len: context, sees_images }) {
  return {
    ...(context && { limit: { context, output: replyTokens(context) } }),
    // Without these, opencode leaves images out of its requests.
    ...(sees_images && {
      attachment: true,
      modalities: { input: ["text", "image"], output: ["text"] },
    }),
  };
}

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
    `      maxTokens: ${replyTokens(max_seq_len, CONTINUE_REPLY_TOKENS)}`,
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
