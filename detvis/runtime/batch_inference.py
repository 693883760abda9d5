"""`detvis predict` as a trial, on Determined's Core API.

Progress is the set of finished parts in the checkpoint storage, so a job resumes on any slots.
`torch_batch_process` is not used: it counts progress in batches for each worker, and assumes that
all nodes have the same number of slots.
"""

import json
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from determined import core
from determined.experimental import checkpoint

from detvis.config.files import is_test_mode
from detvis.errors import UserError
from detvis.runtime import harness, master
from detvis.runtime.allocation import create_task_session
from detvis.runtime.batch_config import METRIC_NAMES, PredictData, read_predict_config
from detvis.runtime.batch_store import BatchStore
from detvis.runtime.prediction import claim_device
from detvis.runtime.saved_model import Model, open_model, pinned
from detvis.settings import as_list
from detvis.tasks.inputs import Input, list_inputs
from detvis.tasks.predict_result import ModelIdentity
from detvis.tasks.predictions import Part, Predictions

# Each round ends with an upload, a barrier and a check for preemption.
_MAX_ROUNDS = 200
_JOB, _METADATA = "job", "metadata.json"
# A master keeps a checkpoint as the best only if a validation has the same step.
_RESULTS_STEP = 1


class _Job(NamedTuple):
    """What the first start has found. The source and the registry may change after it."""

    model: str
    weights_sha256: str
    files: list[Any]


def run_batch_inference() -> None:
    info, config = master.cluster_info(), harness.experiment_config()
    data = read_predict_config(config)
    store = BatchStore(
        f"{harness.trial_identity()} {data.model_dump_json()}", info.trial.experiment_id
    )
    if info.latest_checkpoint == store.results:
        print(f"The results are already in the checkpoint {store.results}.")
        return
    if info.latest_checkpoint:
        raise UserError(
            f"This trial already has the checkpoint {info.latest_checkpoint}, which the master "
            "would delete after new results. Submit a new experiment for other `data` settings."
        )
    group = core.DistributedContext.from_torch_distributed() if "RANK" in os.environ else None
    with core.init(distributed=group, preempt_mode=core.PreemptMode.WorkersAskChief) as context:
        is_chief = context.distributed.rank == 0
        job, finished_parts = context.distributed.broadcast(
            is_chief and _load_progress(data, store, is_test_mode(config))
        )
        model = _open(data, job.model)
        if (identity := model.identify()).weights_sha256 != job.weights_sha256:
            raise UserError(
                f"{data.model} is not the model that this trial began with. Start another."
            )
        if is_chief:
            print(f"Model: {identity}")
            if job.model == identity.checkpoint_uuid:  # The master knows it.
                source = checkpoint.Checkpoint(create_task_session(info), job.model)
                context.experimental.report_task_using_checkpoint(source)
        use_gpu = bool(info.slot_ids) and torch.cuda.is_available()
        device = claim_device(context.distributed.local_rank, use_gpu)
        run = data.request([Input(*file) for file in job.files]).start(model, device)
        pending = [number for number in run.numbers if str(number) not in finished_parts]
        if _predict_parts(context, run, store, pending) and is_chief:
            _publish_results(context, run, store, identity)
        context.distributed.allgather(None)  # The ranks exit together.


def _open(data: PredictData, model: str) -> Model:
    return open_model(model, downloaded_path=data.downloaded_path)


def _get_origin() -> dict[str, int]:
    trial = master.cluster_info().trial
    return {"experiment_id": trial.experiment_id, "trial_id": trial.trial_id}


def _load_progress(data: PredictData, store: BatchStore, is_test: bool) -> tuple[_Job, set[str]]:
    """Return the job and the names of its finished parts. The first start creates the job."""
    finished_parts = store.whole_work()
    new_job = None if _JOB in finished_parts else _create_job(data, is_test)
    print(
        f"Until it completes, this job uses the directories {store.work} and {store.results} of "
        "the checkpoint storage. Delete both if you abandon it."
    )
    if new_job:
        with store.adding_work() as directory, store.adding_results() as writing:
            (directory / _JOB).write_text(json.dumps(new_job))
            with writing(_METADATA) as path:
                path.write_text(json.dumps(_get_origin()))
    return _Job(*store.read_json(store.work, _JOB)), finished_parts


def _create_job(data: PredictData, is_test: bool) -> _Job:
    for source in as_list(data.source):
        if not os.path.exists(os.path.expanduser(source)):
            raise UserError(
                f"data.source {source} does not exist. Give a folder of images. A container sees "
                "a node's folder only if bind_mounts lists it."
            )
    files = list_inputs(as_list(data.source))[: 1 if is_test else None]
    model = _open(data, name := pinned(data.model))
    data.request(files).start(model, "cpu")  # Invalid options fail before the job is stored.
    return _Job(name, model.identify().weights_sha256, files)


def _predict_parts(
    context: core.Context, run: Predictions, store: BatchStore, pending: list[int]
) -> bool:
    """Predict this rank's share of the `pending` parts. Return False after a preemption."""
    rank, slots = context.distributed.rank, context.distributed.size
    part_count, image_count = len(run.numbers), len(run.output.files)
    if rank == 0:
        done_count = min(image_count, run.part_size * (part_count - len(pending)))
        print(f"Predicting {image_count} images on {slots} slots: {done_count} are done.")
    parts_per_rank = max(1, math.ceil(len(pending) / slots / _MAX_ROUNDS))
    while pending:
        numbers = pending[rank * parts_per_rank : (rank + 1) * parts_per_rank]
        pending = pending[slots * parts_per_rank :]
        # The pictures are uploaded first, as a part says that they are there.
        with store.adding_work() as directory, store.adding_results() as writing:
            parts = run.parts(numbers, writing, quiet=True)
            for number, part in zip(numbers, parts, strict=True):
                part.save(directory, number)
        context.distributed.gather(None)
        if rank == 0:
            context.train.report_progress(1 - len(pending) / part_count)
        if pending and context.preempt.should_preempt():
            return False
    return True


def _publish_results(
    context: core.Context, run: Predictions, store: BatchStore, model: ModelIdentity
) -> None:
    """Merge the parts, and report the results to the master as this trial's only checkpoint."""
    metadata = {"steps_completed": _RESULTS_STEP, **_get_origin()}
    sizes: dict[str, int] = {}
    with store.all_work() as directory, store.adding_results() as writing:

        def read_parts() -> Iterator[Part]:
            for number in run.numbers:
                yield (part := Part.read(directory, number))
                if part.picture_folder:  # One entry for all pictures, which may be millions.
                    name = f"{part.picture_folder}/"
                    sizes[name] = sizes.get(name, 0) + part.picture_bytes

        result = run.finish(read_parts(), writing, model)
        with writing(_METADATA) as path:
            path.write_text(json.dumps(metadata))
        sizes |= {file.name: file.stat().st_size for file in path.parent.iterdir()}
    if not result.images:
        store.discard_work()
        store.discard_results()
        raise UserError(
            f"None of the {len(result.failed)} images in data.source can be read. "
            f"The first error: {next(iter(result.failed.values()), None)}"
        )
    metrics = dict(zip(METRIC_NAMES, (result.images, len(result.failed)), strict=True))
    context.train.report_validation_metrics(_RESULTS_STEP, metrics)
    harness.report_checkpoint(context, store.results, sizes, metadata)
    store.discard_work()
    print(result.summary())
    # Determined silently skips a download into a directory that has a metadata.json.
    command = f"det checkpoint download {store.results} --output-dir predictions-{store.results}"
    print(f"To get the results: {command}")
