"""An HTTP download that resumes after an interruption, with a Range request."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp
import fsspec.asyn

# Consecutive attempts that receive no new byte.
_MAX_STALLED_ATTEMPTS = 3
_RETRY_DELAY_SECONDS = 2.0
_INTERRUPTIONS = (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError, asyncio.TimeoutError)


def download_file(
    filesystem: Any,
    url: str,
    path: str | Path,
    has_checksum: bool = False,
    on_progress: Callable[[int], None] = lambda _: None,
) -> None:
    """Download `url` to `path` through fsspec's HTTP `filesystem`.

    With `has_checksum`, the caller verifies the result, so an existing `path` is always continued.
    Otherwise a transfer is continued only if the server confirms that the file has not changed.
    `on_progress` gets the number of bytes in `path`.
    """
    fsspec.asyn.sync(filesystem.loop, _download, filesystem, url, path, has_checksum, on_progress)


async def _download(
    filesystem: Any,
    url: str,
    path: str | Path,
    has_checksum: bool,
    on_progress: Callable[[int], None],
) -> None:
    session, target = await filesystem.set_session(), filesystem.encode_url(url)
    validator, max_size, stalled_attempts = None, 0, 0
    with open(path, "ab") as file:
        while True:
            headers = {"Accept-Encoding": "identity"}
            if file.tell() and (has_checksum or validator):
                headers["Range"] = f"bytes={file.tell()}-"
                headers |= {"If-Range": validator} if validator else {}
            try:
                async with session.get(target, headers=headers, raise_for_status=True) as response:
                    if response.status != 206:
                        file.truncate(file.seek(0, os.SEEK_SET))
                        validator = _get_validator(response.headers)
                    async for chunk in response.content.iter_any():
                        file.write(chunk)
                        on_progress(file.tell())
                return
            except _INTERRUPTIONS:
                stalled_attempts = 0 if file.tell() > max_size else stalled_attempts + 1
                max_size = max(max_size, file.tell())
                if stalled_attempts == _MAX_STALLED_ATTEMPTS:
                    raise
                await asyncio.sleep(_RETRY_DELAY_SECONDS * stalled_attempts)


def _get_validator(headers: Any) -> str | None:
    """aiohttp decodes a Content-Encoding, and the file's size is then not an offset in the body."""
    validator = headers.get("ETag") or headers.get("Last-Modified")
    return None if "Content-Encoding" in headers else validator
