"""Tiny random models with an MTP head, and what transformers' MtpModel computes with them.

Each is written with one more hidden layer, which then becomes the head's.
"""

import json
import re
from functools import cache

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.support import models, tiny_gguf

WIDTH = 96  # Each half of the head's projection is then whole blocks of Q8_0.
LINEAR, FULL = "linear_attention", "full_attention"
MIXER = "hyper_connection_mixer"
# The names that llama.cpp's converter gives a head's own modules, after `blk.N.nextn.`.
GGUF_NAMES = {
    **dict.fromkeys(("enorm", "pre_fc_norm_embedding"), "enorm"),
    **dict.fromkeys(("hnorm", "pre_fc_norm_hidden"), "hnorm"),
    **dict.fromkeys(("eh_proj", "fc"), "eh_proj"),
    **dict.fromkeys(("shared_head.norm", "norm"), "shared_head_norm"),
    f"{MIXER}.hc_norm": "hc_head_norm",
    f"{MIXER}.input_mix_weight_down": "hc_head_down",
    f"{MIXER}.input_mix_weight_up": "hc_head_up",
}


def write(name, root):
    """Write a folder, and the same model as a GGUF file if the family has one. Return the paths."""
    changes = {"hidden_size": WIDTH, "num_hidden_layers": 3}
    changes |= {} if "glm" in name else {"layer_types": [LINEAR, FULL, FULL]}
    own = _make_own_tensors(name, models.make_config(name, **changes).get_text_config())

    def add_head(writer):
        writer.add_uint32(f"{writer.arch}.nextn_predict_layers", 1)
        stored = dict(own)
        if "fc_hidden" in own:
            stored["fc"] = torch.cat([stored.pop("fc_embedding"), stored.pop("fc_hidden")], dim=1)
        for module, tensor in stored.items():
            key, q8 = f"blk.2.nextn.{GGUF_NAMES[module]}.weight", tiny_gguf.Type.Q8_0
            if module in ("fc", "eh_proj"):
                writer.add_tensor(key, gguf.quantize(tensor.numpy(), q8), raw_dtype=q8)
            else:
                writer.add_tensor(key, (tensor + ("norm" in module and "qwen" in name)).numpy())

    paths = [root / "dense"]
    if name not in models.WRAPPED and (mapping := models.VARIANTS[name].gguf):
        paths.append(tiny_gguf.write(name, mapping, root, ["F32"], add_head, changes))
    else:
        models.write_tiny(name, paths[0], **changes)
    _move_last_layer(name, paths[0], own)
    return paths


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors := {key: tensor.clone() for key, tensor in tensors.items()})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def make_bigrams(tensors):
    """Make Qwen3.5 and its head predict from the last token alone, and so alike."""
    for key, tensor in tensors.items():
        if key.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            tensor.zero_()
    tensors["mtp.fc.weight"] = torch.eye(WIDTH, 2 * WIDTH)
    tensors["mtp.pre_fc_norm_embedding.weight"].zero_()
    tensors["mtp.norm.weight"] = tensors["model.norm.weight"].clone()
    tensors["lm_head.weight"] *= 50  # It is then sure of itself.


def _make_own_tensors(name, config):
    row, square, wide = (WIDTH,), (WIDTH, WIDTH), (WIDTH, 2 * WIDTH)
    shapes = {"pre_fc_norm_embedding": row, "pre_fc_norm_hidden": row, "fc": wide, "norm": row}
    if "glm" in name:
        shapes = {"enorm": row, "hnorm": row, "eh_proj": wide, "shared_head.norm": row}
    elif "qwen4" in name:
        streams, rank = config.hc_count * WIDTH, config.hc_lowrank
        shapes = {"pre_fc_norm_embedding": row, "pre_fc_norm_hidden": (streams,)}
        shapes |= {"fc_embedding": square, "fc_hidden": square, f"{MIXER}.hc_norm": (streams,)}
        shapes[f"{MIXER}.input_mix_weight_down"] = rank, streams
        shapes[f"{MIXER}.input_mix_weight_up"] = streams, rank
    generator, tensors = torch.Generator().manual_seed(1), {}
    for module, shape in shapes.items():
        values = 0.15 * torch.randn(shape, generator=generator) + ("glm" in name and shape == row)
        if shape in (square, wide):
            q8 = tiny_gguf.Type.Q8_0
            values = torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), q8), q8))
        tensors[module] = values
    return tensors


def _move_last_layer(name, folder, own):
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {"num_hidden_layers": 2, "num_nextn_predict_layers": int("glm" in name)}
    for key in {"layer_types", "mlp_layer_types"} & text.keys():
        text[key], text[f"mtp_{key}"] = text[key][:2], text[key][2:]
    (folder / "config.json").write_text(json.dumps(config))

    def move(tensors):
        prefix = "model.layers.2" if "glm" in name else "mtp"
        for key in [*tensors] if prefix == "mtp" else ():
            tensors[re.sub(r".*\.layers\.2\.", "mtp.layers.0.", key)] = tensors.pop(key)
        tensors |= {f"{prefix}.{module}.weight": tensor for module, tensor in own.items()}

    edit_tensors(folder, move)


class Oracle:
    """As in llama.cpp, the head's first row has the first token, and zeros for a hidden state."""

    def __init__(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        config.get_text_config().num_mtp_layers = 1
        self.model = models._auto_class(config).from_pretrained(
            folder, config=config, dtype=torch.float32, experts_implementation="eager"
        )
        # That is where it looks for the head. GLM's classes list the real models' layers.
        self.model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.2\."]
        self.head = MtpModel.from_pretrained(self.model)
        self.has_axes = config.model_type.startswith(("qwen3_5", "qwen4"))
        self.states = {}
        decoder, layer = self.model.get_decoder(), self.head.layers[0]
        has_streams = hasattr(decoder, MIXER)
        self._watch("model", decoder.layers[-1] if has_streams else decoder.norm)
        self._watch("head", layer.mtp_block if has_streams else layer.post_norm)
        self.logits = cache(self.logits)

    def _watch(self, name, module):
        module.register_forward_hook(lambda _, __, output: self.states.update({name: output}))

    @torch.inference_mode()
    def logits(self, tokens, num_drafted, positions=None):
        """The head's logits after each of the last known token and the drafted ones after it."""
        num_known = len(tokens) - num_drafted
        if positions is None:
            positions = torch.arange(len(tokens))
            positions = positions.expand(3, 1, -1) if self.has_axes else positions[None]
        ids, before = torch.tensor([tokens]), slice(num_known - 1)
        self.model(ids[:, before], position_ids=positions[..., before], logits_to_keep=1)
        hidden, logits = torch.nn.functional.pad(self.states["model"], (0, 0, 1, 0)), []
        for length in range(num_known, len(tokens) + 1):
            inputs = hidden, positions[..., :length], None, ids[:, :length]
            output = self.head.forward_layer(0, *inputs)
            logits.append(self.model.lm_head(output[0, -1]))
            hidden = torch.cat([hidden, self.states["head"][:, -1:]], dim=1)
        return torch.stack(logits)
