// Each of Continue's ways to reach a server must stream the same text as a plain request gets.
import assert from "node:assert/strict";
import { fetchwithRequestOptions, streamJSON, streamSse } from "@continuedev/fetch";
import { constructLlmApi } from "@continuedev/openai-adapters";

const url = process.argv[2];
const question = "What is the capital of France?";
const messages = [{ role: "user", content: question }];
const prompt = `[INST] ${question} [/INST]`;
const common = { model: "codellama-7b", temperature: 0, stream: true };
const limited = { ...common, max_tokens: 40 };
const signal = new AbortController().signal;
const adapter = (provider) => constructLlmApi({ provider, apiKey: "none", apiBase: `${url}/v1/` });

const post = (path, body) =>
  fetchwithRequestOptions(new URL(`${url}/${path}`), {
    method: "POST",
    headers: { "Content-Type": "application/json", Authorization: "Bearer undefined" },
    body: JSON.stringify(body),
  });

async function check(name, expected, events, pick) {
  let text = "";
  for await (const event of events) text += pick(event) ?? "";
  assert.equal(text, expected, name);
  console.log(`ok  ${name}: ${JSON.stringify(text)}`);
}

const whole = async (body) => (await (await post("completion", { ...body, stream: false })).json()).content;
const answer = await whole({ ...limited, prompt });
assert.match(answer, /Paris/);
const delta = (chunk) => chunk.choices[0]?.delta.content;

await check("llama.cpp provider, chat", answer,
  streamSse(await post("completion", { ...common, prompt, n_predict: 40 })), (event) => event.content);
await check("Ollama provider, chat", answer,
  streamJSON(await post("api/chat", { messages, options: { temperature: 0, num_predict: 40 } })),
  (line) => line.message.content);
await check("openai adapter, chat", answer,
  adapter("openai").chatCompletionStream({ ...limited, messages }, signal), delta);
await check("openai adapter, completion", answer,
  adapter("openai").completionStream({ ...limited, prompt }, signal), (chunk) => chunk.choices[0]?.text);
await check("anthropic adapter, chat", answer,
  adapter("anthropic").chatCompletionStream({ ...limited, messages }, signal), delta);

// SmolLM2 has no infill markers, so autocomplete continues the prefix.
const prefix = "def add(a, b):\n    return";
const stop = ["\n"];
await check("llama.cpp provider, autocomplete", await whole({ ...limited, prompt: prefix, stop }),
  streamSse(await post("completion", { ...common, prompt: `<PRE> ${prefix} <SUF>\n <MID>`, n_predict: 4096, stop })),
  (event) => event.content);
