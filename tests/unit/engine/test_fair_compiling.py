"""How owners share the threads that compile grammars."""

import threading

from llama_serve.engine.sampling.grammar import THREADS_PER_OWNER, GrammarCompiler
from llama_serve.ipc.messages import Job
from llama_serve.text.load import read_model_text
from tests.support.waiting import PATIENCE_S, wait_until


def test_one_owners_slow_grammars_hold_up_no_other_owners(tiny, monkeypatch):
    text, release, started, finished = read_model_text(tiny), threading.Event(), [], []
    compiler = GrammarCompiler(text, text.tokenizer.size)
    compile_job = compiler._compile

    def compile_slowly(job):
        started.append(job.id)
        assert job.owner == "b" or release.wait(PATIENCE_S)
        return compile_job(job)

    def collect():
        finished.extend(job.id for job, _ in compiler.take_finished())
        return finished

    monkeypatch.setattr(compiler, "_compile", compile_slowly)
    for i, owner in enumerate("a" * 20 + "b"):
        compiler.add(Job(i, [1], 5, grammar='start: "x"', owner=owner))
    wait_until(lambda: collect() and len(started) > THREADS_PER_OWNER)
    assert finished == [20]
    compiler.remove(0)  # while it compiles
    compiler.remove(19)
    release.set()
    wait_until(lambda: collect() and not compiler.is_busy)
    assert sorted(finished) == [*range(1, 19), 20]
    assert 19 not in started
