"""The pipe keeps messages whole and in order, however it gathers them."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from llama_serve.ipc.messages import Cancel, Job, ToEngine
from llama_serve.ipc.pipe import Pipe


@pytest.fixture
def ends():
    ends = [Pipe(end.detach(), ToEngine) for end in socket.socketpair()]
    yield ends
    for end in ends:
        end.close()


def test_each_of_many_senders_is_heard_in_order(ends):
    sender, receiver = ends
    lengths = [1, 200_000, 2, 3] * 3  # The long ones fill the socket, so the others gather.

    def send_all(job_id):
        for length in lengths:
            sender.send(Job(job_id, [job_id] * length, 1))

    with ThreadPoolExecutor(8) as pool:
        pool.map(send_all, range(8))
        jobs = [receiver.receive() for _ in range(8 * len(lengths))]
    for job_id in range(8):
        heard = [job.prompt for job in jobs if job.id == job_id]
        assert heard == [[job_id] * length for length in lengths]
    assert not receiver.poll()


def test_what_was_read_ahead_is_polled_and_outlives_the_sender(ends):
    sender, receiver = ends
    for job_id in range(3):
        sender.send(Cancel(job_id))
    assert receiver.receive() == Cancel(0)
    assert receiver.poll()
    sender.close()
    assert [receiver.receive(), receiver.receive()] == [Cancel(1), Cancel(2)]
    with pytest.raises(EOFError):
        receiver.receive()
    with pytest.raises(EOFError):
        receiver.send(Cancel(3))
