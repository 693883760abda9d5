"""Zip and tar archives, unpacked as plain files inside one folder."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from detvis.errors import UserError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
# Images hardly shrink, and annotations by about ten times.
MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 1 << 30
MAX_FILES = 20_000_000

_DAMAGED = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)


def is_archive(path: Path) -> bool:
    """By its suffix, or where it has none that says otherwise by its content."""
    name = path.name.lower()
    if name.endswith(ARCHIVE_SUFFIXES) or not path.is_file():
        return path.is_file()
    return not name.endswith(".parquet") and (zipfile.is_zipfile(path) or tarfile.is_tarfile(path))


def inside(folder: Path, name: str, origin: str) -> Path:
    parts = PurePosixPath(name.replace("\\", "/"))
    if parts.is_absolute() or ".." in parts.parts:
        raise UserError(f"{origin} would write outside its folder, to {name}.")
    return folder / parts


def unpack(path: Path, folder: Path, origin: str) -> None:
    room = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * path.stat().st_size)
    try:
        for count, (name, size, content) in enumerate(_files(path, origin), 1):
            target = inside(folder, name, origin)
            room -= size
            if room < 0 or count > MAX_FILES:
                raise UserError(
                    f"{origin} expands to over {MAX_EXPANSION} times its size, or to over "
                    f"{MAX_FILES} files. If you trust it, unpack it yourself and give the folder."
                )
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)
    except (*_DAMAGED, RuntimeError) as error:  # The last is for a password or an unknown method.
        reason = str(error).splitlines()[0].rstrip(":")
        raise UserError(
            f"Cannot unpack {origin}: {reason}. Give a whole zip or tar file."
        ) from None


def _files(path: Path, origin: str) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Neither library reads past a file's stated size."""
    if not tarfile.is_tarfile(path):
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if not entry.filename.endswith(("/", "\\")):
                    with archive.open(entry) as content:
                        yield _name_of(entry), entry.file_size, content
        return
    with tarfile.open(path) as tar:
        for member in tar:
            try:
                # A link is written as a copy of the file that it names in the archive.
                held = tar.extractfile(member)
            except (KeyError, RecursionError):
                raise UserError(
                    f"{origin} has a link that leads outside it: {member.name}."
                ) from None
            if held:
                yield member.name, held.raw.size, held  # type: ignore[attr-defined]


def _name_of(entry: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without the flag that says so."""
    if not entry.flag_bits & 0x800:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename
