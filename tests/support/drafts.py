"""Drafts that a test dictates, whatever they cost."""

from llama_serve.engine.speculative.speculator import Speculator


class ScriptedSpeculator(Speculator):
    """`scripts` has a function for each job id, from the tokens so far and a limit to a draft."""

    def __init__(self, cache):
        super().__init__(cache, "cpu", None)
        self.scripts = {}

    def _fill(self, plan):
        for draft in plan.drafts:
            request, skipped = draft.request, draft.request.num_in_flight
            script = self.scripts[request.job.id]
            draft.tokens = script(request.tokens, skipped + draft.limit)[skipped:]


def script_drafts(scheduler, job, script):
    if not isinstance(scheduler.speculator, ScriptedSpeculator):
        scheduler.speculator = ScriptedSpeculator(scheduler.cache)
    scheduler.speculator.scripts[job.id] = script
