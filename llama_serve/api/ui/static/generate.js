// Asks for a reply, and fills in the model's turn as the stream brings it.

import { events, request } from "./server.js";

const MIN_TIMED_S = 0.5; // Over a shorter time, a burst of tokens would distort the speed.

/** Calls `onChange` after each event, with the progress through the prompt until a token comes. */
export async function generate(turn, fields, signal, onChange) {
  const body = { ...fields, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", { body, signal });
  let firstAt, progress;
  for await (const { choices, usage, timings, prompt_progress } of events(response)) {
    const { delta, finish_reason } = choices?.[0] ?? {};
    const text = delta?.content ?? "";
    const reasoning = delta?.reasoning_content ?? delta?.reasoning ?? "";
    if (prompt_progress) {
      progress = prompt_progress;
      turn.prompt_tokens = progress.total;
    }
    if (text || reasoning) {
      progress = null;
      turn.content += text;
      turn.reasoning += reasoning;
      // A piece is nearly always one token. The last event has the true count.
      turn.completion_tokens = (turn.completion_tokens ?? 0) + 1;
      const seconds = (performance.now() - (firstAt ??= performance.now())) / 1000;
      if (seconds > MIN_TIMED_S) turn.tokens_per_s = (turn.completion_tokens - 1) / seconds;
    }
    if (usage) {
      turn.prompt_tokens = usage.prompt_tokens;
      turn.cached_tokens = usage.prompt_tokens_details?.cached_tokens;
      turn.completion_tokens = usage.completion_tokens;
      turn.tokens_per_s = timings?.predicted_per_second ?? turn.tokens_per_s;
    }
    if (finish_reason === "length") turn.remark = "cut off at the length limit";
    onChange(progress);
  }
}
