"""Which of a request's images the model gets, and what becomes of a bad one."""

from collections.abc import Sequence
from contextlib import suppress

from llama_serve.api.core.catalog import ServedModel
from llama_serve.api.core.conversation import ImageSource, Turn
from llama_serve.config.limits import MAX_IMAGES, check_limit
from llama_serve.errors import InputError
from llama_serve.text.chat.images import Image

# Past MAX_IMAGES the oldest are left out, so many at once that the prefix cache seldom misses.
DROP_STEP = MAX_IMAGES // 4


def read_new_images(model: ServedModel, sources: Sequence[ImageSource], field: str) -> list[Image]:
    """Read images that the client has just sent. A bad one is an error."""
    if not model.vision:
        raise InputError(f"{field}: this model cannot see images; send text only")
    check_limit(field, len(sources), "images", MAX_IMAGES)
    images = []
    for number, source in enumerate(sources, 1):
        try:
            images.append(model.vision.reader.read(source.text))
        except InputError as error:
            raise InputError(f"{field}: image {number} {error}") from None
    return images


def read_images(model: ServedModel, turns: Sequence[Turn]) -> Sequence[Turn]:
    """Return the turns with an Image for each source that the model gets. The rest are omitted."""
    if not model.vision:
        return turns
    parts = [[*turn.parts] for turn in turns]
    history, num_new = [], 0  # the places of the images that cannot be refused
    for turn, own in zip(turns, parts, strict=True):
        sources = {i: part for i, part in enumerate(own) if isinstance(part, ImageSource)}
        if turn.role == "user" and turn.can_be_refused:
            images = read_new_images(model, [*sources.values()], turn.field)
            for index, image in zip(sources, images, strict=True):
                own[index] = image
            num_new += len(images)
        elif turn.role in ("user", "tool"):
            history += [(own, index, source) for index, source in sources.items()]
        elif sources and turn.can_be_refused:
            raise InputError(f"{turn.field}: only a user or a tool can send images")
    num_steps = -(-max(len(history) + num_new - MAX_IMAGES, 0) // DROP_STEP)
    for own, index, source in history[num_steps * DROP_STEP :]:
        with suppress(InputError):
            own[index] = model.vision.reader.read(source.text)
    return [turn._replace(parts=own) for turn, own in zip(turns, parts, strict=True)]
