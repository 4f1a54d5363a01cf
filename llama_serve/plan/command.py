"""The command's flags and exit status. torch is imported only once the flags are read."""

import argparse
import re

from llama_serve.command_line import parse_flags
from llama_serve.errors import FatalError

CARD_SIZES = re.compile(
    r"(?:([1-9][0-9]{0,2})x)?([0-9]{1,4}(?:\.[0-9]+)?)(?:gi?b?)?", re.IGNORECASE
)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="llama-serve plan",
        usage="%(prog)s [--cards SIZES] [the server's flags]",
        description="Print each rank's weights, KV cache and recurrent state, and the context that "
        "fits, or what to change. It reads only the models' headers, and downloads no weights. "
        "The exit status is 1 if a model does not fit.",
        allow_abbrev=False,
        add_help=False,  # argparse would read llama-server's -hf as -h.
    )
    parser.add_argument(
        "--cards",
        metavar="SIZES",
        help="plan for idle GPUs of these sizes in GB, such as 24,24,12 or 4x80, and not for this "
        "machine",
    )
    if {"-h", "--help"} & set(arguments):
        parser.print_help()
        return 0
    own, rest = parser.parse_known_args(arguments)
    cards, settings = read_cards(own.cards) if own.cards is not None else [], parse_flags(rest)

    from llama_serve.plan.report import print_plan

    return 0 if print_plan(settings, cards) else 1


def read_cards(text: str) -> list[float]:
    """Return each card's size in GB."""
    sizes = []
    for item in text.split(","):
        if not (match := CARD_SIZES.fullmatch(item.strip())) or float(match[2]) < 1:
            raise FatalError(
                "bad --cards: give sizes in GB, from 1 to 9999, as in 24,24,12 or 4x80"
            )
        sizes += [float(match[2])] * int(match[1] or 1)
    return sizes
