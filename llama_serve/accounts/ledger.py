"""A server's side of the database: one thread writes the charges of all its requests.

Whatever falls due during one commit goes into the next, so many requests share one wait for the
disk. Running requests are written too, now and then, which tells other servers what a key uses.
"""

import copy
import logging
import threading
import time
from collections import Counter
from concurrent.futures import Future

from llama_serve.accounts import keys
from llama_serve.accounts.account import Account
from llama_serve.accounts.charges import Charge, record
from llama_serve.accounts.database import TIMEOUT_S, Database

REFRESH_S = 0.5
PATIENCE_S = 3 * TIMEOUT_S  # for the commit under way, and then one's own

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, database: Database) -> None:
        self.is_failing = False  # since the last write; its charges are kept until one succeeds
        self._database = database
        self._accounts: dict[int | None, Account] = {None: Account()}
        self._running: set[Charge] = set()
        self._due: set[Charge] = set()
        self._outcome: Future[bool] = Future()  # of the write that will take `_due`
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_writing, name="ledger", daemon=True).start()

    def identify(self, secret: bytes) -> int | None:
        """The id of an active key. Nothing is cached, so a command takes effect at once."""
        read_at = time.monotonic()
        with self._database.reading() as connection:
            key = keys.find(connection, secret)
        if key is None:
            return None
        self._accounts.setdefault(key.id, Account()).note_read(key, read_at)
        return None if key.revoked_at else key.id

    def account(self, key_id: int | None) -> Account:
        return self._accounts[key_id]

    def watch(self, charge: Charge) -> None:
        """Write it as it grows, until it is committed."""
        with self._changed:
            self._running.add(charge)

    def commit(self, charge: Charge) -> bool:
        """Wait until it is on disk. False: it is not there yet."""
        with self._changed:
            self._running.discard(charge)
            if not charge.num_tokens and not charge.may_be_stored:
                return True
            self._due.add(charge)
            outcome = self._outcome
            self._changed.notify()
        try:
            is_written = outcome.result(PATIENCE_S)
        except TimeoutError:
            is_written, self.is_failing = False, True
        if not is_written:  # in case the server stops before the database is back
            log.error(
                "not yet in the database: %d prompt and %d completion tokens of %s for %s",
                charge.num_prompt_tokens,
                charge.num_completion_tokens,
                charge.model,
                self._accounts[charge.key_id].name,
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
                # Under the lock, since a gateway's charge may fall back to 0 while we write.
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
            with self._database.writing() as connection:
                payers = record(connection, [*snapshots.values()])
        except Exception as error:  # Whatever it is, this thread must go on.
            if not self.is_failing:
                log.error("refusing requests until charges can be written: %s", error)
            return False
        if self.is_failing:
            log.warning("the database is back, and has the charges that were waiting")
        num_written = Counter[int | None]()
        for charge, snapshot in snapshots.items():
            num_written[charge.key_id] += snapshot.num_tokens - charge.num_written
            charge.num_written = snapshot.num_tokens
        for key in payers:
            self._accounts[key.id].note_written(key, num_written[key.id])
        return True
