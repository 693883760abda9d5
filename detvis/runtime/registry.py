"""Models that a master knows: checkpoints by their UUID, and registered models by their name."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import determined as det
from determined import errors
from determined.common import api
from determined.experimental import client

from detvis.errors import TransientError, UserError, first_line
from detvis.runtime.allocation import create_task_session
from detvis.runtime.local.checkpoints import UUID
from detvis.sources.staging import stage
from detvis.system.cache import private_cache

# The rest of a checkpoint is for resuming, and is three times as large.
_KEPT = ("model", "load_data.json")
_LATEST_VERSION = -1


class Registry:
    """It logs in when it first needs to: as the task in a container, and else as `det` does."""

    def __init__(self, master: str, downloaded_path: str | None) -> None:
        self.master, self.downloaded_path = master, downloaded_path

    @cached_property
    def _client(self) -> client.Determined:
        info = det.get_cluster_info()
        if info and info.master_url == self.master:
            return client.Determined._from_session(create_task_session(info))
        return client.Determined(self.master)

    def checkpoint_of(self, name: str) -> str:
        """Return the checkpoint UUID for a UUID, NAME, NAME:latest or NAME:VERSION."""
        if UUID.fullmatch(name.lower()):
            return name.lower()
        readings = [(name, _LATEST_VERSION)]  # A model's name may contain a colon.
        if match := re.fullmatch(r"(.+):(?:([0-9]{1,9})|latest)", name, re.IGNORECASE):
            readings.append((match[1], int(match[2] or _LATEST_VERSION)))
        with self._explaining(name):
            versions = []
            for model_name, number in readings:
                with suppress(api.errors.NotFoundException):
                    versions.append(self._get_model(model_name).get_version(number))
            if not versions:
                raise api.errors.NotFoundException(name)
        uuids = {version.checkpoint.uuid for version in versions if version and version.checkpoint}
        if len(uuids) > 1:
            raise UserError(
                f"{name} is both a model's name and a version of the model {readings[1][0]}. "
                f"Give one of the checkpoint UUIDs: {', '.join(sorted(uuids))}."
            )
        if not (uuids and UUID.fullmatch(uuid := uuids.pop())):
            raise UserError(f"The model {name} has no version. Run `det model register-version`.")
        return uuid

    def _get_model(self, name: str) -> client.Model:
        if ":" not in name:
            return self._client.get_model(name)
        # A master's gateway reads a colon in a URL's last segment as a verb, and replies 501.
        for model in self._client.list_models(name=name):
            if model.name == name:
                return model
        raise api.errors.NotFoundException(name)

    def _download(self, uuid: str, path: str) -> None:
        try:
            self._client.get_checkpoint(uuid).download(path)
        except errors.MultipleDownloadsFailed:
            if not det.get_cluster_info():
                raise
            # Unlike the master's API, its download proxy accepts only a user's token.
            checkpoint = client.Determined(self.master).get_checkpoint(uuid)
            checkpoint.download(path, client.DownloadMode.MASTER)

    def fetch(self, uuid: str) -> Path:
        """A folder with the checkpoint's model. It is downloaded once for each user and node."""

        def download(folder: Path) -> None:
            whole = folder / "checkpoint"
            with self._explaining(uuid):
                self._download(uuid, str(whole))
            if not (whole / "model").is_dir():
                raise UserError(f"The checkpoint {uuid} has no model of detvis. Give another.")
            for name in _KEPT:
                if (whole / name).exists():
                    (whole / name).rename(folder / name)
            shutil.rmtree(whole)

        return stage(private_cache(self.downloaded_path, "checkpoints") / uuid, download)

    @contextmanager
    def _explaining(self, name: str) -> Iterator[None]:
        try:
            yield
        except api.errors.NotFoundException:
            raise UserError(
                f"{name} is no path here, and the master {self.master} has no checkpoint or "
                "registered model of that name. See `det model list`."
            ) from None
        except (api.errors.UnauthenticatedException, api.errors.ForbiddenException, EOFError):
            raise UserError(
                f"The master {self.master} does not let you read {name}. Run `det user login`."
            ) from None
        except errors.CheckpointStateException as error:
            raise UserError(f"Cannot use the checkpoint {name}: {first_line(error)}.") from None
        except Exception as error:  # Each kind of storage has errors of its own.
            reason = first_line(error.__cause__ or error)[:300]
            raise TransientError(f"Cannot get {name} from {self.master}: {reason}.") from None
