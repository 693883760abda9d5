"""The config of a batch inference, as in configs/predict.yaml."""

from detvis.config.experiment import validate_section
from detvis.config.files import Config, is_test_mode, section
from detvis.errors import UserError, reject_urls
from detvis.runtime.prediction import Request
from detvis.settings import Sources, Text, Window, as_list
from detvis.tasks.detection.options import DetectorOptions
from detvis.tasks.inputs import Input

METRIC_NAMES = ("images", "unreadable_images")
_DEFAULT_RETENTION = {"save_experiment_best": 0, "save_trial_best": 1, "save_trial_latest": 1}


class PredictData(DetectorOptions):
    model: Text
    source: Sources
    annotations: Text | None = None
    pictures: bool = True
    direction: Text | None = None
    intensity_window: Window | None = None
    downloaded_path: str | None = None

    def get_options(self) -> Config:
        """Return the options of the task's predictor."""
        return self.model_dump(include={"direction", *DetectorOptions.model_fields})

    def request(self, files: list[Input]) -> Request:
        options = self.get_options()
        return Request(files, self.pictures, self.annotations, self.intensity_window, options)


def read_predict_config(config: Config) -> PredictData:
    """Return the `data` section. Reject a config whose results the master would delete."""
    data = validate_section(PredictData, "data", config.get("data") or {})
    reject_urls(data.model, data.annotations, *as_list(data.source))
    storage = section(config, "checkpoint_storage")
    retention = {
        key: default if storage.get(key) is None else storage[key]
        for key, default in _DEFAULT_RETENTION.items()
    }
    has_metric = section(config, "searcher").get("metric") in METRIC_NAMES
    is_retained = retention["save_trial_latest"] or (has_metric and any(retention.values()))
    if not (is_retained or is_test_mode(config)):
        raise UserError(
            "checkpoint_storage.save_trial_latest is 0, so the master would delete the results "
            "when the experiment ends. Set it to 1."
        )
    return data
