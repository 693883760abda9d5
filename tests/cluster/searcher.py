"""A master's searchers: which trials there are, and when ASHA stops one."""

import itertools
import math
import random


def draws(config):
    """Each trial's hyperparameters. A grid may have categorical ranges alone."""
    searcher, space = config["searcher"], config["hyperparameters"]
    if searcher["name"] == "grid":
        values = [spec.get("vals") or [spec["val"]] for spec in space.values()]
        return [dict(zip(space, chosen, strict=True)) for chosen in itertools.product(*values)]
    generator = random.Random(config["reproducibility"]["experiment_seed"])
    return [_draw(space, generator) for _ in range(searcher.get("max_trials", 1))]


def _draw(spec, generator):
    match spec.get("type"):
        case None:
            return {key: _draw(inner, generator) for key, inner in spec.items()}
        case "const":
            return spec["val"]
        case "categorical":
            return generator.choice(spec["vals"])
        case "int":
            return generator.randint(spec["minval"], spec["maxval"])
    value = generator.uniform(spec["minval"], spec["maxval"])
    return spec["base"] ** value if spec["type"] == "log" else value


class Halving:
    """One bracket, which is all that `adaptive_asha` has with up to two rungs."""

    def __init__(self, searcher):
        self.searcher = searcher
        divisor, length = searcher["divisor"], searcher["max_time"]
        scarcer = min(length, searcher["max_trials"])
        count = searcher.get("num_rungs") or min(
            searcher["max_rungs"], int(math.log(scarcer) / math.log(divisor)) + 1
        )
        self.times = [max(1, int(length / divisor**rung)) for rung in reversed(range(count))]
        self.scores = [{} for _ in self.times]

    def stops(self, trial_id, metrics):
        """Whether this validation ends the trial. At the top rung it always does."""
        sign = 1 if self.searcher["smaller_is_better"] else -1
        score = sign * float(metrics[self.searcher["metric"]])
        for time, scores in zip(self.times, self.scores, strict=True):
            if metrics[self.searcher["time_metric"]] < time:
                return False
            if trial_id not in scores:
                scores[trial_id] = score
                better = sum(other < score for other in scores.values())
                if better >= max(1, int(len(scores) / self.searcher["divisor"])):
                    return True
        return True
