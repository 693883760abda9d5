"""Which errors are worth a retry, and what the last log line advises."""

import errno
import signal
import urllib.error

import pytest

from detvis.errors import MAY_PASS, WILL_RECUR, TransientError, fetch_error, file_error
from detvis.runtime import failures

NCCL_ERROR = """NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.30.7
ncclSystemError: System call (e.g. socket, malloc) or external library call failed.
Last error:
"""


def caused_by(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("classify", "cause", "may_pass"),
    [
        (fetch_error, urllib.error.HTTPError("", 404, "", None, None), False),
        (fetch_error, urllib.error.HTTPError("", 429, "", None, None), True),
        (fetch_error, urllib.error.HTTPError("", 503, "", None, None), True),
        (fetch_error, FileNotFoundError(), False),
        (fetch_error, caused_by(FileNotFoundError(), ConnectionRefusedError()), True),
        (fetch_error, caused_by(PermissionError(), Exception()), False),
        (file_error, OSError(errno.ESTALE, ""), True),
        (file_error, OSError(errno.EACCES, ""), False),
        (file_error, ValueError(), False),
    ],
)
def test_which_causes_may_pass(classify, cause, may_pass):
    assert isinstance(classify(cause, "a message"), TransientError) == may_pass


def test_the_kernels_kills_are_counted(tmp_path, monkeypatch):
    (tmp_path / "events").write_text("oom 7\noom_kill 2\noom_kill_disable 1\n")
    monkeypatch.setattr(failures, "_OOM_COUNTS", [tmp_path / "absent", tmp_path / "events"])

    assert failures.oom_kills() == 2
    assert not isinstance(failures.death("Slot 0", -9, for_memory=True), TransientError)


@pytest.mark.parametrize(
    ("message", "verdict", "expected_texts"),
    [
        (
            f"{NCCL_ERROR}Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
            MAY_PASS,
            ["IPC_LOCK", "ibv_reg_mr", "ncclSystemError"],
        ),
        (f"{NCCL_ERROR}Call to mmap failed: Cannot allocate memory", MAY_PASS, ["Call to mmap"]),
        ("CUDA out of memory. Tried to allocate 2 GiB", WILL_RECUR, ["micro_batch_size"]),
        ("CUDA error: out of memory", WILL_RECUR, ["micro_batch_size"]),
        ("HIP out of memory. Tried to allocate 2 GiB", WILL_RECUR, ["micro_batch_size"]),
    ],
    ids=["memlock", "NCCL", "CUDA allocator", "CUDA driver", "HIP"],
)
def test_memory_error_is_classified_by_its_cause(message, verdict, expected_texts, capsys):
    failures.announce(RuntimeError(message))

    last_line = capsys.readouterr().err.splitlines()[-1]
    assert all(text in last_line for text in (verdict, *expected_texts))
    assert ("micro_batch_size" in last_line) == (verdict == WILL_RECUR)


def test_only_a_killed_rank_gets_advice_about_memory():
    aborted, killed = (
        str(failures.death("Slot 0", -number, for_memory=False))
        for number in (signal.SIGABRT, signal.SIGKILL)
    )

    assert "NCCL" in aborted and "memory" not in aborted
    assert "memory" in killed
