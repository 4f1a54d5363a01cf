"""GPU memory profiling and KV cache sizing, on a fake GPU that counts this process's tensors."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llama_serve.backends.reference import ReferenceBackend
from llama_serve.config.settings import Settings
from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.scheduler import Scheduler
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.capacity import count_step_tokens
from llama_serve.engine.startup.fit import announce_weights
from llama_serve.engine.startup.warmup import warm_up
from llama_serve.errors import FatalError
from llama_serve.ipc.messages import Job, Sampling
from llama_serve.models.registry import open_model
from tests.support import drive, models
from tests.support.servers import serving, torchrun
from tests.support.tiny_gguf import open_quantized

MIB = 2**20
MARGIN = MIB // 4


class FakeGpu(TorchDispatchMode):
    """Counts memory as torch's caching allocator does: freed memory is held until `empty_cache`."""

    def __init__(self):
        super().__init__()
        self.total, self.others, self.held = 48 * MIB, 0, 0
        self._live = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if id(storage := tensor.untyped_storage()) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self.held = max(self.held, sum(self._live.values()))
        if self.held + self.others > self.total:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate\n...")
        return result

    def empty_cache(self):
        self.held = sum(self._live.values())

    def read(self, device):
        return memory.GpuMemory(self.total, self.total - self.others - self.held, self.held)


@pytest.fixture
def gpu(tiny, monkeypatch):
    gpu = FakeGpu()
    monkeypatch.setattr(memory, "read_gpu_memory", gpu.read)
    monkeypatch.setattr(memory, "GPU_MARGIN_BYTES", MARGIN)
    monkeypatch.setattr(torch.cuda, "empty_cache", gpu.empty_cache)
    with torch.inference_mode(), gpu:
        yield gpu


def load_heavily(runner, limits):
    scheduler = Scheduler(CacheManager(limits.num_blocks), limits.max_batch_size)
    budget = TokenBudget(count_step_tokens(drive.ALONE, limits.max_batch_size))
    engine = drive.OneModel(runner, scheduler, budget)
    options = {"sampling": Sampling(top_p=0.9), "num_top_logprobs": 20, "score_prompt": True}
    prompts = [[5] * 1152, *([i, 6] for i in range(63))]
    return drive.generate(engine, [Job(i, p, 1, **options) for i, p in enumerate(prompts)])


@pytest.mark.parametrize(
    ("fraction", "others", "limit"),
    [(None, 0, 0.9 * 48), (0.5, 10, 24), (1, 20, 28)],
    ids=["default", "a share", "what is free"],
)
def test_a_heavy_load_fills_the_allowance_and_no_more(gpu, tiny, fraction, others, limit):
    gpu.others = others * MIB
    settings = Settings(memory_fraction=fraction, max_seq_len=1200)
    model = drive.load(tiny, "reference")
    ((runner, limits),) = warm_up([(settings, model)])
    gpu.empty_cache()
    assert all(load_heavily(runner, limits))
    assert 0.9 * limit * MIB < gpu.held <= limit * MIB


def test_two_models_share_the_memory_left_after_activations(gpu, families):
    decoders = [drive.load(families[name], "reference") for name in ("llama2", "qwen3")]
    warm = warm_up([(Settings(max_seq_len=1200), model) for model in decoders])
    one, other = (
        sum(layer.blocks.nbytes for layer in runner.model.cache.layers.values())
        for runner, _ in warm
    )
    assert one == pytest.approx(other, rel=0.01)
    assert 0.9 * 0.9 * 48 * MIB < gpu.held <= 0.9 * 48 * MIB


def test_a_later_capture_does_not_release_earlier_activation_memory(gpu, tiny, monkeypatch):
    def capture(*arguments, capture=ReferenceBackend.capture):
        gpu.empty_cache()  # as torch.cuda.graph does
        return capture(*arguments)

    monkeypatch.setattr(ReferenceBackend, "capture", capture)
    heavy, light = Settings(max_seq_len=1200), Settings(max_seq_len=16, max_batch_size=1)
    (runner, limits), _ = warm_up([(s, drive.load(tiny, "reference")) for s in (heavy, light)])
    assert all(load_heavily(runner, limits))
    assert gpu.held <= 0.9 * 48 * MIB


def test_activations_that_do_not_fit_give_a_one_line_error(gpu, tiny):
    model = drive.load(tiny, "reference")
    gpu.total = gpu.held + 2 * MIB
    with pytest.raises(FatalError, match=r"^rank 0 has too little memory .* to warm up; .*\)$"):
        warm_up([(Settings(), model)])


def test_a_context_that_fits_only_without_activations_is_refused(gpu, tiny):
    gpu.total = 6 * MIB
    settings = Settings(max_seq_len=1200, memory_fraction=0.9)
    announce_weights(settings, open_model(tiny), drive.make_backend("reference"))
    with pytest.raises(FatalError, match="1200 tokens does not fit: free memory"):
        warm_up([(settings, drive.load(tiny, "reference"))])


@pytest.mark.parametrize("flag", ["max_seq_len", "kv_cache_tokens"])
def test_the_context_counts_before_loading(gpu, smollm, flag):
    checkpoint, ops = open_model(smollm), drive.make_backend("reference", torch.bfloat16)
    gpu.total = 400 * MIB
    announce_weights(Settings(**{flag: 4096}), checkpoint, ops)
    # 30 layers * 3 KV heads * 64 dimensions * 2 bytes, for keys and for values
    need = r"needs 256\.5 MiB for its weights and 180\.0 MiB for 8192 tokens"
    hint = r"of 400\.0 MiB is free.*--ranks.*--quantize.*--max_seq_len"
    with pytest.raises(FatalError, match=f"{need}.*{hint}"):
        announce_weights(Settings(**{flag: 8192}), checkpoint, ops)


def test_quantizing_makes_room(gpu, smollm):
    gpu.total = 200 * MIB
    ops = drive.make_backend("reference", torch.bfloat16)
    with pytest.raises(FatalError, match="--quantize"):
        announce_weights(Settings(), open_model(smollm), ops)
    announce_weights(Settings(), open_quantized(smollm, "int8"), ops)


def test_two_ranks_profile_agree_on_a_cache_size_and_leave_in_order(tiny):
    command = torchrun(2, module="tests.unit.engine.on_fake_gpus")
    with serving(command, "--model", tiny, "--backend", "reference") as server:
        # Rank 1 has 1 MiB to spare, and a block takes 3 layers * 2 * 3 heads * 12 * 16 * 4 bytes.
        assert f"KV cache of {MIB // 13_824 * 16} tokens" in server.log
        reply = server.complete(prompt=[5, 6, 7], n_predict=4, ignore_eos=True)
        assert reply["tokens"] == models.oracle_greedy(tiny, [5, 6, 7], 4)
        server.process.terminate()
        server.wait_gone(30)
        assert server.log.count("leaving: runners at the last wait 1, now 0") == 2
