"""A server's access to the database: looks keys up, and writes all charges from one thread.

Charges that fall due during one commit go into the next, so many requests share one wait for the
disk (group commit). Running requests are written too, twice a second, which tells other servers
what a key is using.
"""

import contextlib
import copy
import dataclasses
import logging
import threading
import time
from collections import Counter
from concurrent.futures import Future

from llama_serve.accounts import keys
from llama_serve.accounts.account import Account
from llama_serve.accounts.charges import Charge, record
from llama_serve.accounts.database import TIMEOUT_S, Database, DatabaseError
from llama_serve.accounts.keys import Key

REFRESH_S = 0.5
COMMIT_TIMEOUT_S = 3 * TIMEOUT_S  # for the commit in progress, and then the caller's own

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, database: Database) -> None:
        self.is_failing = False  # The last write failed. Its charges are kept until one succeeds.
        self._database = database
        self._accounts: dict[str | None, Account] = {None: Account()}
        self._running: set[Charge] = set()
        self._due: set[Charge] = set()
        self._outcome: Future[bool] = Future()  # of the write that will take `_due`
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_writing, name="ledger", daemon=True).start()

    def identify(self, secret: bytes) -> str | None:
        """Return an active key's digest. Nothing is cached, so `keys revoke` works at once."""
        read_at = time.monotonic()
        with self._database.reading() as connection:
            key = keys.find(connection, secret)
        if key is None:
            return None
        self._accounts.setdefault(key.digest, Account()).note_read(key, read_at)
        return None if key.revoked_at else key.digest

    def account(self, key_digest: str | None) -> Account:
        return self._accounts[key_digest]

    def watch(self, charge: Charge) -> None:
        """Write the charge periodically as it grows, until it is committed."""
        with self._changed:
            self._running.add(charge)

    def commit(self, charge: Charge) -> bool:
        """Wait until the charge is on disk. False: the write failed, and will be retried."""
        with self._changed:
            self._running.discard(charge)
            if not charge.num_tokens and not charge.may_be_stored:
                return True
            self._due.add(charge)
            outcome = self._outcome
            self._changed.notify()
        try:
            is_written = outcome.result(COMMIT_TIMEOUT_S)
        except TimeoutError:
            is_written, self.is_failing = False, True
        if not is_written:  # in case the server stops before the database is back
            log.error(
                "not yet in the database: %d prompt and %d completion tokens of %s for %s",
                charge.num_prompt_tokens,
                charge.num_completion_tokens,
                charge.model,
                self._accounts[charge.key_digest].key.name,
            )
        return is_written

    def _keep_writing(self) -> None:
        refresh_at = time.monotonic()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due, refresh_at - time.monotonic())
                due, outcome, self._due, self._outcome = self._due, self._outcome, set(), Future()
                batch = [*due]
                if time.monotonic() >= refresh_at:
                    batch += self._running
                    refresh_at = time.monotonic() + REFRESH_S
                # Copied under the lock, since a gateway's charge may fall back to 0 while we write.
                snapshots = {charge: copy.copy(charge) for charge in batch}
                for charge, snapshot in snapshots.items():
                    charge.may_be_stored |= snapshot.num_tokens > 0
            if snapshots or self.is_failing:
                self.is_failing = not self._try_to_write(snapshots)
            outcome.set_result(not self.is_failing)
            if self.is_failing:
                with self._changed:
                    self._due |= due
                time.sleep(REFRESH_S)

    def _try_to_write(self, snapshots: dict[Charge, Charge]) -> bool:
        try:
            payers = self._write([*snapshots.values()])
        except Exception as error:  # This thread must survive any error.
            if not self.is_failing:
                log.error("refusing requests until charges can be written: %s", error)
            return False
        if self.is_failing:
            log.warning("the database is back, and has the charges that were waiting")
        num_written = Counter[str | None]()
        for charge, snapshot in snapshots.items():
            num_written[charge.key_digest] += snapshot.num_tokens - charge.num_written
            charge.num_written = snapshot.num_tokens
        found = {key.digest: key for key in payers}
        for digest in filter(None, num_written):
            account, num_tokens = self._accounts[digest], num_written[digest]
            account.note_written(found.get(digest), num_tokens)
            if num_tokens and digest not in found:
                lost = "the key of %s is gone from the database, so %d tokens are charged to no key"
                log.warning(lost, account.key.name, num_tokens)
        return True

    def _write(self, batch: list[Charge]) -> list[Key]:
        """Write the charges, or raise. A dialog that cannot be written is dropped."""
        with_dialog = [charge for charge in batch if charge.dialog]
        if with_dialog and not self.is_failing:
            with contextlib.suppress(DatabaseError):
                return self._record(batch)
        payers = self._record([dataclasses.replace(charge, dialog=None) for charge in batch])
        # The smallest go first. Once one fails, a larger one would only hold up later charges.
        failure = None
        for charge in sorted(with_dialog, key=lambda charge: charge.num_dialog_bytes):
            if not failure:
                try:
                    self._record([charge])
                    continue
                except DatabaseError as error:
                    failure = error
            log.error(
                "dropped a dialog of %s (%d bytes), and kept its charge: %s",
                self._accounts[charge.key_digest].key.name,
                charge.num_dialog_bytes,
                failure,
            )
        return payers

    def _record(self, batch: list[Charge]) -> list[Key]:
        if num_bytes := sum(charge.num_dialog_bytes for charge in batch):
            self._database.require_room(num_bytes)
        with self._database.writing() as connection:
            return record(connection, batch)
