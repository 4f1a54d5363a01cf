"""One rank from start to exit: join the process group, load the models, warm up and serve."""

import logging
import os
from functools import partial

import torch

from llama_serve.config.settings import Settings
from llama_serve.engine import loop
from llama_serve.engine.model_changes import ModelDriver
from llama_serve.engine.rank_models import RankModels
from llama_serve.engine.startup.backend import choose_device, list_possible_decoders
from llama_serve.engine.startup.cards import configure_nccl, warn_of_card_order
from llama_serve.engine.startup.discover import find_decoders
from llama_serve.ipc.messages import ToEngine
from llama_serve.ipc.pipe import Pipe
from llama_serve.parallel import deadlines
from llama_serve.parallel.deadlines import STALL_HINT, startup_deadline
from llama_serve.parallel.group import LOADING_TIMEOUT_S, Group
from llama_serve.parallel.links import check_links
from llama_serve.parallel.watchdog import Watchdog

log = logging.getLogger(__name__)


@torch.inference_mode()
def serve(settings: Settings, watchdog: Watchdog, pipe: Pipe[ToEngine] | None) -> None:
    """Run this rank until shutdown. Only rank 0 has a `pipe`, which leads to the API server."""
    with startup_deadline("meet", settings, watchdog, STALL_HINT):
        world = Group.meet(settings.startup_timeout)
    world.set_timeout(LOADING_TIMEOUT_S)
    found = find_decoders(settings, world, pipe)
    decoders = [*(model.settings for model in found), *list_possible_decoders(settings)]
    device = choose_device(decoders, int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda":
        _prepare_gpus(settings, world)
    with startup_deadline("connect", settings, watchdog, STALL_HINT):
        group = world.divide(device, settings.pipeline, settings.startup_timeout)
        check_links(group, group)  # now, since loading may take minutes
    rank = RankModels(settings, group, watchdog)
    rank.load_first(found)
    found.clear()  # It holds the models' files open.
    if pipe:
        _drive(rank, settings, group, watchdog, pipe)
    else:
        watchdog.is_serving = True
        rank.follow()
    rank.close()


def _prepare_gpus(settings: Settings, world: Group) -> None:
    variables = configure_nccl(settings.pipeline) if world.world_size > 1 else []
    if os.environ.get("LOCAL_RANK", "0") == "0":
        warn_of_card_order()
        if variables:
            log.info("NCCL runs with %s", " and ".join(variables))


def _drive(
    rank: RankModels, settings: Settings, group: Group, watchdog: Watchdog, pipe: Pipe[ToEngine]
) -> None:
    for ready in [model.ready for model in rank.models.values()]:
        pipe.send(ready)
    watchdog.is_serving = True  # The API server expects a Drain only after the last Ready.
    heartbeat_s = min(settings.collective_timeout / 4, 2.0)
    deadline = partial(deadlines.step_deadline, settings, group, watchdog)
    driver = ModelDriver(rank, group, pipe, deadline)

    def should_stop() -> bool:
        return watchdog.hurried

    loop.driver_loop(
        group, driver.engine, driver.compilers, pipe, should_stop, heartbeat_s, deadline, driver
    )
    driver.engine.models.clear()
