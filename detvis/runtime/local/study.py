"""Determined's searchers on Optuna, which chooses the values and says when a trial is to stop.

A resumed search replays the ledger into a new study. Optuna's own storage keeps no state of its
sampler, so a search that resumed from it would try other values.
"""

from collections.abc import Callable
from typing import Any

from detvis.config.determined_keys import DeterminedKeys, divisor_of
from detvis.config.files import Config, section
from detvis.config.search_space import count_trials, ranges
from detvis.errors import UserError, import_extra

MAX_TRIALS = 10_000
_SEARCHERS = ("single", "random", "grid", "async_halving", "adaptive_asha")

# Takes a rung's place and the metric there, and says whether the trial goes on.
Judge = Callable[[int, float], bool]


class Study:
    def __init__(self, config: Config, keys: DeterminedKeys) -> None:
        self.space = space = dict(ranges(section(config, "hyperparameters")))
        name = section(config, "searcher").get("name", "single")
        if name not in _SEARCHERS:
            raise UserError(f"searcher.name is {name}. Set it to one of: {', '.join(_SEARCHERS)}.")
        if not space:
            raise UserError("No hyperparameter is a range. Give one a type, or run `detvis train`.")
        self.optuna = optuna = import_extra("optuna", "A search")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        grid = {key: values.grid(key) for key, values in space.items() if name == "grid"}
        self.size = count_trials(config)
        if not 0 < self.size <= MAX_TRIALS:
            what = "The grid's size" if grid else "searcher.max_trials"
            raise UserError(f"{what} must be from 1 to {MAX_TRIALS}.")
        self.divisor = max(2, round(divisor_of(config)))
        samplers, seed = optuna.samplers, keys.seed % 2**32
        self.study = optuna.create_study(
            direction="minimize" if keys.smaller_is_better else "maximize",
            sampler=samplers.GridSampler(grid, seed) if grid else samplers.RandomSampler(seed),
            pruner=optuna.pruners.SuccessiveHalvingPruner(1, self.divisor),
        )

    def run(self, play: Callable[[int, dict[str, Any], Judge], float | None]) -> None:
        """`play` takes a trial's number and values, and returns its metric if it ran to the end."""

        def objective(trial: Any) -> float:
            def judge(rung: int, metric: float) -> bool:
                trial.report(metric, self.divisor**rung)
                return not trial.should_prune()

            chosen = {key: values.suggest(trial, key) for key, values in self.space.items()}
            if (metric := play(trial.number + 1, chosen, judge)) is None:
                raise self.optuna.TrialPruned
            return metric

        self.study.optimize(objective, n_trials=self.size)
