"""`detvis search`: a config's hyperparameter search, one trial at a time on this machine.

A trial trains to a rung, saves and waits to be continued or stopped. Resuming is exact, so that
does not change the result.
"""

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detvis.commands.in_project import in_project
from detvis.commands.train import as_begun, default_folder, make_job, run_job
from detvis.config.determined_keys import Length, read_determined_keys, refuse_unknown_keys
from detvis.config.files import Config, config_text, read_config, section, without_secrets
from detvis.errors import UserError
from detvis.runtime.local.ledger import LEDGER_FILE, Ledger, SearchTrial
from detvis.system.files import claim_folder
from detvis.system.project_files import project_of_config
from detvis.system.text import brief
from detvis.system.written import Written

if TYPE_CHECKING:
    from detvis.runtime.local.study import Judge

# When this many trials cannot even start, and none has, the config is at fault and not the values.
_FALSE_STARTS = 3
# With less room than this a failure is the disk's, and the trial is kept to be resumed.
_FULL_DISK_BYTES = 1 << 30
_BEST_HEADER = "# The best trial's config, without the sections that can hold credentials.\n"


@dataclass(frozen=True)
class SearchResult:
    folder: Path
    metric: str
    trials: list[SearchTrial]  # best first
    # None if a signal stopped the search early. The same call resumes it.
    best_config: Path | None


class _Stopped(Exception):
    pass


@in_project(project_of_config)
def search(
    config: str | os.PathLike[str],
    overrides: Mapping[str, object] | None = None,
    *,
    slots: int | None = None,
    out: str | os.PathLike[str] | None = None,
    say: Callable[[str], object] = print,
) -> SearchResult:
    """Run, or resume, the search in `out` (default: `runs/<the config's name>`)."""
    from detvis.runtime.local.study import Study

    path, settings = Path(config), read_config(Path(config), overrides)
    refuse_unknown_keys(settings)
    keys = read_determined_keys(settings)
    study = Study(settings, keys)
    folder, best_config = Path(out or default_folder(settings, path)), None
    with claim_folder(folder, ".detvis-search", (folder / LEDGER_FILE).exists):
        ledger = Ledger(folder, _identity(without_secrets(settings)))
        written = Written(folder, [folder / "best.yaml"])
        # All trials of a search get one hold-out and length, those of the release that began it.
        settings = as_begun(settings, map(ledger.run_folder, ledger.trials))
        trials = _Trials(settings, path, slots, ledger, say)
        trials.require_the_same_data()
        with suppress(_Stopped):
            study.run(trials.play)
            best_config = folder / "best.yaml"
        ranked = trials.ledger.ranked(keys.smaller_is_better)
        if best_config:
            trials.require_a_success()
            text = _BEST_HEADER + config_text(_ready_to_train(settings, ranked[0]))
            with written.replacing(best_config) as partial:
                partial.write_bytes(text.encode())
    return SearchResult(folder, keys.metric, ranked, best_config)


@dataclass
class _Trials:
    config: Config
    path: Path
    slots: int | None
    ledger: Ledger
    say: Callable[[str], object]

    def play(self, number: int, chosen: dict[str, Any], judge: "Judge") -> float | None:
        if number > len(self.ledger.trials):
            self.ledger.trials.append(SearchTrial(number, chosen))
            self.ledger.save()
        trial = self.ledger.trials[number - 1]
        is_new = trial.state == "running"
        if is_new:
            values = ", ".join(f"{key} {brief(value)}" for key, value in trial.chosen.items())
            self.say(f"Trial {number}, in {self.ledger.run_folder(trial)}: {values}")
        caps = [*read_determined_keys(self.config).rungs[:-1], None]
        for rung, cap in enumerate(caps):
            if rung == len(trial.at_rungs) and trial.state == "running":
                self._train(trial, cap)
            if rung == len(trial.at_rungs):
                break
            goes_on = cap is not None and judge(rung, trial.at_rungs[rung])
            if trial.state == "running" and not goes_on and rung + 1 == len(trial.at_rungs):
                trial.state = "stopped" if cap else "completed"
        if is_new:
            self.ledger.save()
            self.say(f"  {trial.state}{f': {trial.error}' if trial.error else ''}")
        if number == _FALSE_STARTS and not any(self.ledger.folder.glob("trials/*/config.yaml")):
            self.require_a_success()
        return trial.at_rungs[-1] if trial.state == "completed" else None

    def _train(self, trial: SearchTrial, cap: Length | None) -> None:
        config = _single(self.config, trial)
        if cap:
            config["searcher"]["max_length"] = {cap.unit: cap.amount}
        out = self.ledger.run_folder(trial)
        self.require_the_same_data()
        try:
            job = make_job(config, self.path, self.slots, out)
            # In a process of its own, so that even running out of memory costs one trial alone.
            result = run_job(replace(job, log=out / "log.txt"))
        except (UserError, RuntimeError) as error:
            if shutil.disk_usage(self.ledger.folder).free < _FULL_DISK_BYTES:
                raise
            self.require_the_same_data()  # If it has gone, the trial is not at fault.
            trial.state, trial.error = "failed", str(error).strip().splitlines()[-1]
            return
        if not result.finished:
            raise _Stopped
        last, metric = result.folder.validations().get(result.steps.after), result.folder.metric
        if last is None:
            raise UserError(f"{out} has lost its metrics. Delete it, and the trial is run again.")
        trial.at_rungs.append(last[metric])
        trial.best, trial.epochs = (result.best or last)[metric], last["epoch"]
        self.ledger.save()
        self.say(f"  epoch {trial.epochs:g}: {metric} {last[metric]:.4f}")
        if result.signalled:
            raise _Stopped

    def require_the_same_data(self) -> None:
        from detvis.config.experiment import validate_section
        from detvis.runtime.project import load_trial_class, project_folder, trial_spec

        spec = trial_spec(self.config)
        trial_class = load_trial_class(spec, project_folder(spec, self.path))
        data = validate_section(trial_class.task.schema.data, "data", section(self.config, "data"))
        task = trial_class.task
        self.ledger.require_data((task.read if task.has_datasets else task.survey)(data).digest())

    def require_a_success(self) -> None:
        trials = self.ledger.trials
        if all(trial.state == "failed" for trial in trials):
            if not self.ledger.has_results():
                # There is nothing to keep, and the corrected config may use the folder.
                shutil.rmtree(self.ledger.folder / "trials", ignore_errors=True)
                (self.ledger.folder / LEDGER_FILE).unlink()
            raise UserError(f"Every trial failed. The first: {trials[0].error}")


def _single(config: Config, trial: SearchTrial) -> Config:
    from detvis.config.search_space import filled

    kept = ("metric", "smaller_is_better", "max_length", "unit", "max_time", "time_metric")
    searcher = section(config, "searcher")
    return config | {
        "hyperparameters": filled(section(config, "hyperparameters"), trial.chosen),
        "searcher": {"name": "single"}
        | {
            key: value for key, value in searcher.items() if key in kept or key.startswith("source")
        },
    }


def _ready_to_train(config: Config, trial: SearchTrial) -> Config:
    """A master takes `max_time` from an ASHA searcher alone."""
    single = _single(without_secrets(config), trial)
    unit, length = (single["searcher"].pop(key, None) for key in ("time_metric", "max_time"))
    if length:
        single["hyperparameters"]["epochs" if unit == "epochs" else "max_batches"] = length
    return single | {"name": f"{config.get('name') or 'search'}-best"}


def _identity(config: Config) -> dict[str, Any]:
    keys = read_determined_keys(config)
    identity = {
        "entrypoint": config.get("entrypoint"),
        "reproducibility.experiment_seed": keys.seed,
        "rungs at": [rung.amount for rung in keys.rungs],
    }
    free = {"max_trials", "max_concurrent_trials", "downloaded_path", "n_cpu", "sample_interval"}
    for name in ("searcher", "data", "hyperparameters"):
        identity |= {f"{name}.{k}": v for k, v in section(config, name).items() if k not in free}
    return identity
