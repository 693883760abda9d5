"""A record of the results that detvis wrote in a folder. It replaces those, and no others."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from detvis.system.files import checksum, in_the_way, replacing

_RECORD = ".detvis-written"


class Written:
    def __init__(self, folder: Path, paths: Iterable[Path]) -> None:
        """Refuses at once, unless all of `paths` may be written. The caller holds the folder."""
        self.folder, self.record = folder, folder / _RECORD
        there = [path for path in paths if os.path.lexists(path)]
        if not self.record.exists():  # Earlier releases kept none.
            found = (file for file in folder.rglob("[!.]*") if file.is_file()) if there else ()
            self.record.write_text("".join(self._entry(file, file) for file in found))
        known = set(self.record.read_text(errors="replace").splitlines(keepends=True))
        for path in there:
            if not path.is_file() or self._entry(path, path) not in known:
                raise in_the_way(path)

    @contextmanager
    def replacing(self, path: Path, durably: bool = True) -> Iterator[Path]:
        """A file to write, which is on record before it takes the place of `path`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durably) as partial:
            yield partial
            with self.record.open("a") as record:
                record.write("\n" + self._entry(path, partial))

    def _entry(self, path: Path, content: Path) -> str:
        return json.dumps([str(path.relative_to(self.folder)), checksum(content)]) + "\n"
