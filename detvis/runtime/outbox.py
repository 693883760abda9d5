"""A queue of MLflow calls that a background thread makes in order, with retries."""

import threading
from collections import deque
from collections.abc import Callable

from detvis.errors import warn
from detvis.urls import without_password

_RETRY_DELAY_SECONDS = 3.0
# For an error that a retry is unlikely to fix. An unavailable server is retried without limit.
_MAX_ATTEMPTS = 3


class Outbox:
    """MLflow's own queue drops a call that fails, and waits for the server at process exit."""

    def __init__(self) -> None:
        self.calls: deque[Callable[[], None]] = deque()
        self.changed = threading.Condition()
        self.failures = 0
        self.has_dropped = False
        self.closed = False
        threading.Thread(target=self._work, daemon=True).start()

    def add(self, call: Callable[[], None]) -> None:
        with self.changed:
            self.calls.append(call)
            self.changed.notify_all()

    def drain(self, seconds: float) -> bool:
        """Wait until all calls are made, one fails, or none has ended for so long."""
        with self.changed:
            failures = self.failures
            self.changed.notify_all()
            while self.calls and self.failures == failures and self.changed.wait(seconds):
                pass
            return not self.calls

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()

    def _work(self) -> None:
        failed_attempts = 0
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.calls or self.closed)
                if self.closed:
                    return
            try:
                self.calls[0]()
            except Exception as error:  # Whatever it is, it must not reach the training.
                if not self.failures:
                    warn(f"MLflow failed, and will be tried again: {without_password(str(error))}")
                failed_attempts += not _is_server_unavailable(error)
                with self.changed:
                    self.failures += 1
                    self.changed.notify_all()
                    if failed_attempts < _MAX_ATTEMPTS:
                        self.changed.wait(_RETRY_DELAY_SECONDS)
                        continue
                    self.has_dropped = True
            with self.changed:
                failed_attempts = 0
                self.calls.popleft()
                self.changed.notify_all()


def _is_server_unavailable(error: Exception) -> bool:
    """An MlflowException has the response's status, or 500 after a connection error."""
    status: int = getattr(error, "get_http_status_code", lambda: 0)()
    return status >= 500 or status == 429
