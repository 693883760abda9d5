"""`detvis predict`: a saved model on files and folders, with the results in a folder."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from detvis.commands.in_project import in_project
from detvis.commands.load import DetectorKeywords
from detvis.errors import reject_urls
from detvis.runtime.saved_model import Location, open_model
from detvis.system.project_files import project_of_model
from detvis.tasks.predict_result import PredictResult

if TYPE_CHECKING:
    from typing_extensions import Unpack


@in_project(project_of_model)
def predict(
    model: Location,
    inputs: Location | Iterable[Location],
    out: Location,
    *,
    master: str | None = None,
    direction: str | None = None,
    annotations: Location | None = None,
    pictures: bool = True,
    intensity_window: tuple[int, int] | None = None,
    device: str | None = None,
    slots: int | None = None,
    **options: "Unpack[DetectorKeywords]",
) -> PredictResult:
    """`annotations` is a COCO file: it gives a detector's ids, and limits the images.

    `slots` is the number of processes, one for each GPU.
    """
    reject_urls(out, annotations)
    opened, folder = open_model(model, master), Path(out).expanduser()
    from detvis.runtime.local.predict import predict_into
    from detvis.runtime.prediction import Request
    from detvis.tasks.inputs import list_inputs

    files = list_inputs([inputs] if isinstance(inputs, str | os.PathLike) else inputs, folder)
    ids = None if annotations is None else os.fspath(annotations)
    request = Request(files, pictures, ids, intensity_window, {"direction": direction, **options})
    return predict_into(folder, opened, request, device, slots)
