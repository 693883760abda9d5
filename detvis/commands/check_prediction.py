"""`detvis check` for a batch inference config, which runs only on a cluster."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from detvis.config.files import Config

if TYPE_CHECKING:
    from detvis.sources.problems import Problems


def check_prediction(config: Config, path: Path, problems: "Problems") -> dict[str, str]:
    """Return the plan's rows. A model or source that is not on this machine gives a warning."""
    from detvis.runtime.batch_config import read_predict_config
    from detvis.runtime.saved_model import open_model
    from detvis.settings import as_list
    from detvis.tasks.inputs import list_inputs

    data = read_predict_config(config)
    sources = as_list(data.source)
    rows = {"model": data.model, "source": ", ".join(sources)}
    for source in (missing := [source for source in sources if not _exists(source)]):
        message = f"data.source {source} is not on this machine. bind_mounts must provide it."
        problems.warning("not checked", path, message)
    files = [] if missing else list_inputs(sources)
    if files:
        rows["source"] += f" ({len(files)} images)"
    if not _exists(data.model):
        message = f"data.model {data.model} is not on this machine. The trial will look it up."
        problems.warning("not checked", path, message)
        return rows
    model = open_model(data.model)
    if files:
        data.request(files).start(model, "cpu")
    else:
        model.predictor("cpu", data.intensity_window, **data.get_options())
    return rows | {"model": f"{data.model} ({model.identify()})"}


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))
