"""Run on every rank: a Llama on fairscale's layers, which saves itself as Meta's are saved.

It shares no code with the server. Beside each checkpoint it leaves what it computed.
"""

import json

import torch
from fairscale.nn.model_parallel import initialize_model_parallel, layers
from torch import nn

from tests.support.text_folders import sentencepiece_model

DIM, HEAD_DIM, VOCAB, FFN = 96, 16, 700, 352  # 352 is what PARAMS implies
PARAMS = {
    "dim": DIM,
    "n_layers": 2,
    "n_heads": 6,
    "n_kv_heads": 2,
    "multiple_of": 32,
    "ffn_dim_multiplier": 1.3,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "vocab_size": -1,
}
PROMPT = [1, *range(300, 340)]


def init(weight):
    return nn.init.normal_(weight, std=0.15)


def fan_out(outputs, gather=False):
    return layers.ColumnParallelLinear(DIM, outputs, False, gather, init_method=init)


def fan_in(inputs):
    return layers.RowParallelLinear(inputs, DIM, False, input_is_parallel=True, init_method=init)


def norm():
    module = nn.RMSNorm(DIM, PARAMS["norm_eps"])
    nn.init.normal_(module.weight, mean=1, std=0.15)
    return module


def turn(x):
    """Neighbouring dimensions are the two parts of a complex number: [heads, tokens, dim]."""
    speeds = PARAMS["rope_theta"] ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    turns = torch.exp(1j * torch.outer(torch.arange(x.shape[1]), speeds))
    return torch.view_as_real(torch.complex(x[..., 0::2], x[..., 1::2]) * turns).flatten(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        kv = PARAMS["n_kv_heads"] * HEAD_DIM
        self.attention_norm, self.ffn_norm = norm(), norm()
        self.attention = nn.ModuleDict(
            {"wq": fan_out(DIM), "wk": fan_out(kv), "wv": fan_out(kv), "wo": fan_in(DIM)}
        )
        self.feed_forward = nn.ModuleDict(
            {"w1": fan_out(FFN), "w2": fan_in(FFN), "w3": fan_out(FFN)}
        )

    def forward(self, x):
        a, f = self.attention, self.feed_forward
        h = self.attention_norm(x)
        q, k, v = (w(h).view(len(x), -1, HEAD_DIM).transpose(0, 1) for w in (a.wq, a.wk, a.wv))
        mixed = nn.functional.scaled_dot_product_attention(
            turn(q), turn(k), v, is_causal=True, enable_gqa=True
        )
        x = x + a.wo(mixed.transpose(0, 1).flatten(1))
        h = self.ffn_norm(x)
        return x + f.w2(nn.functional.silu(f.w1(h)) * f.w3(h))


class Llama(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.tok_embeddings = embedding(VOCAB, DIM, init_method=init)
        self.layers = nn.Sequential(*(Block() for _ in range(PARAMS["n_layers"])))
        self.norm, self.output = norm(), fan_out(VOCAB, gather=True)

    def forward(self, tokens):
        return self.output(self.norm(self.layers(self.tok_embeddings(torch.tensor(tokens)))))


@torch.no_grad()
def write(folder, embedding):
    torch.manual_seed(0)
    model, tokens, rank = Llama(embedding), list(PROMPT), torch.distributed.get_rank()
    for _ in range(16):
        tokens.append(model(tokens)[-1].argmax().item())
    expected = {"logits": model(PROMPT), "greedy": tokens[len(PROMPT) :]}
    folder.mkdir(exist_ok=True)
    torch.save(model.state_dict(), folder / f"consolidated.{rank:02}.pth")
    if rank == 0:
        torch.save(expected, folder / "expected.pt")
        (folder / "params.json").write_text(json.dumps(PARAMS))
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())


def write_releases(root):
    torch.distributed.init_process_group("gloo")
    initialize_model_parallel(torch.distributed.get_world_size())
    write(root / "llama2", layers.ParallelEmbedding)
    write(root / "llama3", layers.VocabParallelEmbedding)
    torch.distributed.destroy_process_group()
