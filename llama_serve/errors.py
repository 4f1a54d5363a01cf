"""The faults that are not our own bugs. Their messages are shown to people as they are."""


class FatalError(Exception):
    """The server cannot start or go on. The message is one line that names the cause."""


class UnsupportedModelError(FatalError):
    """A model's files are sound, but ask for something that the ranks do not compute."""


class NoTokenizerError(FatalError):
    """A model's files have no tokenizer that can be used."""

    def __init__(self, reason: str, substitute: str) -> None:
        super().__init__(f"{reason}; name {substitute} with --tokenizer_path")
        self.reason = reason  # for a model to which that flag does not apply


class NoRoomError(FatalError):
    """A model does not fit in the memory that is free."""

    def __init__(self, reason: str, is_hopeless: bool = False) -> None:
        super().__init__(reason)
        self.is_hopeless = is_hopeless  # It would not fit even alone.


class PeerError(FatalError):
    """Another rank has died, or is not answering."""


class LoadError(FatalError):
    """A model has failed to load. All ranks raise it together, so the server can go on."""

    def __init__(self, reason: str, lacks_room: bool = False) -> None:
        super().__init__(reason)
        self.lacks_room = lacks_room  # Unloading another model may help.


class GraphMismatchError(FatalError):
    """A captured step disagrees with an eager one. All ranks raise it, with their devices idle."""


class InputError(Exception):
    """One request cannot be served as sent. The message names the field at fault."""


def needs_more_room(error: BaseException) -> bool:
    """Whether a model failed to load in a way that unloading another may cure."""
    if isinstance(error, LoadError):
        return error.lacks_room
    return isinstance(error, NoRoomError) and not error.is_hopeless


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote inside one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
