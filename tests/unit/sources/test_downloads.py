"""Built-in data sets, from a server on loopback."""

import hashlib
import io
import multiprocessing
import os
import threading
import time
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from detvis import UserError
from detvis.errors import TransientError
from detvis.sources import http_download
from detvis.sources.downloads import DOWNLOADS, Archive
from detvis.sources.locate import locate

FILES = {"monet2photo/trainA/a.jpg": b"a" * 5000, "monet2photo/trainB/b.jpg": b"b" * 5000}
processes = multiprocessing.get_context("fork")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        content, offset = server.archives[self.path], 0
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        if self.headers["Range"] and server.has_ranges and self.headers["If-Range"] in (None, etag):
            offset = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        content = content[offset:]
        server.offsets.append(offset)
        self.send_response(206 if offset else 200)
        self.send_header("ETag", etag)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: server.first_chunk_size])
        server.half_sent.set()
        server.may_finish.wait()
        if server.is_interrupted(self.path):
            time.sleep(0.05)  # aiohttp discards what it has buffered when the connection drops.
        else:
            self.wfile.write(content[server.first_chunk_size :])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.archives, server.requests, server.offsets = {}, [], []
    server.first_chunk_size, server.has_ranges, server.is_interrupted = 100, True, lambda _: False
    monkeypatch.setattr(http_download, "_RETRY_DELAY_SECONDS", 0)
    server.half_sent, server.may_finish = threading.Event(), threading.Event()
    server.may_finish.set()

    def offer(name, *contents):
        """Point a built-in set at archives with these files."""
        archives = []
        for number, files in enumerate(contents):
            packed = io.BytesIO()
            with zipfile.ZipFile(packed, "w") as archive:
                for path, content in files.items():
                    archive.writestr(path, content)
            content = server.archives[f"/{number}.zip"] = packed.getvalue()
            url = f"http://127.0.0.1:{server.server_port}/{number}.zip"
            archives.append(Archive(url, len(content), hashlib.sha256(content).hexdigest()))
        monkeypatch.setitem(DOWNLOADS, name, replace(DOWNLOADS[name], archives=tuple(archives)))

    server.offer = offer
    offer("monet2photo", FILES)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.may_finish.set()
    server.shutdown()
    server.server_close()


def fetch_and_check(folder):
    found = locate("monet2photo", str(folder), "translation")
    files = {
        str(p.relative_to(folder)): p.read_bytes() for p in found.rglob("[!.]*") if p.is_file()
    }
    assert files == FILES


def visible(folder):
    """The entries of `folder`, with the cached archives in place of the cache directory."""
    paths = [*folder.iterdir(), *folder.glob("detvis-cache-*/archives/*")]
    names = (path.name for path in paths if not path.name.startswith("detvis-cache-"))
    return [name for name in names if not name.endswith((".lock", "-staged"))]


def test_many_ranks_download_once_and_see_the_set_only_when_whole(server, tmp_path):
    server.may_finish.clear()
    ranks = [processes.Process(target=fetch_and_check, args=[tmp_path]) for _ in range(4)]
    for rank in ranks:
        rank.start()
    assert server.half_sent.wait(30)
    ranks[0].join(0.5)
    assert all(rank.is_alive() for rank in ranks)
    assert not (tmp_path / "monet2photo").exists()

    server.may_finish.set()
    for rank in ranks:
        rank.join(30)
    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert server.requests == ["/0.zip"]
    assert visible(tmp_path) == ["monet2photo"]


def test_a_rank_that_dies_downloading_blocks_nobody(server, tmp_path):
    server.may_finish.clear()
    rank = processes.Process(target=fetch_and_check, args=[tmp_path])
    rank.start()
    assert server.half_sent.wait(30)
    rank.kill()
    rank.join()
    server.may_finish.set()

    fetch_and_check(tmp_path)


def test_a_copy_that_is_already_there_is_used_as_it_is(server, tmp_path):
    (tmp_path / "monet2photo" / "mine").mkdir(parents=True)

    assert visible(locate("monet2photo", str(tmp_path), "translation")) == ["mine"]
    assert server.requests == []


def test_cocos_three_archives_make_one_folder(server, tmp_path):
    names = ["annotations", "train2017", "val2017"]
    server.offer("coco2017", *({f"{name}/file": b""} for name in names))

    assert sorted(visible(locate("coco2017", str(tmp_path), "detection"))) == names


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("changed", "expected SHA-256.*earlier address"),
        ("too long", "Cannot fetch .* larger than it should be"),
        ("escaping", "would write outside its folder"),
    ],
)
def test_a_faulty_download_leaves_nothing(fault, message, server, tmp_path):
    if fault == "changed":
        server.archives["/0.zip"] = server.archives["/0.zip"].replace(b"aaaa", b"aaab")
    elif fault == "too long":
        server.archives["/0.zip"] += b"more"
    elif fault == "escaping":
        server.offer("monet2photo", FILES | {"../escaped": b""})

    with pytest.raises(UserError, match=message):
        fetch_and_check(tmp_path)
    assert visible(tmp_path) == []


@pytest.mark.parametrize("has_ranges", [True, False])
def test_interrupted_download_continues_in_the_same_call(has_ranges, server, tmp_path):
    server.has_ranges, server.is_interrupted = has_ranges, lambda _: len(server.requests) <= 2

    fetch_and_check(tmp_path)

    assert server.offsets == ([0, 100, 200] if has_ranges else [0, 0, 0])
    assert visible(tmp_path) == ["monet2photo"]


def test_failed_download_keeps_verified_and_partial_archives(server, tmp_path):
    server.offer("monet2photo", *({name: content} for name, content in FILES.items()))
    server.has_ranges, server.is_interrupted = False, "/1.zip".__eq__
    with pytest.raises(TransientError, match=r"Cannot fetch .*Not enough data.*Try again"):
        fetch_and_check(tmp_path)
    assert not (tmp_path / "monet2photo").exists()
    server.has_ranges, server.is_interrupted = True, lambda _: False
    server.requests, server.offsets = [], []

    fetch_and_check(tmp_path)

    assert (server.requests, server.offsets) == (["/1.zip"], [100])


@pytest.mark.parametrize("is_changed", [False, True])
def test_url_without_a_checksum_continues_only_if_unchanged(is_changed, server, tmp_path):
    server.archives["/file"] = b"a" * 1000

    def interrupt_first_request(_path):
        server.archives["/file"] = (b"b" if is_changed else b"a") * 1000
        return len(server.requests) == 1

    server.is_interrupted = interrupt_first_request
    url = f"http://127.0.0.1:{server.server_port}/file"

    http_download.download_file(fsspec.filesystem("http"), url, tmp_path / "file")

    assert (tmp_path / "file").read_bytes() == server.archives["/file"]
    assert server.offsets == [0, 0 if is_changed else 100]


def test_a_download_is_for_all_users_and_is_refused_when_it_has_lost_files(server, tmp_path):
    umask = os.umask(0o077)
    try:
        folder = locate("monet2photo", str(tmp_path), "translation")
    finally:
        os.umask(umask)

    assert all(path.stat().st_mode & 0o004 for path in (folder, *folder.rglob("*")))
    (folder / "trainA" / "a.jpg").unlink()
    with pytest.raises(UserError, match="has lost files since it was downloaded"):
        locate("monet2photo", str(tmp_path), "translation")
