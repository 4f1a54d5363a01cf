"""Runs a launcher as `python -m` would, except that torchrun forks its ranks and does not exec.

Each rank is still the launcher's child, with its own session and environment, and runs from the top
of its module. It is only spared the import of torch, which is most of what a tiny server costs.

usage: forking_launcher.py MODULE [ARGUMENT...]
"""

import gc
import importlib
import logging
import os
import runpy
import signal
import subprocess
import sys
import traceback
from functools import partial

PRELOADED = ["fairscale", "llama_serve.engine.startup.serve"]
REAL_POPEN = subprocess.Popen.__init__


def run_module(name, *arguments):
    sys.argv[1:] = arguments
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def popen(self, args, *more, **options):
    """Popen calls `preexec_fn` in the child, once that has its session and its streams."""
    if "TORCHELASTIC_RUN_ID" in (options.get("env") or {}):
        for name in PRELOADED:
            importlib.import_module(name)
        gc.freeze()
        gc.enable()
        options["preexec_fn"] = partial(be_rank, args[args.index("-m") + 1 :], options["env"])
    REAL_POPEN(self, args, *more, **options)


def be_rank(words, env):
    status = 1
    try:
        forget_the_launcher(env)
        run_module(*words)
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        if isinstance(status, str):
            print(status, file=sys.stderr)
        os._exit(status if isinstance(status, int) else 1)


def forget_the_launcher(env):
    """What exec and a new interpreter would have reset."""
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    gc.freeze()  # A finalizer would close a descriptor whose number is in use again.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # Popen returns when one of these closes.
    os.environ.clear()
    os.environ.update(env)
    sys.modules["torch"].set_num_threads(int(env.get("OMP_NUM_THREADS", 1)))
    subprocess.Popen.__init__ = REAL_POPEN
    logging.disable(logging.NOTSET)
    logging.getLogger("llama_serve").handlers.clear()


if __name__ == "__main__":
    sys.path[0] = ""
    gc.disable()  # until the first rank, as it would only walk torch's modules again and again
    subprocess.Popen.__init__ = popen
    run_module(*sys.argv[1:])
