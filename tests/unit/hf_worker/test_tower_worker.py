"""The vision tower's protocol: through a real process, and with a tower that can be held up."""

import os
import queue
import socket
import subprocess
import sys
import threading

import pytest
import torch

from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError, NoRoomError
from llama_serve.hf_worker.vision import worker
from llama_serve.hf_worker.vision.smolvlm import SmolVlmTower
from llama_serve.ipc.images import Encode, FromTower, Layout, Measure, Refusal, TowerReady
from llama_serve.ipc.messages import Cancel, Load, Rows, Start, TowerFiles
from llama_serve.ipc.pipe import Pipe
from tests.support import vision_models
from tests.support.vision_models import image_file, make_image, oracle_inputs, oracle_rows

SETTINGS = Settings(threads=1, device="cpu")
IMAGE = make_image(0)
FILE = image_file(IMAGE)
TIMEOUT_S = 120


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision_models.write_vision_model("idefics3", tmp_path_factory.mktemp("idefics3"))


def test_a_worker_process_measures_and_encodes_without_torchvision(folder, tmp_path):
    # As beside a torch that it was not built for, torchvision is there but cannot be imported.
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('built for another torch')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", "llama_serve.hf_worker", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": path},
        )
    pipe = Pipe(ours.detach(), FromTower)

    def ask(*messages):
        for message in messages:
            pipe.send(message)
        assert pipe.poll(TIMEOUT_S)
        return pipe.receive()

    try:
        ready = ask(Start(SETTINGS), Load("tiny", str(folder), tower=TowerFiles(str(folder))))
        assert ready == TowerReady(SmolVlmTower.markers, "cpu", row_bytes=72 * 4)
        for question in (Measure(1, FILE[:-40]), Encode(2, FILE[:-400])):
            answer = ask(question)
            assert (answer.id, answer.result.cause) == (question.id, "image")
            assert answer.result.reason.startswith("is truncated or damaged")
        layout, rows = ask(Cancel(1), Measure(3, FILE)).result, ask(Encode(4, FILE)).result
    finally:
        pipe.close()
        assert process.wait(TIMEOUT_S) == 0
    assert rows.dtype == "float32"
    torch.testing.assert_close(
        torch.frombuffer(bytearray(rows.data), dtype=torch.float32).view(sum(layout.runs), -1),
        oracle_rows(folder, oracle_inputs(folder, "<image>", [IMAGE])),
    )


class Client:
    """A worker in this process, which calls `on_crop` before each crop after its start."""

    def __init__(self, folder, monkeypatch, on_crop):
        self._sent, forward = queue.Queue(), SmolVlmTower.forward
        self.ask = worker.TowerWorker(folder, SETTINGS, self._sent.put).take
        assert isinstance(self.receive(), TowerReady)
        monkeypatch.setattr(SmolVlmTower, "forward", lambda tower, x: forward(tower, on_crop(x)))

    def receive(self):
        return self._sent.get(timeout=TIMEOUT_S)


def test_measure_passes_a_running_encode_and_cancel_stops_it(folder, monkeypatch):
    is_running, may_go_on, crops = threading.Event(), threading.Event(), []

    def hold(crop):
        crops.append(crop)
        is_running.set()
        may_go_on.wait(TIMEOUT_S)
        return crop

    client = Client(folder, monkeypatch, hold)
    for number in (1, 2, 3):
        client.ask(Encode(number, FILE))
    assert is_running.wait(TIMEOUT_S)
    client.ask(Measure(4, FILE))
    assert isinstance(layout := client.receive().result, Layout)
    client.ask(Cancel(1))
    client.ask(Cancel(2))
    may_go_on.set()
    assert client.receive().id == 3
    assert len(crops) == 1 + len(layout.runs)


def run_out_of_memory(*args):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(run_out_of_memory, "out of memory"), (lambda crop: crop * torch.inf, "not finite")],
)
def test_a_failure_is_the_servers_and_the_next_image_is_encoded(folder, monkeypatch, fault, reason):
    faults = [fault]
    client = Client(folder, monkeypatch, lambda crop: faults.pop()(crop) if faults else crop)
    client.ask(Encode(1, FILE))
    client.ask(Encode(2, FILE))
    assert isinstance(refusal := client.receive().result, Refusal)
    assert refusal.cause == "server" and reason in refusal.reason
    assert isinstance(client.receive().result, Rows)


def test_only_the_tower_yields_its_cores(folder, monkeypatch):
    before, seen = os.nice(0), []
    client = Client(folder, monkeypatch, lambda crop: seen.append(os.nice(0)) or crop)
    client.ask(Encode(1, FILE))
    client.receive()
    assert (os.nice(0), set(seen)) == (before, {min(before + worker.NICENESS, 19)})


def test_a_tower_that_does_not_fit_says_so(folder, monkeypatch):
    monkeypatch.setattr(SmolVlmTower, "forward", run_out_of_memory)
    with pytest.raises(NoRoomError):
        worker.TowerWorker(folder, SETTINGS, print)


def test_a_tower_whose_output_is_not_finite_fails_at_start(folder, monkeypatch):
    monkeypatch.setattr(SmolVlmTower, "forward", lambda *args: torch.full((1, 72), torch.nan))
    with pytest.raises(FatalError, match="not finite"):
        worker.TowerWorker(folder, SETTINGS, print)


def test_a_folder_without_a_preprocessor_fails_at_start(folder, tmp_path):
    (tmp_path / "config.json").symlink_to(folder / "config.json")
    with pytest.raises(FatalError, match=r"cannot read .*preprocessor_config\.json"):
        worker.TowerWorker(tmp_path, SETTINGS, print)
