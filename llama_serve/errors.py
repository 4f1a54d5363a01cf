"""The faults that are not our own bugs. Their messages are shown to people as they are."""


class FatalError(Exception):
    """The server cannot start or go on. The message is one line that names the cause."""


class UnsupportedModelError(FatalError):
    """A model's files are sound, but ask for something that the ranks do not compute."""


class GraphMismatchError(FatalError):
    """A captured step disagrees with an eager one. All ranks raise it, with their devices idle."""


class InputError(Exception):
    """One request cannot be served as sent. The message names the field at fault."""


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote inside one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
