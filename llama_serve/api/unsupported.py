"""Request fields that would change the reply and that this server cannot honour.

Clients send many of them switched off, which passes. Any other value is refused, never ignored.
"""

from collections.abc import Mapping

from llama_serve.errors import InputError

_OFF = (0,)  # False and 0.0 are equal to it
_ONE = (1,)
_EMPTY: tuple[object, ...] = ("", [], {})

NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # Several replies
    "n": _ONE,
    "n_cmpl": _ONE,
    "best_of": _ONE,
    # More in the reply
    "echo": _OFF,
    "n_probs": _OFF,
    "top_logprobs": _OFF,
    "prompt_logprobs": (),
    "timings_per_token": _OFF,
    "return_progress": _OFF,
    "response_fields": _EMPTY,
    "modalities": (["text"],),
    # Constraints
    "grammar": _EMPTY,
    "json_schema": ("",),
    "response_format": ({}, {"type": "text"}),
    "guided_choice": _EMPTY,
    "guided_grammar": _EMPTY,
    "guided_json": _EMPTY,
    "guided_regex": _EMPTY,
    "min_tokens": _OFF,
    "stop_token_ids": _EMPTY,
    # Tools and templates
    "tools": _EMPTY,
    "functions": _EMPTY,
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "chat_template_kwargs": _EMPTY,
    "add_generation_prompt": (True,),
    # Infill
    "suffix": _EMPTY,
    "input_prefix": _EMPTY,
    "input_suffix": _EMPTY,
    "input_extra": _EMPTY,
    "n_indent": _OFF,
    "t_max_predict_ms": (0, -1),
    # Other samplers and inputs
    "mirostat": _OFF,
    "dry_multiplier": _OFF,
    "dynatemp_range": _OFF,
    "xtc_probability": _OFF,
    "top_n_sigma": (0, -1),
    "typical_p": _ONE,
    "tfs_z": _ONE,
    "min_keep": (0, 1),
    "lora": _EMPTY,
    "image_data": _EMPTY,
}
_STAGES = ("top_k", "top_p", "min_p", "temperature")


def refuse_unsupported(body: Mapping[str, object]) -> None:
    for name, value in body.items():
        if not _is_neutral(name, value):
            raise InputError(f"{name}: this server does not support it; leave it out")


def _is_neutral(name: str, value: object) -> bool:
    if name == "logprobs":  # 0 still asks for the chosen token's
        return value is False
    if name == "samplers":  # it switches off the stages that it does not list
        return isinstance(value, list) and all(stage in value for stage in _STAGES)
    return name not in NEUTRAL_VALUES or value in NEUTRAL_VALUES[name]
