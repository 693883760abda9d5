"""`detvis init`: a folder that is ready for `detvis train` and `det experiment create`."""

import os
from pathlib import Path

from detvis.errors import UserError, first_few
from detvis.system.project_files import project_files


def init(folder: str | os.PathLike[str]) -> Path:
    """Nothing is written if a file that is already there would change."""
    root = Path(folder).expanduser()
    contents = {root / place: source.read_bytes() for place, source in project_files().items()}
    try:
        changed = [at for at, new in contents.items() if at.exists() and at.read_bytes() != new]
        if changed:
            raise UserError(f"This would overwrite {first_few(changed, 3)}. Give a new folder.")
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {root}: {error.strerror}. Give another folder.") from None
    return root
