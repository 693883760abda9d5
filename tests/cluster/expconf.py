"""What a master makes of a config's text."""

import json
import warnings

from ruamel.yaml import YAML

from tests.cluster import recorded

# The rest of the recorded config is what the master filled in.
_GIVEN = ("name", "entrypoint", "data", "hyperparameters", "searcher", "checkpoint_storage")


class Refused(Exception):
    pass


def parse(text):
    """As YAML 1.1, and then through JSON."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of 1e-4, which a master takes too.
        return _through_json(YAML(typ="safe", pure=True).load(f"%YAML 1.1\n---\n{text}"))


def accept(text, storage):
    config = parse(text)
    if problems := recorded.schemas().check(config):
        raise Refused("; ".join(problems))
    defaults = {
        k: v for k, v in recorded.reply("experiments/1")["config"].items() if k not in _GIVEN
    }
    defaults["reproducibility"]["experiment_seed"] = 1_700_000_000
    filled = recorded.schemas().with_defaults(merge(defaults, config))
    variables = filled["environment"]["environment_variables"]
    if isinstance(variables, list):
        by_device = dict.fromkeys(("cpu", "cuda", "rocm"), variables)
        filled["environment"]["environment_variables"] = by_device
    master_storage = recorded.reply("experiments/1")["config"]["checkpoint_storage"]
    settings = master_storage | (config.get("checkpoint_storage") or {})
    retention = {key: value for key, value in settings.items() if key.startswith("save_")}
    return _through_json(
        filled
        | {
            "hyperparameters": _typed(config.get("hyperparameters") or {}),
            "log_policies": defaults["log_policies"] + (config.get("log_policies") or []),
            "checkpoint_storage": retention | {"type": "directory", "container_path": str(storage)},
        }
    )


def _through_json(value):
    if isinstance(value, dict):
        named = {k if isinstance(k, str) else json.dumps(k): v for k, v in value.items()}
        return {key: _through_json(named[key]) for key in sorted(named)}
    if isinstance(value, list):
        return list(map(_through_json, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def merge(defaults, given):
    if not (isinstance(defaults, dict) and isinstance(given, dict)) or "batches" in defaults:
        return defaults if given is None else given
    return defaults | {key: merge(defaults.get(key), value) for key, value in given.items()}


def _typed(hparams):
    def typed(value):
        if not isinstance(value, dict):
            return {"type": "const", "val": value}
        return value if "type" in value else _typed(value)

    return {key: typed(value) for key, value in hparams.items()}
