"""The README's commands work as they are written, and the manual matches the product.

The commands run in an empty folder, with these substitutions only:
- A server gets a free port, which takes the place of 8080, and replies are capped.
- The default model, CodeLlama-13b-Instruct/ and the config file's decoders are tiny random ones.
- launch.sh finds this venv and installs nothing.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from safetensors.torch import load_file

from llama_serve.api.app import ApiServer
from llama_serve.config.settings import Settings
from scripts import generate_docs
from tests.support.models import ROOT
from tests.support.ports import free_port
from tests.support.servers import serving
from tests.support.waiting import wait_until

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("[a-z]*/README.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
REPLY_TOKENS = 8

# How the README's commands begin. A test runs all that begin alike.
LAUNCH, CURL, TORCHRUN = "./launch.sh", "curl ", "torchrun "
ADD_KEY, SERVE_TEAM = "llama-serve keys add ", "llama-serve --config team.toml"
LEFT_TO_CI = ("pip install ", "./tests/run.sh")  # tests/smoke.sh installs; .ci/run calls both

SOURCE_FOLDERS = ("llama_serve", "tests", "benchmarks", "conformance", "scripts")
SOURCE_NAME = re.compile(r"`(\w[\w/]*\.(?:py|h|cpp)|(?:\w+/){2,})`")


def page_id(page):
    return str(page.relative_to(ROOT))


def blocks(page, *languages):
    return [text for language, text in BLOCK.findall(page.read_text()) if language in languages]


def command_lines(page):
    lines = "".join(blocks(page, "sh", "bash", "shell", "console")).replace("\\\n", "").splitlines()
    return [line.strip() for line in lines if line.strip()]


def commands(opening):
    found = [line for line in command_lines(README) if line.startswith(opening)]
    assert found, f"the README has no {opening}"
    return found


def run(line):
    result = subprocess.run(["bash", "-c", line], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def serve(line):
    return serving(shlex.split(line, comments=True), "--max_gen_len", REPLY_TOKENS)


def ask_with_curl(server):
    for line in commands(CURL):
        assert "localhost:8080" in line
        printed = run(line.replace("localhost:8080", f"localhost:{server.port}"))
        last = json.loads(printed.strip().splitlines()[-1].removeprefix("data: "))
        assert 0 < last["timings"]["predicted_n"] <= REPLY_TOKENS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "localhost")
    return tmp_path


def test_no_command_of_the_readme_is_left_out():
    known = (LAUNCH, CURL, TORCHRUN, ADD_KEY, SERVE_TEAM, *LEFT_TO_CI)
    assert [line for line in command_lines(README) if not line.startswith(known)] == []
    assert {language for language, _ in BLOCK.findall(README.read_text())} <= {"sh", "toml", "text"}


def test_the_first_screen_and_what_the_terminal_shows(folder, tiny):
    shutil.copy(ROOT / "launch.sh", folder)
    (folder / "scripts").mkdir()
    (folder / "scripts/venv.sh").write_text("ensure_venv() { :; }")
    (folder / ".venv").symlink_to(sys.prefix)
    shutil.copytree(tiny, folder / "checkpoints/tiny")
    for line in commands(LAUNCH):
        with serve(line) as server:
            ask_with_curl(server)
            wait_until(lambda: server.log.count(" POST ") == len(commands(CURL)), 20)
            steps = "is starting", "loading tiny", "rank 1 needs", "warming up", server.url
            assert re.search(".*".join(steps), server.log, re.DOTALL)
            assert "  tiny  chat: 2 ranks, " in server.log
            assert re.fullmatch(r"(llama-serve: [ -~]*\n)+", server.log)  # so no progress bar
            assert "WARNING" not in server.log

            (model,) = server.http.get("/page/status").json()["models"]
            slices, num_tokens = model["local"]["slices"], model["local"]["kv_cache_tokens"]
            assert [(s["rank"], s["device"], s["layers"], s["num_heads"]) for s in slices] == [
                (rank, "cpu", [0, 3], [3, 3]) for rank in (0, 1)
            ]
            weights = [w for path in tiny.glob("*.safetensors") for w in load_file(path).values()]
            matrix_bytes = sum(w.nbytes for w in weights if w.ndim == 2)
            assert sum(s["weight_bytes"] for s in slices) == matrix_bytes
            # Keys and values, layers, heads, a head's size, fp32. A back end may pad them.
            assert 1 <= slices[1]["kv_bytes"] / (num_tokens * 2 * 3 * 3 * 12 * 4) < 3


def test_metas_command_line(folder, meta, monkeypatch):
    (folder / "CodeLlama-13b-Instruct").symlink_to(meta / "llama2")
    monkeypatch.setenv("PET_MASTER_PORT", str(free_port()))  # torchrun's own port
    for line in commands(TORCHRUN):
        with serve(line) as server:
            ask_with_curl(server)


def test_the_team(folder, tiny):
    (toml,) = blocks(README, "toml")
    (folder / "team.toml").write_text(re.sub(r"HuggingFaceTB/[\w-]+", str(tiny), toml))
    keys = [run(line).strip() for line in commands(ADD_KEY)]
    asks = {
        "/v1/chat/completions": {"model": "gpt-4o", "messages": [{"role": "user", "content": "a"}]},
        "/v1/completions": {"model": "code", "prompt": "a"},
        "/v1/embeddings": {"input": "a"},
    }
    for line in commands(SERVE_TEAM):
        with serve(line) as server:
            assert server.http.get("/v1/models").status_code == 401
            server.http.headers["Authorization"] = f"Bearer {keys[0]}"
            replies = [server.http.post(route, json=body).json() for route, body in asks.items()]
            names = list(tomllib.loads(toml)["models"])
            assert [reply["model"] for reply in replies] == names
            assert re.findall(r"llama-serve:   (\w+) ", server.log) == names  # the summary
            assert keys[0] not in server.log


@pytest.mark.parametrize("page", generate_docs.TABLES, ids=lambda page: page.name)
def test_generated_tables_are_current(page):
    cure = f"docs/{page.name} is stale; run .venv/bin/python scripts/generate_docs.py"
    assert page.read_text() == generate_docs.regenerate(page), cure


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_source_file_that_a_page_names_exists(page):
    """A name may leave out leading folders, as `engine/loop.py` and `vec.h` do."""
    files = [str(path) for top in SOURCE_FOLDERS for path in (ROOT / top).rglob("*")]
    names = SOURCE_NAME.findall(BLOCK.sub("", page.read_text()))
    assert [n for n in names if not any(f.endswith(f"/{n.rstrip('/')}") for f in files)] == []


def test_every_route_is_documented():
    named = set(re.findall(r"(?<=[` ])/[\w/.-]*(?=[`? ])", "".join(map(Path.read_text, PAGES))))
    rules = [rule.rule for rule in ApiServer(Settings()).app.url_map.iter_rules()]
    named = {re.sub("[A-Z]+(?=/|$)", "NAME", route) for route in named}
    assert len(rules) > 30
    assert {re.sub("<.*>", "NAME", rule) for rule in rules} - named == set()


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`]+`", "code", BLOCK.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_and_anchors_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_the_readme_links_to_every_page():
    assert set(ROOT.glob("docs/*.md")) - {target for target, _ in links(README)} == set()
