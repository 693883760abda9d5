"""Archives and URLs as sources."""

import io
import multiprocessing
import os
import shutil
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from detvis import UserError
from detvis.sources import archives
from detvis.sources.locate import locate
from tests import exports
from tests.exports import expected, photos


def loaded(source):
    return exports.loaded(source, unlabelled="background")


def packed(folder, kind, seed=0):
    shutil.rmtree(folder / "my set", ignore_errors=True)
    exports.write_yolo(folder / "my set", photos(seed))
    return shutil.make_archive(str(folder / "export"), kind, folder, "my set")


def in_new_processes(source, count=1):
    """As ranks do. A process keeps the version that it uses from being removed."""
    with multiprocessing.get_context("fork").Pool(count) as pool:
        return pool.starmap(locate, [(str(source), None, "detection")] * count)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_staged_once_and_again_when_it_changes(kind, tmp_path):
    archive = packed(tmp_path, kind)
    (first,) = set(in_new_processes(archive, 4))
    (first / "mark").touch()
    assert in_new_processes(archive) == [first]
    assert (first / "mark").exists()

    packed(tmp_path, kind, seed=1)

    assert loaded(archive) == expected(photos(1))
    assert not first.exists()


def test_a_version_in_use_outlives_a_newer_one(tmp_path):
    archive = packed(tmp_path, "zip")
    in_use = locate(archive, None, "detection")
    packed(tmp_path, "zip", seed=1)

    assert in_new_processes(archive) != [in_use]
    assert loaded(in_use) == expected(photos())


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.fetched.append(self.path)
        super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "site").mkdir()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")
    ) as server:
        server.fetched, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_url_is_fetched_once_and_again_when_it_changes(site, tmp_path):
    os.utime(packed(tmp_path / "site", "zip"), (1e9, 1e9))
    url = f"{site.url}/export.zip"

    assert loaded(url) == loaded(url) == expected(photos())
    assert site.fetched == ["/export.zip"]
    packed(tmp_path / "site", "zip", seed=1)
    assert loaded(url) == expected(photos(1))


def test_a_folder_on_a_web_server_or_in_a_store(site, tmp_path):
    exports.write_voc(tmp_path / "site" / "set [1]", photos())
    store = fsspec.filesystem("memory")
    for file in (tmp_path / "site").rglob("*.*"):
        store.pipe_file(f"/bucket/{file.relative_to(tmp_path / 'site')}", file.read_bytes())

    assert loaded(f"{site.url}/") == expected(photos())
    assert loaded("memory://bucket") == expected(photos())


def test_a_urls_key_is_neither_stored_nor_shown(site, classifier, tmp_path):
    shutil.make_archive(str(tmp_path / "site" / "set"), "zip", classifier.source)
    run = classifier.train(
        tmp_path / "run", {"data.source": f"{site.url}/set.zip?key=sesame"}, epochs=1
    )

    assert site.fetched == ["/set.zip?key=sesame"]
    assert not [
        file
        for file in run.folder.path.rglob("*.*")
        if file.is_file() and b"sesame" in file.read_bytes()
    ]
    with pytest.raises(UserError, match=r"Cannot fetch \S+gone\.zip: 404") as error:
        locate(f"{site.url}/gone.zip?key=sesame", None, "detection")
    assert "sesame" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "link", "message"),
    [
        ("../escaped", None, "would write outside"),
        ("a\\..\\..\\escaped", None, "would write outside"),
        ("link", "../../neighbour", "link that leads outside"),
    ],
)
def test_an_archive_cannot_reach_outside_its_folder(name, link, message, tmp_path):
    member = tarfile.TarInfo(name)
    if link:
        member.type, member.linkname = tarfile.SYMTYPE, link
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(member, io.BytesIO())

    with pytest.raises(UserError, match=message):
        locate(str(tmp_path / "a.tar"), None, "detection")
    assert not list(tmp_path.rglob("escaped"))


def test_a_bomb_and_a_torn_archive_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as bomb:
        bomb.writestr("zeros", bytes(10_000_000))
    torn = packed(tmp_path, "gztar")
    os.truncate(torn, os.path.getsize(torn) // 2)

    for archive, message in ((tmp_path / "bomb.zip", "expands to over"), (torn, "Cannot unpack")):
        with pytest.raises(UserError, match=message):
            locate(str(archive), None, "detection")
    assert not list((tmp_path / "cache").rglob("sources/*/[!.]*"))


def test_a_signed_url_goes_as_written_and_is_staged_once_for_all_signatures(site, tmp_path):
    packed(tmp_path / "site", "zip")
    urls = [f"{site.url}/export.zip?id=1&X-Amz-Signature=a%2Fb%3A{n}" for n in range(2)]

    assert locate(urls[0], None, "detection") == locate(urls[1], None, "detection")
    assert site.fetched == [urls[0].removeprefix(site.url)]
    assert locate(urls[0].replace("id=1", "id=2"), None, "detection") != locate(
        urls[0], None, "detection"
    )


def test_a_staged_copy_that_lost_files_is_made_again(tmp_path):
    archive = packed(tmp_path, "zip")
    next(locate(archive, None, "detection").rglob("labels/train/*.txt")).unlink()

    assert loaded(archive) == expected(photos())


def test_a_missing_source_is_not_taken_from_a_shared_folder(tmp_path, monkeypatch):
    exports.write_voc(tmp_path / "shared" / "photos", photos())
    monkeypatch.chdir(tmp_path)

    with pytest.raises(UserError, match=r"photos does not exist\. If you mean \S+/shared/photos"):
        locate("photos", str(tmp_path / "shared"), "detection")


def test_generated_shapes_are_each_users_own(tmp_path):
    folder = locate("shapes", str(tmp_path), "translation")

    assert folder.parent == tmp_path / f"detvis-cache-{os.getuid()}"
