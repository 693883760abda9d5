"""The error for a user's mistake, and the error for a fault that a retry may fix."""

import difflib
import errno
import importlib
import re
import sys
from collections.abc import Iterable
from typing import Any

from detvis.urls import public_url, restore_scheme, without_password

# A trial's log ends with one of these, and a config's `log_policies` look for the first.
WILL_RECUR = "detvis (a retry will not help)"
MAY_PASS = "detvis (a retry may help)"
NO_RETRY_POLICY = (
    r"{name: detvis error, pattern: 'detvis \(a retry will not help\)', action: cancel_retries}"
)

SIZE_KEYS = "min_size and max_size, image_size, or data.img_height and img_width"

# What a network file system or a full disk gives. The next try may get another node.
_PASSING_ERRNOS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ENOSPC}
_LASTING_STATUSES = set(range(400, 500)) - {408, 429}


class UserError(Exception):
    """Says in one line what is wrong and how to fix it. Commands print it with no traceback."""

    def __init__(self, message: str) -> None:
        # A loader worker's error comes back rebuilt, with its traceback as the message.
        _, _, message = message.rpartition(f"\n{__name__}.{type(self).__name__}: ")
        super().__init__(without_password(" ".join(message.strip().splitlines())))


class TransientError(UserError):
    """The same command may work the next time, so a master should try again."""


def file_error(cause: BaseException, message: str) -> UserError:
    may_pass = getattr(cause, "errno", None) in _PASSING_ERRNOS
    return TransientError(message) if may_pass else UserError(message)


def fetch_error(cause: BaseException, message: str) -> UserError:
    """Transient, unless the name is wrong or the server has refused."""
    # Where aiohttp, urllib and the hub's client keep the HTTP status.
    response = getattr(cause, "response", None)
    status = getattr(cause, "status", None) or getattr(response, "status_code", None)
    if status in _LASTING_STATUSES or isinstance(cause, PermissionError | ImportError):
        return UserError(message)
    if cause.__cause__:  # Clients report a lost connection as a missing file.
        return fetch_error(cause.__cause__, message)
    is_wrong = isinstance(cause, FileNotFoundError | ValueError)
    return UserError(message) if is_wrong else TransientError(message)


def unknown_key(section: str, key: str, valid: Iterable[str]) -> UserError:
    """The refusal of a config key, with the nearest valid one. `section` is '' or ends in '.'."""
    typed, known = str(key).lower(), list(valid)
    initials = "".join(word[:1] for word in typed.split("_"))  # learning_rate is lr.
    nearest = [initials] if initials in known else difflib.get_close_matches(typed, known, n=1)
    if nearest:
        advice = f"Did you mean {section}{nearest[0]}?"
    elif section:
        advice = f"The keys there are: {', '.join(known)}."
    else:
        advice = f"Did you mean hyperparameters.{key} or data.{key}?"
    return UserError(f"{section}{key} is not a known key. {advice}")


def reject_urls(*paths: object) -> None:
    """For arguments that must be local. As a path, a URL's secrets would be printed or stored."""
    for path in paths:
        if re.match(r"[\w+.-]{2,}:(:\S*:)?//", url := restore_scheme(str(path))):
            raise UserError(f"{public_url(url)} is a URL. Give a path on this machine.")


def import_extra(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise UserError(f"{purpose} needs {module}. Run: pip install {module}") from None


def warn(message: str) -> None:
    print(
        f"Warning: {without_password(message).splitlines()[0][:300]}", file=sys.stderr, flush=True
    )


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """A list for a message, cut short."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
