"""One trainer at a time in a workdir, in such a way that a killed one blocks nothing."""

import contextlib
import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
from typing import Any

from etils import epath

from langflow_jax.errors import UserError
from langflow_jax.io import storage
from langflow_jax.io.storage import is_remote

log = logging.getLogger(__name__)

RENEWAL_SECONDS = 10.0
"""A lease is renewed this often, and has lapsed after six missed renewals."""


def in_use(folder: epath.Path) -> UserError:
    return UserError(f"Another trainer is using {folder}. Stop it, or choose another workdir.")


class Lock:
    """The kernel's lock, which ends with the process, or a lease where there is no such lock."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder, self.path = folder, folder / ".lock"
        self.held = contextlib.ExitStack()
        self.lease: Lease | None = None

    def acquire(self) -> None:
        with storage.writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            if is_remote(self.path) or not self._flock():
                self.lease = self.held.enter_context(contextlib.closing(Lease(self.path)))

    def _flock(self) -> bool:
        file = self.held.enter_context(self.path.open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use(self.folder) from None
        except OSError:  # some cluster file systems are mounted without locks
            return False
        return True

    def check(self) -> None:
        """Refuses to go on if this trainer stalled for so long that another has taken over."""
        if self.lease and self.lease.lost:
            raise in_use(self.folder)

    def close(self) -> None:
        self.held.close()


class Lease:
    """A file that names its holder, who keeps renewing it."""

    def __init__(self, path: epath.Path) -> None:
        self.path, self.lost, self.closed = path, False, threading.Event()
        self.holder = f"{socket.gethostname()}:{os.getpid()}:{uuid.uuid4().hex}"
        self._outwait()
        self._write()
        # Of two trainers that found it free at the same moment, the later writer keeps it.
        time.sleep(RENEWAL_SECONDS / 5)
        if self._read().get("holder") != self.holder:
            raise in_use(path.parent)
        self.renewer = threading.Thread(target=self._renew, daemon=True)
        self.renewer.start()

    def _read(self) -> dict[str, Any]:
        try:
            return json.loads(self.path.read_bytes() or b"{}")
        except FileNotFoundError:
            return {}

    def _write(self) -> None:
        storage.write_json(self.path, {"holder": self.holder, "renewed": time.time()})

    def _outwait(self) -> None:
        """Returns once an earlier lease has lapsed, and refuses if it is renewed instead."""
        if not (seen := self._read()):
            return
        lapses = min(seen["renewed"], time.time()) + 6 * RENEWAL_SECONDS
        if lapses > time.time():
            log.info("Waiting up to a minute to see if the trainer in %s lives.", self.path.parent)
        while lapses > time.time():
            time.sleep(RENEWAL_SECONDS / 5)
            if self._read() not in (seen, {}):
                raise in_use(self.path.parent)

    def _renew(self) -> None:
        while not self.lost and not self.closed.wait(RENEWAL_SECONDS):
            try:
                self.lost = self._read().get("holder", self.holder) != self.holder
                if not self.lost:
                    self._write()
            except Exception as error:  # an outage must not end the renewals
                log.warning("Could not renew %s: %s", self.path, error)

    def close(self) -> None:
        self.closed.set()
        self.renewer.join()
        if self._read().get("holder") == self.holder:
            self.path.unlink()
