"""Tiny random vision models in folders like the published ones, and transformers' view of them."""

import copy
import io
import json
from dataclasses import dataclass, field
from functools import cache, lru_cache
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tests.support.models import is_factor
from tests.support.shapes import VARIANTS
from tests.support.text_folders import CORPUS, write_folder

VOCAB_SIZE, HIDDEN_SIZE = 701, 72


def _template(start, turn_start, turn_end, reply_start, image, text="part.text"):
    """A chat template from Jinja expressions. It writes `image` for each image part."""
    return (
        "{{ START }}{% for message in messages %}{{ TURN_START }}"
        "{% for part in ([{'type': 'text', 'text': message.content}]"
        " if message.content is string else message.content or []) %}"
        "{% if part.type == 'image' %}{{ IMAGE }}{% elif part.type == 'text' %}{{ TEXT }}"
        "{% endif %}{% endfor %}{{ TURN_END }}{% endfor %}"
        "{% if add_generation_prompt %}{{ REPLY }}{% endif %}".replace("TURN_START", turn_start)
        .replace("TURN_END", turn_end)
        .replace("START", start)
        .replace("REPLY", reply_start)
        .replace("IMAGE", repr(image))
        .replace("TEXT", text)
    )


@dataclass(frozen=True)
class Kind:
    """What the families with one kind of tower have in common."""

    image: str  # what the template writes for an image
    template: str
    controls: list  # The first three are the pad, start and end tokens: ids 0, 1 and 2.
    token_ids: dict  # config.json's keys, and the tokens whose ids they hold
    config: dict
    preprocessor: dict
    processor: dict = field(default_factory=dict)
    tokenizer: dict = field(default_factory=dict)
    adds_bos: bool = False


_SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
_SIGLIP |= {"num_hidden_layers": 2, "patch_size": 4}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_GEMMA_ROLE = r"('model' if message.role == 'assistant' else message.role) + '\n'"

# Up to 3 x 3 crops of 16 pixels and the whole image, each of 4 rows.
SMOLVLM = Kind(
    image="<image>",
    template=_template(
        "'<|im_start|>'",
        "message.role | capitalize + (':' if message.content is not string and message.content"
        " and message.content[0].type == 'image' else ': ')",
        r"'<end_of_utterance>\n'",
        "'Assistant:'",
        "<image>",
    ),
    controls=["<|endoftext|>", "<|im_start|>", "<end_of_utterance>", "<image>", "<global-img>"]
    + ["<fake_token_around_image>"]
    + [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
    token_ids={"image_token_id": "<image>", "pad_token_id": "<|endoftext|>"},
    config={"vision_config": _SIGLIP | {"image_size": 16}, "scale_factor": 2},
    preprocessor=_HALVES | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
    processor={"image_seq_len": 4},
)
# A row for each 8 x 8 pixels, and from 4 to 48 rows.
QWEN = Kind(
    image="<|vision_start|><|image_pad|><|vision_end|>",
    template=_template(
        "''",
        r"'<|im_start|>' + message.role + '\n'",
        r"'<|im_end|>\n'",
        r"'<|im_start|>assistant\n'",
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
    controls=[
        "<|endoftext|>",
        "<|im_start|>",
        "<|im_end|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
    ],
    token_ids={"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
    | {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"},
    config={
        "vision_config": {"hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "depth": 2}
        | {"patch_size": 4, "num_position_embeddings": 36, "out_hidden_size": HIDDEN_SIZE}
    },
    preprocessor=_HALVES
    | {"size": {"shortest_edge": 4 * 64, "longest_edge": 48 * 64}}
    | {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2},
)
# Always 25 rows, which is more than the sliding window of 19.
GEMMA3 = Kind(
    image="<start_of_image>",
    template=_template(
        "bos_token",
        f"'<start_of_turn>' + {_GEMMA_ROLE}",
        r"'<end_of_turn>\n'",
        r"'<start_of_turn>model\n'",
        "<start_of_image>",
        "part.text | trim",
    ),
    controls=[
        "<pad>",
        "<bos>",
        "<end_of_turn>",
        "<start_of_turn>",
        "<start_of_image>",
        "<end_of_image>",
        "<image_soft_token>",
    ],
    token_ids={"image_token_index": "<image_soft_token>"}
    | {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"},
    config={
        "vision_config": _SIGLIP | {"image_size": 40, "vision_use_head": False},
        "mm_tokens_per_image": 25,
    },
    preprocessor=_HALVES | {"size": {"height": 40, "width": 40}, "do_pan_and_scan": None},
    processor={"image_seq_length": 25},
    tokenizer={"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    | {"image_token": "<image_soft_token>"},
    adds_bos=True,
)
# Up to 70 rows, the least that the preprocessor takes.
GEMMA4 = Kind(
    image="<|image|>",
    template=_template(
        "bos_token",
        f"'<|turn>' + {_GEMMA_ROLE}",
        r"'<turn|>\n'",
        r"'<|turn>model\n'",
        "<|image|>",
        "part.text | trim",
    ),
    controls=[
        "<pad>",
        "<bos>",
        "<turn|>",
        "<|turn>",
        "<|image>",
        "<image|>",
        "<|image|>",
        "<|audio>",
        "<audio|>",
        "<|audio|>",
        "<|video|>",
    ],
    token_ids={"image_token_id": "<|image|>", "boi_token_id": "<|image>"}
    | {"eoi_token_id": "<image|>", "video_token_id": "<|video|>", "audio_token_id": "<|audio|>"},
    config={
        "vision_config": _SIGLIP
        | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2}
        | {"position_embedding_size": 256}
    },
    preprocessor={"patch_size": 2, "max_soft_tokens": 70, "pooling_kernel_size": 3},
    processor={"image_seq_length": 70},
    tokenizer={"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
)


@dataclass(frozen=True)
class Tiny:
    kind: Kind
    variant: str  # the text half, from a family's `tiny`
    processor: str  # transformers' classes, less their endings
    image_processor: str
    text: dict = field(default_factory=dict)  # changes to the two halves' configs
    vision: dict = field(default_factory=dict)


# A low base, so that a wrong position on any of the three axes shows in the logits.
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
_MROPE = {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_CLIPPED, _STANDARDIZED = {"use_clipped_linears": True}, {"standardize": True}

# By name. The part before a hyphen is the model type.
VISION_MODELS = {
    "idefics3": Tiny(SMOLVLM, "llama2", "Idefics3", "Idefics3", {"num_key_value_heads": 3}),
    "smolvlm": Tiny(SMOLVLM, "llama2", "SmolVLM", "SmolVLM", {"num_key_value_heads": 3}),
    "qwen3_5": Tiny(QWEN, "qwen3_5_text", "Qwen3VL", "Qwen2VL", _MROPE),
    "qwen3_5_moe": Tiny(QWEN, "qwen3_5_moe_text", "Qwen3VL", "Qwen2VL", _MROPE),
    "qwen4": Tiny(QWEN, "qwen4_text", "Qwen3VL", "Qwen2VL", _MROPE),
    "qwen4_moe": Tiny(QWEN, "qwen4_moe_text", "Qwen3VL", "Qwen2VL", _MROPE),
    "qwen4_exp": Tiny(
        QWEN, "qwen4_moe_text", "Qwen3VL", "Qwen2VL", _MROPE | {"model_type": "qwen4_exp_text"}
    ),
    "gemma3": Tiny(GEMMA3, "gemma3_text", "Gemma3", "Gemma3"),
    # As the large models are: both ways, and no per-layer embeddings. The small are the opposite.
    "gemma4": Tiny(GEMMA4, "gemma4_text", "Gemma4", "Gemma4", _BOTH_WAYS, _STANDARDIZED),
    "gemma4-e2b": Tiny(GEMMA4, "gemma4_text-e2b", "Gemma4", "Gemma4", {}, _CLIPPED),
    "gemma4-causal": Tiny(GEMMA4, "gemma4_text", "Gemma4", "Gemma4"),
    "gemma4-e2b-both-ways": Tiny(GEMMA4, "gemma4_text-e2b", "Gemma4", "Gemma4", _BOTH_WAYS),
}


class VisionFolders(dict):
    """The folder of each of VISION_MODELS, by name. A model is written when first asked for."""

    def __init__(self, root):
        super().__init__()
        self.root = root

    def __missing__(self, name):
        self[name] = write_vision_model(name, self.root / name)
        return self[name]


def write_vision_model(name, folder, text=None, vision=None, **save_options):
    """`text` and `vision` change the two halves' configs."""
    tiny = VISION_MODELS[name]
    kind, model_type = tiny.kind, name.partition("-")[0]
    values = copy.deepcopy(kind.config)
    values["vision_config"] |= tiny.vision | (vision or {})
    values["text_config"] = copy.deepcopy(
        {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        | VARIANTS[tiny.variant].tiny_values(tiny.variant)
        | tiny.text
        | (text or {})
    )
    values |= {key: kind.controls.index(token) for key, token in kind.token_ids.items()}
    config = transformers.AutoConfig.for_model(model_type, **values)
    _random_model(config).save_pretrained(folder, **save_options)

    processor = {"processor_class": f"{tiny.processor}Processor"}
    preprocessor = {"image_processor_type": f"{tiny.image_processor}ImageProcessor"}
    preprocessor |= kind.preprocessor
    pad, bos, eos = kind.controls[:3]
    files = {
        "tokenizer.json": _tokenizer_json(tuple(kind.controls), kind.adds_bos),
        "tokenizer_config.json": {"pad_token": pad, "eos_token": eos}
        | {"bos_token": None if kind is QWEN else bos, "extra_special_tokens": kind.tokenizer}
        | {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    if kind is GEMMA4:  # transformers 5 saves one file for all of a processor's parts.
        files["processor_config.json"] = processor | kind.processor
        files["processor_config.json"] |= {"image_processor": preprocessor}
    else:
        files["preprocessor_config.json"] = processor | preprocessor
        if kind.processor:
            files["processor_config.json"] = processor | kind.processor
    if kind in (SMOLVLM, GEMMA3):
        files["chat_template.json"] = {"chat_template": kind.template}
    else:
        files["chat_template.jinja"] = kind.template
    if kind is GEMMA3:
        files["tokenizer_config.json"] |= {"chat_template": kind.template, "add_bos_token": True}
    return write_folder(folder, files)


def _random_model(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for key, tensor in model.state_dict().items():
        if key.endswith(("put_min", "put_max")):  # Gemma 4's bounds, which should clip a little
            tensor.uniform_(1, 2).mul_(1 if key.endswith("max") else -1)
        elif tensor.is_floating_point():
            is_zero_centred = not tensor.any()
            tensor.normal_(mean=is_factor(key) and not is_zero_centred, std=0.15)
    return model.eval()


@cache
def _tokenizer_json(controls, adds_bos):
    """Byte-level BPE, with a token for every id. Runs of newlines are tokens too."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=list(controls),
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS + ["\n\n", "\n\n\n"] * 200, trainer)
    if adds_bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            f"{controls[1]} $A", special_tokens=[(controls[1], 1)]
        )
    return tokenizer.to_str()


def make_image(seed, width=40, height=28):
    """Blotches of colour with fine noise: no two seeds, and no two parts of one image, agree."""
    random = np.random.default_rng(seed)
    blotches = Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8))
    noise = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
    return Image.blend(blotches.resize((width, height)), noise, 0.25)


def image_file(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def load_processor(folder):
    """transformers' Processor, with its PIL image processor. It takes published folders too.

    The parts for video and audio need torchvision or num2words, and are left out.
    """
    files = {path.name: path.read_text() for path in folder.glob("*processor_config.json")}
    values = json.loads(files.get("processor_config.json", "{}"))
    preprocessor = values.get("image_processor") or json.loads(files["preprocessor_config.json"])
    name = (preprocessor | values)["processor_class"]
    parts = {key: values[key] for key in ("image_seq_len", "image_seq_length") if key in values}
    image_processor = getattr(transformers, f"{preprocessor['image_processor_type']}Pil")
    parts["image_processor"] = image_processor.from_pretrained(folder)
    parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder)
    if (path := folder / "chat_template.json").exists():
        parts["chat_template"] = json.loads(path.read_text())["chat_template"]
    else:
        parts["chat_template"] = (folder / "chat_template.jinja").read_text()

    processor = getattr(transformers, name)
    with (
        mock.patch.object(processor, "check_argument_for_proper_class"),
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        return processor(**dict.fromkeys(processor.get_attributes()) | parts)


_processor = lru_cache(maxsize=16)(load_processor)


def oracle_prompt(folder, messages):
    """The template's text. An image part is {"type": "image"}."""
    processor = _processor(folder)
    return processor.tokenizer.apply_chat_template(
        messages, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
    )


def oracle_inputs(folder, text, images):
    """The whole model's keyword arguments. `text` has its Kind's `image` for each PIL image."""
    images = [list(images)] if images else None
    processor = _processor(folder)
    return dict(processor(text=text, images=images, add_special_tokens=False, return_tensors="pt"))


@lru_cache(maxsize=4)
def oracle_model(folder):
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, **options).eval()


@torch.inference_mode()
def oracle_logits(folder, inputs):
    """[tokens, vocabulary]"""
    return oracle_model(folder)(**inputs).logits[0]


@torch.inference_mode()
def oracle_rows(folder, inputs):
    """What the text model is given in the places of all images' tokens: [rows, hidden_size]."""
    model, given = oracle_model(folder), {}
    decoder = getattr(model.model, "language_model", None) or model.model.text_model
    hook = decoder.register_forward_pre_hook(
        lambda module, args, kwargs: given.update(kwargs), with_kwargs=True
    )
    with hook:
        model(**inputs)
    return given["inputs_embeds"][inputs["input_ids"] == model.config.image_token_id]


def oracle_greedy(folder, inputs, count):
    """The new tokens of transformers' own `generate`, past any end token."""
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    ids = oracle_model(folder).generate(**inputs, **options)
    return ids[0, inputs["input_ids"].shape[1] :].tolist()
