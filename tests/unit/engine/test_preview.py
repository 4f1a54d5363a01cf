"""What is decided before a model's weights are downloaded, from a Hub on loopback."""

import base64
import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest
import torch
from gguf import GGUFValueType

from llama_serve.config.settings import Settings
from llama_serve.engine.startup.discover import find_model
from llama_serve.engine.startup.placement import Ranks
from llama_serve.errors import FatalError
from llama_serve.files import remote_gguf
from tests.support import gguf_encoders, tiny_gguf

COMMIT = "a" * 40
HEADER_SIZES = (1 << 10, 1 << 15)  # The tiny files' headers need the second.


class Hub(BaseHTTPRequestHandler):
    """Serves one repository. As on the real Hub, a ranged read is redirected to a file store."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.logins.append(self.headers["Authorization"])
        if "/tree/" in path:
            entries = [{"path": name, "size": len(data)} for name, data in files.items()]
            listing = [entry | {"type": "file", "oid": "0"} for entry in entries]
            return self.reply(200, json.dumps(listing).encode())
        if path.startswith("/api/models/"):
            siblings = [{"rfilename": name} for name in files]
            about = {"id": "org/repo", "sha": COMMIT, "siblings": siblings}
            return self.reply(200, json.dumps(about).encode())
        name = re.sub(r"^/(org/repo/resolve/\w+|store)/", "", path)
        if name not in files:
            return self.reply(404, b"")
        data, span = files[name], re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (span and self.server.takes_ranges):
            if self.command == "GET" and not span:
                self.server.events.append(name)
            identity = {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": COMMIT}
            return self.reply(200, data, identity)
        if not path.startswith("/store/"):
            return self.reply(302, b"", {"Location": f"/store/{name}"})
        start, part = int(span[1]), data[int(span[1]) : int(span[2]) + 1]
        self.server.ranged_bytes += len(part)
        where = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return self.reply(206, part, {"Content-Range": where})

    do_HEAD = do_GET

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its `events` are the files downloaded whole, and the warnings, in their order."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.events, server.ranged_bytes, server.takes_ranges = {}, [], 0, True
        server.logins = []  # each request's Authorization header
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(remote_gguf, "HEADER_SIZES", HEADER_SIZES)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(
            "llama_serve.engine.startup.preview.log.warning",
            lambda text, *values: server.events.append(text % values),
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def find(model="org/repo", num_ranks=1, **flags):
    return find_model(Settings(model=model, **flags), Ranks(num_ranks, num_ranks))[1]


def publish_gguf(hub, folder, edit=None, name="llama2", **options):
    tiny_gguf.write_tiny(name, folder, ["Q8_0"], edit, **options)
    paths = folder.glob("*.gguf")
    hub.files = {path.name.replace("model", "sub/m-Q8_0"): path.read_bytes() for path in paths}


def publish_folder(hub, folder, **changes):
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | changes).encode()


def has_weights(names):
    return any(name.endswith(".safetensors") for name in names)


def setting(key, value):
    def edit(writer):
        writer.kv_data[0].pop(key, None)
        writer.add_key_value(key, value, GGUFValueType.get_type(value))

    return edit


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (setting("general.architecture", "novel"), "unknown architecture 'novel'"),
        (setting("llama.attention.causal", False), "not causal"),
        (setting("tokenizer.ggml.model", "rwkv"), "'rwkv'.*--tokenizer_path"),
        (lambda writer: writer.add_tensor("blk.1.odd", np.ones(4, np.float32)), "blk.1.odd"),
        (lambda writer: writer.add_tensor("counts", np.ones(4, np.int32)), "counts is I32"),
    ],
)
def test_a_gguf_file_is_refused_by_its_header(hub, tmp_path, edit, expected):
    publish_gguf(hub, tmp_path, edit)
    with pytest.raises(FatalError, match=r"\A[^/\n]*org/repo/sub/m-Q8_0\.gguf[^\n]*\Z") as caught:
        find("org/repo:Q8_0")
    assert caught.match(expected)
    assert hub.events == []
    assert hub.ranged_bytes < HEADER_SIZES[-1] + 4096


def test_a_sound_gguf_model_is_fetched_and_previewed_only_once(hub, tmp_path):
    """It is split, has RoPE's factors in a tensor, and lies beside an unrelated config.json."""
    publish_gguf(hub, tmp_path, name="llama3.2", split_max_tensors=12)
    parts = sorted(hub.files)
    hub.files["config.json"] = b'{"model_type": "novel"}'
    assert find().kind == "decoder"
    assert hub.events == ["config.json", *parts]
    assert hub.ranged_bytes > 0
    hub.ranged_bytes = 0
    assert find().kind == "decoder"
    assert hub.ranged_bytes == 0


def test_an_embedding_model_in_gguf_is_judged_by_its_header(hub, tmp_path):
    def publish(edit):
        file = gguf_encoders.write(tmp_path / "m.gguf", "qwen3", pooling="LAST", edit=edit).path
        hub.files = {"m-F32.gguf": file.read_bytes()}

    publish(setting("qwen3.block_count", 3))
    with pytest.raises(FatalError, match=r"use org/repo/m-F32\.gguf: it lacks the tensor blk\.2"):
        find("org/repo:F32")
    publish(setting("tokenizer.ggml.pre", "novel"))
    with pytest.raises(FatalError, match=r"'novel', is not known.*--tokenizer_path"):
        find("org/repo:F32")
    assert hub.events == []
    publish(None)
    assert find("org/repo:F32").kind == "embedding"
    assert hub.events == ["m-F32.gguf"]


def test_a_mirror_without_ranged_reads_still_delivers(hub, tmp_path):
    publish_gguf(hub, tmp_path)
    hub.takes_ranges = False
    assert find("org/repo:Q8_0").kind == "decoder"


@pytest.mark.parametrize(
    ("changes", "flags", "expected"),
    [
        ({"model_type": "novel"}, {}, "neither the ranks nor transformers .* 'novel'"),
        ({"num_hidden_layers": 0}, {}, "cannot use the config of org/repo"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {"role": "chat"}, "role chat"),
        ({}, {"num_ranks": 64}, "outnumber"),
        ({}, {"chat_template": "nonesuch"}, "--chat_template"),
    ],
)
def test_a_folder_is_refused_by_its_small_files(hub, tiny, changes, flags, expected):
    publish_folder(hub, tiny, **changes)
    with pytest.raises(FatalError, match=expected):
        find(**flags)
    assert "config.json" in hub.events
    assert not has_weights(hub.events)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_act": "mish"}, "mish"),
        ({"model_type": "gpt2"}, "no family computes 'gpt2'"),
    ],
)
def test_the_choice_of_transformers_is_logged_before_the_download(hub, tiny, changes, reason):
    publish_folder(hub, tiny, **changes)
    assert find().kind == "causal"
    [warning] = [event for event in hub.events if event not in hub.files]
    assert re.match(f"org/repo will run through transformers, unsplit: .*{reason}", warning)
    assert not has_weights(hub.events[: hub.events.index(warning)])
    assert has_weights(hub.events)


@pytest.mark.parametrize(
    ("config", "name"), [({"quant_method": "exl3"}, "exl3"), ({"bits": 4}, "mlx")]
)
def test_a_scheme_that_nothing_loads_is_refused_before_the_download(hub, tiny, config, name):
    publish_folder(hub, tiny, quantization_config=config)
    with pytest.raises(FatalError, match=f"can load the quant_method '{name}'"):
        find()
    assert not has_weights(hub.events)


@pytest.mark.parametrize(
    ("config", "package"),
    [
        ({"quant_method": "awq", "version": "gemv", "bits": 4}, "gptqmodel"),
        ({"quant_method": "hqq"}, "hqq"),
    ],
)
def test_a_package_that_transformers_lacks_is_named_before_the_download(hub, tiny, config, package):
    publish_folder(hub, tiny, quantization_config=config)
    with pytest.raises(FatalError, match=f"^the ranks cannot run org/repo, .*{package}"):
        find()
    assert not has_weights(hub.events)


def test_a_repository_with_only_a_tekken_json_is_decided_before_the_download(hub, tiny):
    publish_folder(hub, tiny, model_type="mistral", architectures=["MistralForCausalLM"])
    hub.files = {name: data for name, data in hub.files.items() if "tokenizer" not in name}
    hub.files["tekken.json"] = b'{"vocab": []}'
    with pytest.raises(FatalError, match=r"^org/repo has only a tekken\.json.*--tokenizer_path"):
        find()
    assert not has_weights(hub.events)

    vocab = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode()} for n in range(256)]
    specials = [{"rank": n, "token_str": text} for n, text in enumerate(["<unk>", "<s>", "</s>"])]
    config = {"pattern": r"\s*\S+", "default_vocab_size": 259, "default_num_special_tokens": 3}
    tekken = {"config": config, "vocab": vocab, "special_tokens": specials}
    hub.files["tekken.json"] = json.dumps(tekken).encode()
    shutil.rmtree(huggingface_hub.constants.HF_HUB_CACHE)
    assert find().kind == "causal"
    [warning] = [event for event in hub.events if event not in hub.files]
    assert "not tekken.json" in warning
    assert not has_weights(hub.events[: hub.events.index(warning)])


def test_a_scale_that_the_index_lacks_is_named_before_the_download(hub, tiny):
    publish_folder(hub, tiny, quantization_config={"quant_method": "awq"})
    index = {"weight_map": dict.fromkeys(["a.qweight", "a.qzeros"], "model.safetensors")}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    with pytest.raises(FatalError, match=r"^org/repo lacks the tensor a\.scales$"):
        find()
    assert not has_weights(hub.events)


def test_a_folder_for_the_ranks_is_fetched_without_a_warning(hub, tiny):
    publish_folder(hub, tiny)
    assert find().kind == "decoder"
    assert sorted(hub.events) == sorted(hub.files)


@pytest.fixture(params=["folder", "gguf"])
def published(request, hub, tiny, tmp_path):
    """The id of a model on the Hub."""
    if request.param == "folder":
        publish_folder(hub, tiny)
        return "org/repo"
    publish_gguf(hub, tmp_path)
    return "org/repo:Q8_0"


def test_hf_token_goes_with_every_request_and_into_no_log(hub, published, caplog):
    caplog.set_level("INFO")
    assert find(published, hf_token="hf_s3cret").kind == "decoder"
    assert set(hub.logins) == {"Bearer hf_s3cret"}
    with pytest.raises(FatalError, match="did not deliver") as raised:
        find("org/repo-that-is-missing", hf_token="hf_s3cret")
    assert "fetching" in caplog.text
    assert "s3cret" not in f"{caplog.text} {raised.value}"


def test_offline_takes_the_cache_and_asks_the_hub_nothing(hub, published):
    with pytest.raises(FatalError, match=f"^{published} is not .* cache, and --offline is set$"):
        find(published, offline=True)
    assert hub.logins == []
    find(published)
    hub.logins.clear()
    assert find(published, offline=True).kind == "decoder"
    assert hub.logins == []
