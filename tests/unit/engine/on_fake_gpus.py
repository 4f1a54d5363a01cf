"""Run under torchrun: the server on fake GPUs, where each rank has less memory than the last."""

import gc
import os

from llama_serve import cli
from llama_serve.engine.runner import Runner
from llama_serve.engine.startup import memory
from llama_serve.parallel.group import Group


def count_runners():
    return sum(type(thing) is Runner for thing in gc.get_objects())


def main():
    free = memory.GPU_MARGIN_BYTES + 2**20 * (2 - int(os.environ["RANK"]))
    memory.read_gpu_memory = lambda _: memory.GpuMemory(total=2**40, free=free, held=0)
    at_waits, leave = [], Group.leave

    def report_and_leave(group):
        print(
            f"leaving: runners at the last wait {at_waits[-1]}, now {count_runners()}", flush=True
        )
        leave(group)

    Group.synchronize = lambda _: at_waits.append(count_runners())
    Group.leave = report_and_leave
    cli.main()


if __name__ == "__main__":
    main()
