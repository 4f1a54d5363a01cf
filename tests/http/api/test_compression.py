"""Request bodies with a Content-Encoding."""

import gzip
import json
from pathlib import Path

import psutil
import pytest

from llama_serve.api.http.compression import MAX_FRAMES, zstd
from llama_serve.api.http.large_bodies import MAX_BODY_BYTES, MAX_TEXT_BYTES
from tests.http.api.dialects import next_prompt

BODY = json.dumps({"input": "Grüße"}, ensure_ascii=False).encode()
COMPRESS = {"gzip": gzip.compress, "zstd": zstd.compress}
each_encoding = pytest.mark.parametrize("encoding", COMPRESS)


def post(server, encoding, data):
    return server.http.post("/v1/responses", content=data, headers={"Content-Encoding": encoding})


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


@each_encoding
def test_a_body_is_decoded_from_one_frame_or_several(server, encoding):
    compress = COMPRESS[encoding]
    for data in compress(BODY), compress(BODY[:5]) + compress(BODY[5:]):
        assert post(server, encoding.upper(), data).status_code == 200
        assert "Grüße" in next_prompt(server)


def test_identity_is_no_encoding(server):
    assert post(server, "identity", BODY).status_code == 200


@each_encoding
def test_the_limit_is_on_the_decoded_bytes_of_all_frames(server, encoding):
    full = COMPRESS[encoding](BODY.ljust(MAX_TEXT_BYTES))
    assert post(server, encoding, full).status_code == 200
    status, message = refusal(post(server, encoding, full + COMPRESS[encoding](b" ")))
    assert status == 413 and "16 MiB" in message
    status, message = refusal(post(server, encoding, full * 10 + COMPRESS[encoding](b" ")))
    assert status == 413 and "decompressed" in message and "160 MiB" in message


def test_a_body_is_not_expanded_beyond_the_limit(new_server):
    server = new_server().start()
    compressor, spaces = zstd.ZstdCompressor(level=1), b" " * 2**20
    gibibyte = b"".join(compressor.compress(spaces) for _ in range(1024)) + compressor.flush()
    before = psutil.Process(server.process.pid).memory_info().rss
    assert post(server, "zstd", gibibyte).status_code == 413
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak_kib = int(status.partition("VmHWM:")[2].split()[0])
    assert peak_kib * 1024 - before < 3 * MAX_BODY_BYTES


@each_encoding
def test_a_damaged_body_is_refused(server, encoding):
    whole = COMPRESS[encoding](BODY)
    for data in b"", BODY, whole[:-3], whole + b"more than a header":
        status, message = refusal(post(server, encoding, data))
        assert status == 400 and f"not valid {encoding}" in message
    status, message = refusal(post(server, encoding, whole + COMPRESS[encoding](b"") * MAX_FRAMES))
    assert status == 400 and "too many frames" in message


@pytest.mark.parametrize("encoding", ["br", "gzip, zstd"])
def test_an_unknown_encoding_is_named(server, encoding):
    status, message = refusal(post(server, encoding, BODY))
    assert status == 415 and encoding in message and "use gzip, zstd" in message
