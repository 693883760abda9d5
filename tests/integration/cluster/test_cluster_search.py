"""Searches, against a stand-in that stops a trial only by changing its state."""

from detvis.config.files import config_text, read_config
from tests.cluster.submit import own_trial, submit
from tests.support import weights

STEPS_AN_EPOCH = 5
SEARCH = {
    "searcher.name": "async_halving",
    "searcher.metric": "loss",
    "searcher.smaller_is_better": True,
    "searcher.time_metric": "epochs",
    "searcher.max_time": 16,
    "searcher.num_rungs": 3,
    "hyperparameters.global_batch_size": 2,
    "hyperparameters.lr": {"type": "log", "base": 10, "minval": -5, "maxval": -2},
    **{f"hyperparameters.{key}": None for key in ("epochs", "validate_every", "checkpoint_every")},
}


def searched(folder, tiny, overrides, **more):
    """From a file, as `det` cannot put a range in the place of a value."""
    (folder / "search.yaml").write_text(config_text(read_config(tiny.config, overrides)))
    return submit(folder, folder / "search.yaml", {}, **more)


def steps_of(trial):
    return trial.metrics[-1]["steps"]


def test_a_search_of_8_trials_takes_under_half_of_the_steps(classifier, tmp_path):
    keys = SEARCH | {"searcher.max_trials": 8}
    search = searched(tmp_path, classifier, classifier.overrides(keys))

    steps, full = list(map(steps_of, search.trials)), 16 * STEPS_AN_EPOCH
    assert steps[0] == full
    assert sum(steps) < 8 * full / 2
    for trial in search.trials:
        assert trial.exit_codes == [[0]]
        last = trial.checkpoints[-1]
        assert last["steps_completed"] == steps_of(trial)
        assert weights(search.storage / last["uuid"]).isfinite().all()


# The second trial is worse, and each is at its best in its first validation. Steps are slow enough
# to be counted while the master is away.
SECOND_IS_WORSE = """
import time
import model_def

class Own(model_def.ClassifierTrial):
    def train_batch(self, batch, epoch_idx, batch_idx):
        time.sleep(0.15)
        return super().train_batch(batch, epoch_idx, batch_idx)

    def compute_metrics(self, results):
        loss = self.context.get_trial_id() + self.context.current_train_batch() / 100
        return super().compute_metrics(results) | {"loss": loss}
"""


def test_stopped_trial_ends_within_a_few_steps_and_keeps_its_best_model(classifier, tmp_path):
    keys, flags = own_trial(tmp_path, SECOND_IS_WORSE)
    keys |= SEARCH | {"searcher.max_trials": 2, "searcher.max_time": 4, "searcher.num_rungs": 2}
    keys |= {"resources.slots_per_trial": 2}
    search = searched(tmp_path, classifier, classifier.overrides(keys), flags=flags, failed_looks=3)

    first, second = search.trials
    assert steps_of(first) == 4 * STEPS_AN_EPOCH
    assert STEPS_AN_EPOCH <= steps_of(second) < 2 * STEPS_AN_EPOCH
    assert "Traceback" not in search.log
    for trial in search.trials:
        best = trial.checkpoints[0]
        assert best["steps_completed"] == STEPS_AN_EPOCH
        assert weights(search.storage / best["uuid"]).isfinite().all()


BAD_DRAWS = """
import torch
import model_def

class Own(model_def.ClassifierTrial):
    def compute_losses(self, batch):
        if self.hparams.lr == 0.5:
            torch.empty(2**60, dtype=torch.uint8)
        return super().compute_losses(batch)
"""


def test_a_draw_that_diverges_or_runs_out_of_memory_costs_one_try(classifier, tmp_path):
    keys, flags = own_trial(tmp_path, BAD_DRAWS)
    rates = {"type": "categorical", "vals": [1e39, 0.5, 0.001]}
    overrides = classifier.overrides(keys | {"searcher.name": "grid"}, lr=rates, epochs=1)
    search = searched(tmp_path, classifier, overrides, flags=flags, ok=False)

    assert [trial.exit_codes for trial in search.trials] == [[[1]], [[1]], [[0]]]
    assert "not finite" in search.log
    assert "ran out of memory" in search.log
    assert "Traceback" not in search.log
