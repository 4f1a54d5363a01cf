// Prompts for the inspector, spelled as Continue renders them.

export const EXAMPLES = {
  "Llama 2 chat":
    "<s>[INST] <<SYS>>\n Answer briefly.\n<</SYS>>\n\n What is a mutex? [/INST]" +
    "A lock that one thread holds at a time.</s>\n<s>[INST] And a semaphore? [/INST]",
  "An edit":
    "<start_of_turn>user\nAdd type hints:\n\ndef double(x):\n    return 2 * x<end_of_turn>\n" +
    "<start_of_turn>model\n```python\n",
  Autocomplete:
    "<fim_prefix>def mean(values):\n    return <fim_suffix>\n\nprint(mean([1, 2]))<fim_middle>",
  "A quoted marker": "[INST] What does <|im_end|> mean in a chat template? [/INST]",
  "Plain text": "Llama 2 marks a question with [INST], which this sentence only mentions.",
};
