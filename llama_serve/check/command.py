"""The command's flags and exit status. torch is imported only once the flags are read."""

import argparse
import time
from typing import NoReturn

from llama_serve.check.table import print_table
from llama_serve.errors import FatalError

TIME_LIMIT_S = 525  # which leaves a little of 9 minutes for starting and stopping


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FatalError(f"{message}; see llama-serve check --help")


def main(arguments: list[str]) -> int:
    deadline = time.monotonic() + TIME_LIMIT_S
    parser = _Parser(
        prog="llama-serve check",
        description="Compare a back end's kernels and a whole model with the reference back end, "
        "on one rank and on every GPU, talk to a server over HTTP, and time a GPU. It needs no "
        "files and no network, and ends within 9 minutes. The exit status is 1 if a row fails.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--backend",
        choices=["auto", "cpu", "cuda", "reference"],
        default="auto",
        help="auto: cuda if there is a GPU, else cpu",
    )
    parser.add_argument(
        "--dtype",
        choices=["auto", "bfloat16", "float16", "float32"],
        default="auto",
        help="auto: bfloat16 where it runs, else float16",
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, and no timing")
    flags = parser.parse_args(arguments)

    from llama_serve.check.suite import choose_target, plan
    from llama_serve.check.supervisor import run

    target = choose_target(flags.backend, flags.dtype, flags.quick)
    return 0 if print_table(run(target, plan(target), deadline)) else 1
