"""Where the recordings are. Each release has a folder under recorded/, which is never edited."""

import json
import shutil
from pathlib import Path

RECORDED = Path(__file__).with_name("recorded")
RELEASES = sorted(path.name for path in RECORDED.glob("*/"))


def load(release, name):
    return json.loads((RECORDED / release / f"{name}.json").read_text())


def copy_database(release, target):
    """Opening a database may change it, so tests open only copies."""
    for path in (RECORDED / release).glob("team.db*"):
        shutil.copyfile(path, f"{target}{path.name.removeprefix('team.db')}")


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def limits_of(listed_keys):
    """The output of `keys list --json`, without the times that differ from run to run."""
    return [
        {name: key[name] for name in ("name", "quota", "used", "max_requests")}
        | {"is_revoked": key["revoked_at"] is not None}
        for key in json.loads(listed_keys)
    ]
