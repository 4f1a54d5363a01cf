"""A scripted server with keys, a log in JSON, a local model and a remote one."""

import json
from types import SimpleNamespace

from tests.http.accounts.team import Person, TeamServer
from tests.http.gateway.servers import Foreign, Node
from tests.support.scripted_server import configured
from tests.support.waiting import wait_until

ADMIN, USER, MONITOR = (
    SimpleNamespace(key=key, headers={"Authorization": f"Bearer {key}"})
    for key in ("sk-admin", "sk-user", "sk-monitor")
)
CONFIG = """
admin_key = "sk-admin"
api_key = ["sk-other", "sk-user"]
metrics_key = "sk-monitor"
database = "{database}"

[models.smol]
model = "smol"

[models.far]
upstreams = ["{upstream}"]
"""


class Office(Node, TeamServer):
    def __init__(self, folder):
        self.database, self.upstream = f"sqlite:///{folder}/team.db", Foreign()
        toml = CONFIG.format(database=self.database, upstream=self.upstream.url)
        super().__init__(**configured(folder, toml) | {"quiet": False})

    def stop(self):
        with self.upstream:
            super().stop()

    def ask(self, person, route="/completion", **fields):
        return super().ask(person, route, **{"model": "smol"} | fields)

    def new_person(self, *limits):
        return Person(self.database, *limits)

    def requests(self):
        return self.http.get("/admin/requests", headers=ADMIN.headers).json()["requests"]

    def await_request(self, **facts):
        """Return the one request under way, once it shows these facts."""
        wait_until(lambda: [facts.items() <= each.items() for each in self.requests()] == [True])
        return self.requests()[0]

    def await_idle(self):
        wait_until(lambda: not self.requests())

    def cancel(self, request_id, person=ADMIN):
        return self.http.post(f"/admin/requests/{request_id}/cancel", headers=person.headers)

    def line_of(self, request_id):
        wait_until(lambda: any(json.loads(line).get("id") == request_id for line in self.log))
        (line,) = (line for line in map(json.loads, self.log) if line.get("id") == request_id)
        return line
