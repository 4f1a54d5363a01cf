"""Check vision towers in mmproj files that llama.cpp's own converter wrote.

Each tiny random vision model is converted in every type. Our rows for an image from that file are
compared with those that transformers gives the text model from the folder.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks import assets
from llama_serve.config.settings import Settings
from llama_serve.hf_worker.vision.loading import load_tower, open_source
from tests.support.mmproj_files import write_vision_model
from tests.support.vision_models import VISION_MODELS, make_image, oracle_inputs, oracle_rows

# The converter lacks Qwen4's other classes, whose towers are the same.
NAMES = "idefics3", "smolvlm", "qwen3_5", "qwen3_5_moe", "qwen4_exp", "gemma3", "gemma4"
NAMES += ("gemma4-e2b",)
# Relative errors. Even in f32, the converter rounds Gemma 3's projection to f16.
TOLERANCES = {"f32": 1e-3, "f16": 5e-3, "bf16": 5e-2, "q8_0": 5e-2}
# One process converts to every type, since its imports take longer than that.
CONVERT = """
import sys
source, folder, *types = sys.argv[1:]
sys.path.insert(0, source)
import convert_hf_to_gguf
for type in types:
    file = f"{folder}/mmproj-{type}.gguf"
    sys.argv[1:] = folder, "--mmproj", "--outtype", type, "--outfile", file
    convert_hf_to_gguf.main()
"""
IMAGE = make_image(0)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.mmproj", description=__doc__)
    parser.add_argument("source", type=Path, help="a checkout of llama.cpp")
    source = parser.parse_args().source
    transformers.logging.disable_progress_bar()
    print(f"{'relative error in':20}" + "".join(f"{type:>10}" for type in TOLERANCES))
    num_failed = 0
    for name in NAMES:
        with tempfile.TemporaryDirectory() as folder:
            errors = compare(name, Path(folder), source)
        is_wrong = not all(errors[type] <= limit for type, limit in TOLERANCES.items())
        figures = "".join(f"{error:10.1e}" for error in errors.values())
        print(f"{name:20}{figures}{'  WRONG' * is_wrong}", flush=True)
        num_failed += is_wrong
    return int(num_failed > 0)


@torch.inference_mode()
def compare(name: str, folder: Path, source: Path) -> dict[str, float]:
    write_vision_model(name, folder)
    assets.run(sys.executable, "-c", CONVERT, source, folder, *TOLERANCES)
    expected = oracle_rows(folder, oracle_inputs(folder, VISION_MODELS[name].kind.image, [IMAGE]))
    errors, settings = {}, Settings(device="cpu", dtype="float32")
    for type in TOLERANCES:
        rows = load_tower(open_source(folder / f"mmproj-{type}.gguf"), settings).encode(IMAGE)
        errors[type] = ((rows - expected).norm() / expected.norm()).item()
    return errors


if __name__ == "__main__":
    sys.exit(main())
