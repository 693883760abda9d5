"""A source at a URL, copied once per node, and again when it has changed."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
import fsspec
from fsspec.implementations.http import HTTPFileSystem
from tqdm import tqdm

from detvis.errors import fetch_error
from detvis.sources.archives import inside, is_archive, unpack
from detvis.sources.http_download import download_file
from detvis.sources.staging import stage_version, staged_copies
from detvis.system.cache import private_cache
from detvis.urls import public_url, unsigned, without_secrets_of

_SILENCE_SECONDS = 60
_TRANSFERS = 16
# What servers and stores call the things that change with a file's content.
_VERSION_KEYS = ("ETag", "Content-MD5", "Digest", "Last-Modified", "etag", "generation", "mtime")


def stage_remote(url: str, downloaded_path: str | None) -> Path:
    """The folder of the copy. An archive is unpacked in it."""
    with _reaching(url):
        remote, files = _list(url)
    marks = [
        (name, info.get("size"), list(map(info.get, _VERSION_KEYS))) for name, info in files.items()
    ]
    # With no mark of its version, a copy serves the processes of one launch.
    launch = os.environ.get("DET_ALLOCATION_ID") or os.getpgrp()
    version = repr((sorted(marks), all(any(mark) for *_, mark in marks) or launch))

    def fill(folder: Path) -> None:
        targets = [inside(folder, name, public_url(url)) for name in files]
        for parent in {target.parent for target in targets}:
            parent.mkdir(parents=True, exist_ok=True)
        with _reaching(url):
            _fetch(remote, [info["name"] for info in files.values()], list(map(str, targets)))
        if len(targets) == 1 and is_archive(targets[0]):
            archive = targets[0].replace(folder / ".download")
            unpack(archive, folder, public_url(url))
            archive.unlink()

    copies = staged_copies(private_cache(downloaded_path, "sources"), unsigned(url))
    return stage_version(copies, hashlib.sha256(version.encode()).hexdigest(), fill)


def fetch_file(url: str, path: Path, size: int, advice: str) -> None:
    """Complete `path` to `size` bytes, with a progress bar. The caller verifies its checksum."""

    def show_progress(byte_count: int) -> None:
        bar.update(byte_count - bar.n)
        if byte_count > size:
            path.unlink()
            raise ValueError("it is larger than it should be")

    if path.exists() and path.stat().st_size >= size:
        return
    bar = tqdm(desc=url.rpartition("/")[2], total=size, unit="B", unit_scale=True, mininterval=5)
    with bar, _reaching(url, advice):
        download_file(_http(url), url, path, has_checksum=True, on_progress=show_progress)


def _http(url: str) -> Any:
    # By default, aiohttp gives a whole download five minutes, and ignores a proxy.
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    options = {"timeout": timeout, "trust_env": True}
    # A signature covers the URL as it is written, so the URL must not be quoted again.
    as_written = "?" in url and url.isascii() and " " not in url
    return fsspec.filesystem(
        "http", client_kwargs=options, encoded=as_written, skip_instance_cache=True
    )


def _list(url: str) -> tuple[Any, dict[str, dict[str, Any]]]:
    """The file system, and what it says of each file, by its path in the copy."""
    if urlsplit(url).scheme not in ("http", "https"):
        remote, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        found = remote.find(path, detail=True)
        top = os.path.dirname(path) if path in found else path
        files = {
            os.path.relpath(name, top): info for name, info in found.items() if name[-1] != "/"
        }
    else:
        remote = _http(url)
        files = {unquote(os.path.basename(urlsplit(url).path)) or "download": remote.info(url)}
        if next(iter(files.values())).get("mimetype") == "text/html":
            files = dict(_linked_from(remote, url.rstrip("/") + "/", ""))
    if not files:
        raise FileNotFoundError("there are no files there")
    return remote, files


def _linked_from(remote: Any, top: str, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The files of a web server's folder listing. Links that lead elsewhere are left alone."""
    for link in remote.ls(top + folder, detail=False):
        name = link.removeprefix(top + folder).removeprefix("./")
        if not name or name[0] == "." or set(name.rstrip("/")) & set("/?#:"):
            continue
        if name.endswith("/"):
            yield from _linked_from(remote, top, folder + name)
        else:
            yield unquote(folder + name), remote.info(top + folder + name)


def _fetch(remote: Any, names: list[str], targets: list[str]) -> None:
    # Not `get`, which takes the brackets and question marks in a name for a pattern.
    is_http = isinstance(remote, HTTPFileSystem)  # The clients of object stores retry on their own.
    fetch = partial(download_file, remote) if is_http else remote.get_file
    with ThreadPoolExecutor(_TRANSFERS) as threads:
        list(threads.map(fetch, names, targets))


@contextmanager
def _reaching(url: str, advice: str = "Check the URL and your access to it.") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each store's client has errors of its own.
        reason = without_secrets_of(url, str(error.__cause__ or error) or type(error).__name__)
        missing = getattr(error.__cause__, "name", None) if isinstance(error, ImportError) else None
        advice = f"Run: pip install {missing}" if missing else advice
        raise fetch_error(
            error, f"Cannot fetch {public_url(url)}: {reason.rstrip('.')}. {advice}"
        ) from None
