"""lm-eval-harness must score a small task the same through /v1/completions as on transformers.

usage: python lm_eval_task.py [URL]
It needs `pip install 'lm-eval[api]' accelerate`, and SmolLM2-135M-Instruct served in float32.
"""

import sys

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Australia": "Canberra",
    "Burkina Faso": "Ouagadougou",
    "Kazakhstan": "Astana",
    "Myanmar": "Naypyidaw",
}
QUESTIONS = [
    {"text": f"The capital of {country} is", "choices": list(CAPITALS.values()), "answer": index}
    for index, country in enumerate(CAPITALS)
] + [
    {"text": f"{a} + {b} =", "choices": [str(a + b + i) for i in (-1, 0, 1, 10)], "answer": 1}
    for a in (2, 17, 58, 346)
    for b in (3, 29, 75)
]
TASK = {
    "task": "capitals_and_sums",
    "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(QUESTIONS)},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "text",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}],
}


def score(model: lm_eval.api.model.LM) -> tuple[float, list[float], list[bool]]:
    """Return the accuracy, each choice's log-likelihood, and whether it is the greedy one."""
    results = lm_eval.simple_evaluate(model, tasks=[dict(TASK)], bootstrap_iters=0)
    samples = results["samples"][TASK["task"]]
    likelihoods, greedy = zip(*(r for s in samples for r in s["filtered_resps"]), strict=True)
    return results["results"][TASK["task"]]["acc,none"], list(likelihoods), list(greedy)


def main(url: str = "http://127.0.0.1:8080") -> None:
    api = LocalCompletionsAPI(base_url=f"{url}/v1/completions", model=MODEL, batch_size=8)
    accuracy, likelihoods, greedy = score(api)
    expected = score(HFLM(MODEL, dtype="float32", device="cpu"))
    worst = max(abs(a - b) for a, b in zip(likelihoods, expected[1], strict=True))
    print(f"accuracy {accuracy} here and {expected[0]} on transformers")
    print(f"{len(likelihoods)} log-likelihoods differ by at most {worst:.1e}")
    if (accuracy, greedy) != (expected[0], expected[2]) or worst > 1e-3:
        sys.exit("the results differ")


if __name__ == "__main__":
    main(*sys.argv[1:])
