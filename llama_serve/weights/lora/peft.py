"""PEFT's layout: adapter_config.json beside adapter_model.safetensors or adapter_model.bin."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llama_serve.errors import FatalError
from llama_serve.files.peft_config import MERGE_HINT, WEIGHTS_FILES, PeftConfig, read_peft_config
from llama_serve.quant.format import STORED_DTYPES
from llama_serve.weights.checkpoint import Shape
from llama_serve.weights.huggingface import PREFIXES, TEXT_HALF, WRAPPED, rename
from llama_serve.weights.lora.adapter import Adapter, LowRank, Replacement, Term
from llama_serve.weights.tensor_files import LazyTensor, open_tensor_file
from llama_serve.weights.views import View, list_stacks, parse_expert

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
# The parts of a key that PEFT's wrappers add. Wrappers of one module's parameters nest.
_WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer\b|\.modules_to_save(\.default)?\b")
_ENDS = ("embed_tokens.weight", "lm_head.weight")


@dataclass(frozen=True)
class _Pair:
    """The two factors of a matrix, or of a stack of experts' matrices."""

    module: str  # by PEFT's name
    a: LazyTensor  # [experts * rank, inputs]
    b: LazyTensor  # [outputs, rank * experts]
    is_transposed: bool  # whether B @ A is [inputs, outputs]
    num_experts: int = 1
    parameter: str = "weight"

    @property
    def shape(self) -> Shape:
        shape = self.b.shape[0], self.a.shape[1]
        return shape[::-1] if self.is_transposed else shape

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.num_experts

    def read(self, config: PeftConfig, view: View) -> LowRank:
        expert, rank = view.member or 0, self.rank
        scale = config.scale(rank, self.module, f"{self.module}.{self.parameter}")
        a = self.a.data[expert * rank : (expert + 1) * rank].float()
        whole = LowRank(a, self.b.data[:, expert :: self.num_experts].float() * scale)
        # A stack's factors follow the inputs and outputs, whichever way the base model stores it.
        if self.is_transposed != (view.is_transposed and view.member is None):
            whole = whole.transposed()
        return LowRank(whole.a[:, view.columns], whole.b[view.rows])


def read_peft(
    folder: Path,
    shapes: Mapping[str, Shape],
    renames: Mapping[str, str],
    find_view: Callable[[str], View | None],
    skipped: Sequence[str],
) -> Adapter:
    """Match an adapter's tensors with a model's, reading no weights. Raises FatalError on a misfit.

    The other arguments describe the model, as in its Manifest and Family.
    """
    config = read_peft_config(folder)
    adapter = Adapter(folder, config.base_model_name_or_path, is_gguf=False)

    def our_name(key: str) -> str:
        name = PREFIXES.sub("", key)
        name = name if name.startswith("lm_head.") else f"model.{name}"
        for old, new in renames.items():
            name = rename(name, old, new)
        return name

    tensors, pairs = _open(folder), {}
    stacks: defaultdict[str, list[_Pair]] = defaultdict(list)
    for pair in _list_pairs(folder, tensors):
        if (name := our_name(f"{pair.module}.weight")).endswith(".experts.weight"):
            stacks[name.removesuffix(".weight")].append(pair)
        elif not name.startswith(tuple(skipped)):
            pairs[name] = pair
    pairs |= _identify_stacks(adapter, stacks, shapes)
    _add_terms(adapter, config, pairs, shapes, find_view)
    _require_every_layer(adapter, config, shapes)

    for key, tensor in tensors.items():
        bare = _WRAPPERS.sub("", key)
        if not (_FACTOR.fullmatch(key) or our_name(bare).startswith(tuple(skipped))):
            is_saved = any(f".{module}." in f".{bare}" for module in config.modules_to_save or ())
            is_copy = is_saved and not config.ensure_weight_tying
            read = partial(getattr, tensor, "data")
            adapter.replacements[our_name(bare)] = Replacement(tensor.shape, read, is_copy)
    return adapter


def read_vocab_size(folder: Path) -> int | None:
    """Return the number of tokens in the adapter's own embedding or head, if it has either."""
    tensors = _open(folder).items()
    own = (t for key, t in tensors if _WRAPPERS.sub("", key).endswith(_ENDS) and len(t.shape) == 2)
    return next((tensor.shape[0] for tensor in own), None)


def _open(folder: Path) -> Mapping[str, LazyTensor]:
    """Return the tensors that bear on text. Those for a vision tower are not applied."""
    if not (path := next((folder / n for n in WEIGHTS_FILES if (folder / n).exists()), None)):
        raise FatalError(f"{folder} lacks the adapter's weights, {' or '.join(WEIGHTS_FILES)}")
    tensors = open_tensor_file(path)
    if any(map(WRAPPED.search, tensors)):
        tensors = {key: tensor for key, tensor in tensors.items() if TEXT_HALF.search(key)}
    # PEFT's own copy of a module in modules_to_save is the base model's.
    tensors = {key: tensor for key, tensor in tensors.items() if ".original_module." not in key}
    if not tensors:
        raise FatalError(f"{path} has no tensors")
    for key, tensor in tensors.items():
        if tensor.type not in STORED_DTYPES:
            raise FatalError(f"{path}: {key} is {tensor.type}; only BF16, F16 and F32 load")
    return tensors


def _list_pairs(folder: Path, tensors: Mapping[str, LazyTensor]) -> list[_Pair]:
    factors: defaultdict[tuple[str, bool], dict[str, LazyTensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if match := _FACTOR.fullmatch(key):
            factors[match[1], bool(match[2])][match[3]] = tensor
    pairs = []
    for (wrapped, is_embedding), both in factors.items():
        module = _WRAPPERS.sub("", wrapped)
        if missing := {"A", "B"} - both.keys():
            raise FatalError(f"{folder} lacks the tensor lora_{missing.pop()} of {module}")
        a, b = both["A"], both["B"]
        if max(len(a.shape), len(b.shape)) > 2:
            raise FatalError(f"{folder} adapts {module}, which is no matrix; {MERGE_HINT}")
        if min(len(a.shape), len(b.shape)) < 2 or a.shape[0] != b.shape[1] or 0 in a.shape:
            shapes = f"{list(a.shape)} and {list(b.shape)}"
            raise FatalError(f"{folder} is damaged: the factors of {module} are {shapes}")
        pairs.append(_Pair(module, a, b, is_transposed=is_embedding))
    return pairs


def _identify_stacks(
    adapter: Adapter, stacks: Mapping[str, Sequence[_Pair]], shapes: Mapping[str, Shape]
) -> dict[str, _Pair]:
    """Name the pairs of `target_parameters`. Only their shapes tell which parameter each adapts."""
    experts = filter(None, map(parse_expert, shapes))
    counts = Counter(module for module, _, *rest in experts if rest == ["down", "weight"])
    found, is_transposed = {}, False
    for module, pairs in stacks.items():
        if not (count := counts[module]):
            raise adapter.mismatch(f"it changes {module}, which this model lacks")
        width, units = shapes[f"{module}.0.down_proj.weight"]
        parameters = {"gate_up_proj": (2 * units, width), "down_proj": (width, units)}
        for pair in pairs:
            fits = [
                name for name, shape in parameters.items() if sorted(shape) == sorted(pair.shape)
            ]
            if not fits or pair.a.shape[0] % count:
                raise adapter.mismatch(f"its {module} are not {count} experts of {[width, units]}")
            is_transposed |= pair.shape != parameters[fits[0]]
            found[f"{module}.{fits[0]}.weight"] = replace(
                pair, num_experts=count, parameter=fits[0]
            )
    # Older releases of PEFT take every stack for [experts, inputs, outputs].
    return {name: replace(pair, is_transposed=is_transposed) for name, pair in found.items()}


def _add_terms(
    adapter: Adapter,
    config: PeftConfig,
    pairs: Mapping[str, _Pair],
    shapes: Mapping[str, Shape],
    find_view: Callable[[str], View | None],
) -> None:
    def shape_of(name: str) -> Shape | None:
        if not (pair := pairs.get(name)):
            return None
        return pair.shape if pair.parameter == "weight" else (pair.num_experts, *pair.shape)

    unused = dict.fromkeys(pairs)
    for name in shapes:
        own = find_view(name)
        views = [View(name), *([own] if own else list_stacks(name, shape_of))]
        if not (view := next((view for view in views if view.stored in pairs), None)):
            continue
        pair = pairs[view.stored]
        unused.pop(view.stored, None)
        if view.member is None:
            spans = view.spans_in(pair.shape) or []
            adapter.require_shape(name, tuple(map(len, spans)), shapes)
        adapter.terms[name] = Term(pair.rank, partial(pair.read, config, view))
    for name in unused:
        adapter.require_shape(name, pairs[name].shape, shapes)


def _require_every_layer(adapter: Adapter, config: PeftConfig, shapes: Mapping[str, Shape]) -> None:
    """Refuse an adapter of a shallower model, which no shape gives away."""
    kinds = {re.sub(r"\d+", "N", name) for name in adapter.terms}
    for name in shapes:
        is_target = config.targets_in_every_layer(name.removesuffix(".weight"))
        if is_target and name not in adapter.terms and re.sub(r"\d+", "N", name) in kinds:
            raise adapter.mismatch(f"it has nothing for {name}, though its config targets that")
