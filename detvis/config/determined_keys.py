"""Determined's own keys in a config: those that shape training are honoured or refused."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from detvis.config.files import Config, section
from detvis.config.yaml_words import as_boolean
from detvis.errors import UserError, unknown_key

_KNOWN = {
    "": """bind_mounts checkpoint_policy checkpoint_storage data debug description entrypoint
        environment hyperparameters integrations labels log_policies max_restarts
        min_checkpoint_period min_validation_period name optimizations pbs
        perform_initial_validation preemption_timeout profiling project records_per_epoch
        reproducibility resources retention_policy scheduling_unit searcher security slurm
        tensorboard_storage workspace""",
    "resources": """agent_label devices is_single_node max_slots native_parallel priority
        resource_pool shm_size slots slots_per_trial weight""",
    "reproducibility": "experiment_seed",
    "searcher": """bracket_rungs divisor max_concurrent_trials max_length max_rungs max_time
        max_trials metric mode name num_rungs smaller_is_better source_checkpoint_uuid
        source_trial_id stop_once time_metric unit""",
}

# Key: the value that a master fills in, and what to do in place of setting it.
_MICRO_BATCH = "raise hyperparameters.global_batch_size, which is split into micro-batches to fit"
_HOROVOD = "remove it: it belongs to Horovod, and these trials run on PyTorch's DDP"
_COMPRESSION = "it belongs to Horovod, so use hyperparameters.compress_gradients"
_REFUSED: dict[str, tuple[object, str]] = {
    "optimizations.aggregation_frequency": (1, _MICRO_BATCH),
    "optimizations.average_aggregated_gradients": (True, _MICRO_BATCH),
    "optimizations.average_training_metrics": (True, "remove it: metrics cover every slot"),
    "optimizations.mixed_precision": ("O0", "use hyperparameters.precision"),
    "optimizations.gradient_compression": (False, _COMPRESSION),
    "optimizations.auto_tune_tensor_fusion": (False, _HOROVOD),
    "optimizations.grad_updates_size_file": (None, _HOROVOD),
    "optimizations.tensor_fusion_cycle_time": (1, _HOROVOD),
    "optimizations.tensor_fusion_threshold": (64, _HOROVOD),
    "resources.native_parallel": (False, "use resources.slots_per_trial"),
    "resources.slots": (None, "use resources.slots_per_trial"),
}
_DEFAULT_SCHEDULING_UNIT = 100
_DEFAULT_DIVISOR = 4
_DEFAULT_MAX_RUNGS = 5


@dataclass(frozen=True)
class Length:
    amount: float
    unit: Literal["batches", "records", "epochs"]


@dataclass(frozen=True)
class DeterminedKeys:
    """Lengths are None where the config leaves them out, or has what a master fills in."""

    seed: int
    metric: str
    smaller_is_better: bool
    max_length: Length | None
    max_time: Length | None
    # Where an ASHA searcher compares trials. The last is `max_time`.
    rungs: tuple[Length, ...]
    min_validation_period: Length | None
    min_checkpoint_period: Length | None
    scheduling_unit: int | None
    records_per_epoch: int | None


def read_determined_keys(config: Config) -> DeterminedKeys:
    for key, (default, advice) in _REFUSED.items():
        parent, name = key.split(".")
        if as_boolean(section(config, parent).get(name)) not in (None, default):
            raise UserError(f"{key} is not supported: {advice}.")
    searcher = section(config, "searcher")
    max_length = searcher.get("max_length")
    if isinstance(max_length, int):
        max_length = {searcher.get("unit"): max_length}
    in_unit = searcher.get("max_time") and {searcher.get("time_metric"): searcher["max_time"]}
    max_time = _length("searcher.max_time with searcher.time_metric", in_unit)
    scheduling_unit = whole_number(config, "scheduling_unit")
    return DeterminedKeys(
        seed=whole_number(config, "reproducibility.experiment_seed") or 0,
        metric=str(searcher.get("metric")),
        smaller_is_better=as_boolean(searcher.get("smaller_is_better")) is not False,
        max_length=_length("searcher.max_length", max_length),
        max_time=max_time,
        rungs=_rungs(config, max_time),
        min_validation_period=_length("min_validation_period", config.get("min_validation_period")),
        min_checkpoint_period=_length("min_checkpoint_period", config.get("min_checkpoint_period")),
        scheduling_unit=None if scheduling_unit == _DEFAULT_SCHEDULING_UNIT else scheduling_unit,
        records_per_epoch=whole_number(config, "records_per_epoch") or None,
    )


def refuse_unknown_keys(config: Config) -> None:
    """On a cluster the master does this."""
    optimizations = [key.split(".")[1] for key in _REFUSED if key.startswith("optimizations.")]
    known = {name: keys.split() for name, keys in _KNOWN.items()} | {"optimizations": optimizations}
    for name, valid in known.items():
        for key in section(config, name) if name else config:
            if key not in valid:
                raise unknown_key(name and f"{name}.", key, valid)


def whole_number(config: Config, dotted_key: str) -> int | None:
    parent, _, name = dotted_key.rpartition(".")
    value = (section(config, parent) if parent else config).get(name)
    if value is None or (type(value) is int and value >= 0):
        return value
    raise UserError(f"{dotted_key} must be a whole number, 0 or more, not {value!r}.")


def divisor_of(config: Config) -> float:
    divisor = section(config, "searcher").get("divisor") or _DEFAULT_DIVISOR
    if type(divisor) not in (int, float) or not 1 < divisor < math.inf:
        raise UserError(f"searcher.divisor must be a number above 1, not {divisor!r}.")
    return float(divisor)


def _rungs(config: Config, max_time: Length | None) -> tuple[Length, ...]:
    searcher = section(config, "searcher")
    if searcher.get("name") not in ("async_halving", "adaptive_asha"):
        return ()
    if not max_time or max_time.unit == "records":
        raise UserError("searcher.max_time needs a length, and .time_metric epochs or batches.")
    divisor = divisor_of(config)
    if searcher["name"] == "async_halving":
        if not (count := whole_number(config, "searcher.num_rungs")):
            raise UserError("searcher.num_rungs is missing. Add it: async_halving needs it.")
    else:
        scarcer = min(max_time.amount, whole_number(config, "searcher.max_trials") or 1)
        asked = whole_number(config, "searcher.max_rungs") or _DEFAULT_MAX_RUNGS
        count = min(asked, int(math.log(scarcer, divisor) + 1e-9) + 1)
        count = max(searcher.get("bracket_rungs") or [count])
    amounts = {max(1, int(max_time.amount * divisor**-rung + 1e-9)) for rung in range(count)}
    return tuple(Length(amount, max_time.unit) for amount in sorted(amounts))


def _length(key: str, value: Any) -> Length | None:
    if value is None:
        return None
    if isinstance(value, dict) and len(value) == 1:
        ((unit, amount),) = value.items()
        if unit in ("batches", "records", "epochs") and type(amount) is int and amount >= 0:
            return Length(amount, unit) if amount else None
    raise UserError(f"{key} must give a whole number of batches, records or epochs, not {value!r}.")
