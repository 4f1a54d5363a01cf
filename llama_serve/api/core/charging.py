"""The Meter of a server with --database: it enforces a key's limits and records its charges."""

import contextlib
import json
import logging
import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NoReturn

import flask

from llama_serve.accounts.account import SLACK_TOKENS, Account, Refusal
from llama_serve.accounts.charges import Charge, Dialog
from llama_serve.accounts.database import Database, DatabaseError
from llama_serve.accounts.ledger import Ledger
from llama_serve.accounts.times import format_time
from llama_serve.api.core.caller import Caller
from llama_serve.api.core.meter import Meter
from llama_serve.api.http.body import encode, read_body
from llama_serve.api.http.errors import ApiError, ClientGoneError, OwnError
from llama_serve.api.http.image_fields import map_images, name_image
from llama_serve.api.http.waitress import current_client

POLL_S = 0.02  # while a request waits for the key's other requests to release reserved quota

log = logging.getLogger(__name__)


class NoDatabaseError(ApiError):
    def __init__(self) -> None:
        super().__init__(
            503, "The database of keys is locked, full or failing; see the server's log"
        )


class Billing:
    def __init__(self, database: str, logs_dialogs: bool) -> None:
        self._ledger = Ledger(Database(database))
        self._logs_dialogs = logs_dialogs

    def identify(self, secret: bytes) -> str | None:
        """Return a personal key's digest, or None if it is unknown or revoked."""
        try:
            return self._ledger.identify(secret)
        except DatabaseError as error:
            log.error("cannot check a key: %s", error)
            raise NoDatabaseError from None

    def describe(self, key_digest: str) -> Caller:
        """The holder of a personal key that `identify` has accepted."""
        key = self._ledger.account(key_digest).key
        return Caller(
            owner=key_digest,
            name=key.name,
            weight=key.weight,
            access=key.access,
            models=tuple(key.models or ()),
        )

    def meter(
        self, key_digest: str | None, caller: Caller, cache_salt: bytes, timeout_s: float | None
    ) -> Meter:
        """A meter for one request. `key_digest` is None for an --api_key, which has no limits."""
        if key_digest:
            flask.g.account = self._ledger.account(key_digest)  # for /v1/usage
            _check_expiry(flask.g.account)
        return _KeyMeter(
            self._ledger, key_digest, self._logs_dialogs, caller, cache_salt, timeout_s
        )


def _check_expiry(account: Account) -> None:
    if (expires_at := account.key.expires_at) and expires_at <= datetime.now(UTC):
        raise OwnError(401, f"The key of {account.key.name} expired at {format_time(expires_at)}")


def _too_many(refusal: Refusal) -> ApiError:
    message = f"Too many {refusal.what}: this key may have {refusal.limit}"
    if refusal.wait_s is None:
        return OwnError(429, message)
    wait_s = math.ceil(refusal.wait_s)
    error = OwnError(429, f"{message}; try again in {wait_s} s")
    error.retry_after = str(wait_s)
    return error


class _KeyMeter(Meter):
    def __init__(
        self,
        ledger: Ledger,
        key_digest: str | None,
        logs_dialog: bool,
        caller: Caller,
        cache_salt: bytes,
        timeout_s: float | None,
    ) -> None:
        super().__init__(caller, cache_salt, timeout_s)
        self._ledger = ledger
        self._account = ledger.account(key_digest)
        rule = flask.request.url_rule
        self._charge = Charge(key_digest, route=rule.rule if rule else "")
        self._logs_dialog = logs_dialog
        self._body = ""  # as JSON, if the dialog is logged
        self._num_asked = self._max_completion_tokens = self._num_held = 0
        self._is_open = self._is_settled = False

    def admit(self, num_prompt_tokens: int, max_completion_tokens: int | None = None) -> None:
        self._num_asked += num_prompt_tokens
        self._max_completion_tokens += (
            SLACK_TOKENS if max_completion_tokens is None else max_completion_tokens
        )
        num_needed = self._num_asked + min(self._max_completion_tokens, SLACK_TOKENS)
        while True:
            if not self._account.can_afford(self._num_asked):
                self._refuse_for_quota((self._account.key.quota or 0) - self._account.num_used)
            if not self._is_open:
                self._open()
            # A waiting request gives up its reserved quota, so two requests cannot deadlock.
            num_held, self._num_held = self._num_held, 0
            if self._account.hold(self._num_asked, num_needed, num_held):
                self._num_held = num_needed
                return
            if current_client().is_gone():
                raise ClientGoneError
            super().check()
            time.sleep(POLL_S)

    def _open(self) -> None:
        if self._ledger.is_failing:
            raise NoDatabaseError
        self._charge.model = flask.g.model.name
        if self._logs_dialog:
            self._body = encode(map_images(read_body(), name_image)).decode()
        if refusal := self._account.enter():
            raise _too_many(refusal)
        self._is_open = True
        self._ledger.watch(self._charge)

    def _refuse_for_quota(self, num_left: int = 0) -> NoReturn:
        key = self._account.key
        problem = (
            f"has {num_left} tokens left, which is too few for a prompt of {self._num_asked}"
            if num_left > 0
            else f"of {key.quota} tokens is spent"
        )
        renewal = f"; it renews at {format_time(key.renews_at)}" if key.renews_at else ""
        raise OwnError(402, f"This key's quota {problem}{renewal}")

    def add(self, num_prompt_tokens: int, num_completion_tokens: int) -> None:
        super().add(num_prompt_tokens, num_completion_tokens)
        num_tokens = num_prompt_tokens + num_completion_tokens
        num_released = min(max(num_tokens, 0), self._num_held)
        self._num_held -= num_released
        self._account.spend(num_tokens, num_released)
        self._charge.num_prompt_tokens = self.num_prompt_tokens
        self._charge.num_completion_tokens = self.num_completion_tokens

    def check(self) -> None:
        super().check()
        if self._account.is_revoked:
            raise ApiError(401, "This key has been revoked")
        _check_expiry(self._account)
        if self._account.is_overdrawn(has_hold=self._num_held > 0):
            self._refuse_for_quota()
        if not self._account.can_afford(0) and self._lacks_model():
            self._refuse_for_quota()

    def _lacks_model(self) -> bool:
        """Whether the request may yet cause a model to load, which a spent key must not.

        With a model, a reply may use its overdraft, and routes that cost nothing stay open.
        """
        return self.is_waiting_for_model or (flask.has_request_context() and "model" not in flask.g)

    def settle(self, model: str, replies: Sequence[str] = ()) -> None:
        if self._is_settled:
            return
        self._is_settled = True
        self._charge.model = model
        if self._body:
            self._charge.dialog = Dialog(self._body, json.dumps(list(replies)))
        self._commit()

    def close(self) -> None:
        if self._is_open:
            with contextlib.suppress(NoDatabaseError):
                self._commit()

    def _commit(self) -> None:
        # Leave the key's count of requests first, so that a client with its reply may send the next
        # at once.
        if self._is_open:
            self._account.leave(self._num_held, was_refused=not self._is_settled)
            self._is_open, self._num_held = False, 0
        if not self._ledger.commit(self._charge):
            raise NoDatabaseError
