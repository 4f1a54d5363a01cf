"""Send the same requests to both servers, on one model, and fail on any unlisted difference."""

import argparse
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks import assets, client
from benchmarks.servers import serve
from conformance.cases import CASES, CONTEXT, KEY, ORIGIN, SLOTS
from conformance.deliberate import DELIBERATE
from conformance.shapes import Shape, differences, shape_of


@dataclass(frozen=True)
class Program:
    words: tuple[str, ...]
    flags: str

    def command(self) -> list[str]:
        return [*self.words, *self.flags.split(), "--api-key", KEY]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("--llama-server", help="its path; default: install conda-forge's")
    peer = parser.parse_args().llama_server or install_peer()
    subprocess.run([peer, "--version"], check=True)
    gguf = str(assets.make_gguf(assets.File(assets.SMALL, "bf16")))
    theirs = survey(Program((peer, "-m", gguf), f"-np {SLOTS} -c {SLOTS * CONTEXT} --metrics"))
    limits = f"--max-batch-size {SLOTS} --max-seq-len {CONTEXT}"
    flags = f"--model {assets.SMALL} --ranks 2 --cors-origins {ORIGIN} {limits}"
    ours = survey(Program((sys.executable, "-m", "llama_serve"), flags))

    found = [(name, line) for name in CASES for line in differences(ours[name], theirs[name])]
    unlisted = [each for each in found if not any(rule.covers(*each) for rule in DELIBERATE)]
    for name, line in unlisted:
        print(f"differs (ours / llama-server's) in {name}: {line}")
    for rule in DELIBERATE:
        if not any(rule.covers(*each) for each in found):
            print(f"not seen with this build: {rule.reason}")
    num_deliberate = len(found) - len(unlisted)
    print(f"{len(CASES)} requests: {num_deliberate} deliberate differences, {len(unlisted)} others")
    return bool(unlisted)


def install_peer() -> str:
    folder = assets.CACHE / "conda-llama.cpp"
    program = Path(folder, "bin", "llama-server")
    if not program.exists():
        if not shutil.which("micromamba"):
            sys.exit("install micromamba, or give --llama-server")
        command = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "llama.cpp"]
        subprocess.run(command, check=True)
    return str(program)


def survey(program: Program) -> dict[str, Shape]:
    shapes = {}
    with serve(program) as running:
        url = f"http://{client.HOST}:{running.port}"
        for name, case in CASES.items():
            method, path = case.route.split()
            body = json.dumps(case.body).encode() if isinstance(case.body, dict) else case.body
            response = httpx.request(
                method, url + path, content=body, headers=case.headers, timeout=300, trust_env=False
            )
            shapes[name] = shape_of(response)
    return shapes


if __name__ == "__main__":
    sys.exit(main())
