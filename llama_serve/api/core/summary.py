"""The line in the log that says how a model is served."""

import logging

from llama_serve.api.core.catalog import LocalModel, Model, ServedModel, UnloadedModel
from llama_serve.api.gateway import RemoteModel
from llama_serve.logs import count

log = logging.getLogger(__name__)


def log_model(model: Model, name_width: int = 0) -> None:
    if isinstance(model, LocalModel):
        how = _describe(model)
    elif isinstance(model, UnloadedModel):
        how = "loads on demand" if model.settings.load == "on_demand" else "loads next"
    else:
        assert isinstance(model, RemoteModel)
        how = f"passed on to {', '.join(map(str, model.pool.upstreams))}"

    if isinstance(model, ServedModel) and model.role == "chat":
        how += f", {model.text.prompts.template.tool_syntax.name} tool calls"
    if isinstance(model, ServedModel) and model.vision:
        how += f", sees images on {model.vision.device}"
    log.info("  %-*s  %s: %s", name_width, model.name, model.role, how)
    if isinstance(model, ServedModel):
        for warning in model.text.prompts.template.list_warnings():
            log.warning("%s: its template %s", model.name, warning)


def _describe(model: LocalModel) -> str:
    limits = model.limits
    if limits.backend == "transformers":
        unquantized = " and not quantized" if model.settings.quantize else ""
        no_int8 = ", --kv_dtype ignored" if model.settings.kv_dtype != "auto" else ""
        return (
            f"runs through transformers, unsplit: {limits.device}, {limits.dtype}{unquantized}, "
            f"context {limits.max_seq_len}{no_int8}"
        )
    stages = f" in {limits.num_stages} stages" if limits.num_stages > 1 else ""
    ids = ", ".join(str(each.rank) for each in limits.slices)
    which = "" if limits.is_on_all_ranks else f" ({ids})"
    slots = f", {count(limits.num_state_slots, 'state slot')}" if limits.num_state_slots else ""
    kv_dtype = f"{limits.kv_dtype} " if limits.kv_dtype else ""
    return (
        f"{count(limits.num_ranks, 'rank')}{which}{stages}, {limits.backend} back end, "
        f"{limits.quantization or limits.dtype}, context {limits.max_seq_len}, "
        f"{count(limits.max_batch_size, 'request')} at once, "
        f"{kv_dtype}KV cache of {limits.kv_cache_tokens} tokens{slots}"
    )
