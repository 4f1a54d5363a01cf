"""All that a model which sees has in the API server."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from llama_serve.api.core.engine_client import EngineLink
from llama_serve.api.core.vision.reader import ImageReader
from llama_serve.api.core.vision.rows import RowCache
from llama_serve.api.core.vision.tower import Tower
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError, needs_more_room
from llama_serve.host import total_memory_bytes
from llama_serve.ipc.messages import Load, Ready
from llama_serve.text.tokenizers.base import Tokenizer

MAX_MEMORY_SHARE = 1 / 8  # of the host's, for one model's cached rows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vision:
    reader: ImageReader
    rows: RowCache
    device: str  # of the tower

    @classmethod
    def of(cls, tower: Tower, link: EngineLink, model_id: int, limits: Ready) -> "Vision":
        """An image whose KV has been evicted is old, so rows are kept for as many tokens as KV."""
        max_bytes = limits.kv_cache_tokens * tower.ready.row_bytes
        max_bytes = min(max_bytes, int(MAX_MEMORY_SHARE * total_memory_bytes()))
        rows = RowCache(tower, link.tell, model_id, max_bytes)
        return cls(ImageReader(tower), rows, tower.ready.device)


def start_tower(
    load: Load,
    settings: Settings,
    tokenizer: Tokenizer,
    is_abandoned: Callable[[], bool],
    can_evict: bool = False,  # Then a lack of room is an error, which the caller may mend.
) -> Tower | None:
    """Start a decoder's vision tower, if it has one. Only one that --mmproj names must load."""
    if not load.tower:
        return None
    log.info("loading the vision tower of %s", load.name)
    try:
        tower = Tower(load, settings, is_abandoned)
        markers = tower.ready.markers
        for marker in (markers.placeholder, markers.row):
            if marker not in tokenizer.markers:
                tower.close()
                raise FatalError(f"its tokenizer lacks the control token {marker}")
        return tower
    except FatalError as error:
        if load.tower.is_required or (can_evict and needs_more_room(error)) or is_abandoned():
            raise
        log.warning("%s serves text alone, as with --no_mmproj: %s", load.name, error)
        return None
