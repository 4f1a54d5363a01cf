"""Checks that torch can use this machine's driver and GPUs, and sets NCCL up for them."""

import logging
import os
import re

import torch

from llama_serve.errors import FatalError, first_line

LEAST_DRIVERS = {"12": "R525", "13": "R580"}  # by CUDA's major version
OLD_BUILD, NEW_BUILD = "cu126", "cu130"  # for compute capability 5.0 to 9.0, and 7.5 to 12.0
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

log = logging.getLogger(__name__)


def require_usable_cards(num_cards: int) -> None:
    """Raise FatalError unless torch can run kernels on the first `num_cards` GPUs.

    torch counts GPUs through NVML, which sees them whatever the driver's age or their own.
    """
    if not torch.version.cuda:  # as in a build for ROCm
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise FatalError(_explain_driver(first_line(error), torch.version.cuda)) from None
    built = [re.findall(r"(sm|compute)_(\d+)", arch)[0] for arch in torch.cuda.get_arch_list()]
    for index in range(num_cards):
        major, minor = torch.cuda.get_device_capability(index)
        earlier = [(kind, int(arch)) for kind, arch in built if int(arch) <= 10 * major + minor]
        # Machine code runs within its major version. The driver compiles PTX for any later card.
        if not any(kind == "compute" or arch // 10 == major for kind, arch in earlier):
            name, build = torch.cuda.get_device_name(index), NEW_BUILD if earlier else OLD_BUILD
            raise FatalError(
                f"torch {torch.__version__} has no kernels for GPU {index}, {name} (compute "
                f"capability {major}.{minor}); leave it out of CUDA_VISIBLE_DEVICES, "
                f"or {_install(build)}"
            )


def _explain_driver(complaint: str, cuda: str) -> str:
    if "too old" not in complaint and "insufficient" not in complaint:
        return f"CUDA cannot start: {complaint}; check the driver with nvidia-smi"
    major = cuda.partition(".")[0]
    cure = f"install driver {LEAST_DRIVERS.get(major, f'for CUDA {major}')} or later"
    if major != "12":
        cure += f", or {_install(OLD_BUILD)}"
    return f"the NVIDIA driver is too old for torch {torch.__version__} with CUDA {cuda}; {cure}"


def _install(build: str) -> str:
    version = torch.__version__.partition("+")[0]
    index = f"https://download.pytorch.org/whl/{build}"
    return f"run: pip install torch=={version}+{build} --index-url {index}"


def warn_of_card_order() -> None:
    """Name mixed cards, which CUDA numbers otherwise than nvidia-smi does.

    Setting CUDA_DEVICE_ORDER for the user would change what their CUDA_VISIBLE_DEVICES means.
    """
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if len(set(names)) > 1 and "CUDA_DEVICE_ORDER" not in os.environ:
        log.warning(
            "the GPUs differ, and CUDA numbers them fastest first: %s. To number them as "
            "nvidia-smi does, set CUDA_DEVICE_ORDER=PCI_BUS_ID",
            ", ".join(f"{index} is {name}" for index, name in enumerate(names)),
        )


def configure_nccl(num_stages: int) -> list[str]:
    """Set the variables that NCCL needs here, unless the user has. Return each as NAME=VALUE."""
    needed = {}
    if num_stages > 1:
        # A rank then has several communicators, whose kernels can deadlock if the GPU starts them
        # in another order than the host did.
        needed["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"
    allocator = ",".join(os.environ.get(name, "") for name in ALLOCATOR_VARIABLES)
    if "expandable_segments:True" in allocator.replace(" ", ""):
        # NCCL would register a graph's buffers with its peers, and fault on those that span
        # several of a segment's mappings.
        needed["NCCL_GRAPH_REGISTER"] = "0"
    return [f"{name}={os.environ.setdefault(name, value)}" for name, value in needed.items()]
