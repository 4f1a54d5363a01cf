"""Who sent a request, and what they may do."""

from dataclasses import dataclass
from typing import Literal

from llama_serve.api.http.wildcards import matches

Access = Literal["metrics", "models", "admin"]


@dataclass(frozen=True, kw_only=True)
class Caller:
    owner: str = ""  # whose fair share the request uses: its key's, or else its address's
    name: str = ""  # of the key, for the log and the admin; never the key itself
    weight: float = 1.0  # of the owner's share
    access: Access = "models"
    models: tuple[str, ...] = ()  # the names that it may use, with wildcards; none means all

    def may_use(self, model_name: str) -> bool:
        return not self.models or matches(model_name, self.models)
