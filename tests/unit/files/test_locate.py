"""Finding GGUF files, on disk and on a stand-in for Hugging Face."""

import huggingface_hub
import pytest

from llama_serve.errors import FatalError
from llama_serve.weights.locate import DEFAULT_MODEL, locate

FILES = [
    "config.json",
    "mmproj-F16.gguf",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-IQ4_XS.gguf",
    "m.q4_k_m.gguf",
    "m-Q4_K_S.gguf",
    "m-UD-Q2_K_XL.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
]


class Hub:
    def __init__(self, cache):
        self.files, self.is_up, self.fetched = FILES, True, []
        self.snapshot = cache / "models--org--repo" / "snapshots" / "abc"

    def list_repo_files(self, repo, token=None):
        if not self.is_up:
            raise ConnectionError("no route\nto the hub")
        return self.files

    def hf_hub_download(self, repo, name, token=None):
        assert name in self.list_repo_files(repo)
        self.fetched.append(name)
        (self.snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (self.snapshot / name).touch()
        return str(self.snapshot / name)

    def snapshot_download(self, repo, token, local_files_only, revision, **patterns):
        if not local_files_only:
            for name in huggingface_hub.utils.filter_repo_objects(self.files, **patterns):
                self.hf_hub_download(repo, name)
        return str(self.snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for name in ("list_repo_files", "hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


@pytest.mark.parametrize(
    ("tag", "fetched"),
    [
        (":Q4_K_M", ["m.q4_k_m.gguf"]),
        (":f16", ["m-F16.gguf"]),
        (":UD-Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        (":m-BF16.gguf", ["m-BF16.gguf"]),
        (":Q8_0", FILES[-2:]),
        (":latest", ["m.q4_k_m.gguf"]),
        ("", ["m.q4_k_m.gguf"]),
    ],
)
def test_one_quant_is_fetched_and_then_starts_offline(hub, tag, fetched):
    files = locate(f"org/repo{tag}")
    assert [name for name in hub.fetched if name != "config.json"] == fetched
    assert (files.name, files.folder) == (f"org/repo{tag}", hub.snapshot / fetched[0])
    hub.is_up = False
    assert locate(f"org/repo{tag}") == files


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["a-F16.gguf", "a-Q8_0.gguf"], "a-Q8_0.gguf"),
        (["imatrix.gguf", "mmproj-Q8_0.gguf", "z.gguf"], "z.gguf"),
        (["a-Q4_K_M.gguf", "model.safetensors"], ""),
    ],
)
def test_the_default_in_other_repositories(hub, files, chosen):
    hub.files = files
    assert locate("org/repo").folder == hub.snapshot / chosen


def test_an_unknown_quant_lists_the_available_ones(hub):
    offered = "BF16, F16, IQ4_XS, Q2_K_XL, Q4_K_S, Q8_0, q4_k_m"
    with pytest.raises(FatalError, match=f"^org/repo has no Q4_K file; it has {offered}$"):
        locate("org/repo:Q4_K")


def test_half_a_download_is_completed_or_refused(hub):
    hub.hf_hub_download("org/repo", FILES[-2])
    hub.is_up = False
    with pytest.raises(FatalError, match=r"did not deliver it .*: no route$"):
        locate("org/repo:Q8_0")
    hub.is_up = True
    locate("org/repo:Q8_0")
    assert FILES[-1] in hub.fetched


def test_gguf_files_under_checkpoints(tmp_path, monkeypatch):
    for module in ("weights.locate", "files.on_disk"):
        monkeypatch.setattr(f"llama_serve.{module}.SEARCH_DIRS", [tmp_path])
    monkeypatch.setattr("llama_serve.weights.locate.download", lambda *_: tmp_path / "downloaded")
    for name in ("a-Q4_0.gguf", "mmproj.gguf", "config.json"):
        (tmp_path / name).touch()
    for model in (None, "a-Q4_0", "a-Q4_0.gguf", str(tmp_path)):
        assert locate(model).folder == tmp_path / "a-Q4_0.gguf"

    (tmp_path / "a-Q8_0.gguf").touch()
    assert locate(None).name == DEFAULT_MODEL
    with pytest.raises(FatalError, match=r"several models.*: a-Q4_0\.gguf, a-Q8_0\.gguf$"):
        locate(str(tmp_path))
    with pytest.raises(FatalError, match=r"b\.gguf is missing"):
        locate(str(tmp_path / "b.gguf"))
    with pytest.raises(FatalError, match="give the folder"):
        locate("config.json")
    (tmp_path / "model.safetensors").touch()
    assert locate(str(tmp_path)).folder == tmp_path
