"""The soak's admin, who loads, unloads, reloads and cancels at random while the clients work."""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks import BenchmarkError, client, tiny_hybrid
from benchmarks.assets import SMALL

# Only SPARE is unloaded by force, and only FLAKY's requests are cancelled or go to SPARE.
MAIN, HYBRID, SPARE = "main", "hybrid", "spare"
STEADY, FLAKY = "steady", "flaky"
ADMIN_KEY = "the-soaks-admin"
ACTS = {"cancel": 8, "load": 2, "unload": 2, "force": 1, "reload": 2}  # with their odds
PAUSE_S = 2


class Admin:
    def __init__(self, folder: Path) -> None:
        self.config, self.port = folder / "soak.json", 0
        self.done: Counter[str] = Counter()
        self.cancelled: set[str] = set()  # request ids
        self.forcing = 0  # It grows at the start and at the end of each forced unload.
        self._database, self._hybrid = str(folder / "team.db"), tiny_hybrid.write(folder / "hybrid")
        self.keys = {name: self._add_key(name) for name in (STEADY, FLAKY)}
        self._write_config(models_max=2, draft_tokens=47)

    def act(self, rng: random.Random) -> None:
        time.sleep(rng.uniform(0, PAUSE_S))
        (act,) = rng.choices([*ACTS], [*ACTS.values()])
        if act == "reload":  # A change of draft_tokens loads MAIN again.
            draft_tokens = rng.choice([47, 47, 47, 8])
            self._write_config(models_max=rng.randint(1, 2), draft_tokens=draft_tokens)
            self.done[act] += bool(self.post("/admin/reload")["changes"])
        elif act == "cancel":
            listed = self.get("/admin/requests")["requests"]
            if ids := [request["id"] for request in listed if request["key"] == FLAKY]:
                self.cancelled.add(victim := rng.choice(ids))
                self._try(act, f"/admin/requests/{victim}/cancel")
        elif act == "force":
            self.forcing += 1
            self._try(act, "/models/unload", model=SPARE, force=True, wait=True)
            self.forcing += 1
        else:
            self._try(act, f"/models/{act}", model=rng.choice([HYBRID, SPARE]))

    def unload_guests(self) -> None:
        for name in (HYBRID, SPARE):
            self._try("unload", "/models/unload", model=name, wait=True)

    def read_charges(self) -> dict[str, tuple[int, int]]:
        """Return each key's prompt and completion tokens, as the database has them."""
        rows = self.get("/admin/usage?by=key")["usage"]
        found = {row["key"]: (row["prompt_tokens"], row["completion_tokens"]) for row in rows}
        return dict.fromkeys(self.keys, (0, 0)) | found

    def get(self, path: str) -> Any:
        return client.get(self.port, path, ADMIN_KEY)

    def post(self, path: str, **body: object) -> Any:
        return client.post(self.port, path, body, ADMIN_KEY)

    def _try(self, act: str, path: str, **body: object) -> None:
        """The request may have ended, or the model may already be as asked."""
        try:
            self.post(path, **body)
            self.done[act] += 1
        except BenchmarkError as error:
            if not ("answered 400" in str(error) or "answered 404" in str(error)):
                raise

    def _add_key(self, name: str) -> str:
        words = ["keys", "add", name, "--database", self._database]
        command = [sys.executable, "-m", "llama_serve", *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    def _write_config(self, models_max: int, draft_tokens: int) -> None:
        guest = {"model": str(self._hybrid), "load": "on_demand", "idle_timeout": 3}
        tables = {MAIN: {"model": SMALL, "draft_tokens": draft_tokens}, HYBRID: guest, SPARE: guest}
        top = {"database": self._database, "admin_key": ADMIN_KEY, "models_max": models_max}
        self.config.write_text(json.dumps(top | {"models": tables}))
