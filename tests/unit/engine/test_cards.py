"""What is said of a driver and its GPUs, with torch's view of them mocked."""

import os

import pytest
import torch

from llama_serve.check import suite
from llama_serve.config.settings import Settings
from llama_serve.engine.startup import cards
from llama_serve.engine.startup.backend import choose_device
from llama_serve.errors import FatalError
from llama_serve.launch import launcher

CAPABILITIES = {"P40": (6, 1), "V100": (7, 0), "T4": (7, 5), "3060": (8, 6), "4090": (8, 9)}
CAPABILITIES |= {"5090": (12, 0), "next": (13, 0)}
BUILDS = {
    "13.0": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120",
    "12.6": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90a",
}
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update"


@pytest.fixture
def box(monkeypatch):
    def plug_in(*names, cuda="13.0", complaint=None):
        def init():
            if complaint:
                raise RuntimeError(complaint)

        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
        monkeypatch.setattr(torch.cuda, "get_arch_list", BUILDS[cuda].split)
        monkeypatch.setattr(torch.cuda, "get_device_name", names.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda i: CAPABILITIES[names[i]])

    monkeypatch.setattr(os, "environ", {})
    return plug_in


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["4090"] * 2, {"complaint": TOO_OLD}, r"too old .* R580 or later, or .*whl/cu126$"),
        (["4090"], {"complaint": TOO_OLD, "cuda": "12.6"}, r"too old .* R525 or later$"),
        (["4090"], {"complaint": "Error 802: system not yet initialized"}, "802.*nvidia-smi"),
        (["V100"] * 2, {}, r"GPU 0, V100 \(compute capability 7.0\).*whl/cu126$"),
        (["4090", "P40"], {}, "GPU 1, P40 .*CUDA_VISIBLE_DEVICES.*whl/cu126$"),
        (["5090"], {"cuda": "12.6"}, "GPU 0, 5090 .*whl/cu130$"),
    ],
)
def test_a_driver_or_card_that_torch_cannot_use_stops_the_launcher_and_the_check(
    box, tiny, monkeypatch, names, options, expected
):
    box(*names, **options)
    monkeypatch.setattr(launcher, "_keep_running", lambda *_: pytest.fail("the ranks started"))
    with pytest.raises(FatalError, match=expected):
        launcher.launch(Settings(model=str(tiny), port=0), [])
    with pytest.raises(FatalError, match=expected):
        suite.choose_target("auto", "auto", is_quick=True)


def test_only_the_cards_in_use_must_be_usable(box):
    box("T4", "4090", "5090", "next", "P40")
    assert choose_device([Settings()], 3) == torch.device("cuda", 3)
    box("V100", "P40", "4090", cuda="12.6")
    assert choose_device([Settings()], 2) == torch.device("cuda", 2)
    assert suite.choose_target("auto", "auto", is_quick=True).dtype == torch.float16
    box("4090", complaint=TOO_OLD)
    assert choose_device([Settings(backend="cpu")], 0) == torch.device("cpu")


def test_mixed_cards_are_named_unless_their_order_is_set(box, caplog):
    box("4090", "4090")
    cards.warn_of_card_order()
    assert not caplog.records
    box("4090", "3060")
    cards.warn_of_card_order()
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    cards.warn_of_card_order()
    (line,) = caplog.messages
    assert "0 is 4090, 1 is 3060" in line
    assert line.endswith("CUDA_DEVICE_ORDER=PCI_BUS_ID")


@pytest.mark.parametrize(
    ("given", "num_stages", "expected"),
    [
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, 1, []),
        ({}, 2, ["NCCL_LAUNCH_ORDER_IMPLICIT=1"]),
        ({"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, 2, ["NCCL_LAUNCH_ORDER_IMPLICIT=0"]),
        ({"PYTORCH_ALLOC_CONF": "a:1, expandable_segments: True"}, 1, ["NCCL_GRAPH_REGISTER=0"]),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, 1, ["NCCL_GRAPH_REGISTER=0"]),
    ],
)
def test_nccls_variables_are_set_unless_the_user_has(box, given, num_stages, expected):
    os.environ.update(given)
    assert cards.configure_nccl(num_stages) == expected
    assert [f"{k}={v}" for k, v in os.environ.items() if k.startswith("NCCL")] == expected
