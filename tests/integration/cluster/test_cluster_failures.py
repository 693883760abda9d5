"""Trials that fail or are ended, against a stand-in that restarts them as a master does."""

import signal

import pytest

from tests.cluster.containers import make_image
from tests.cluster.submit import own_trial, submit
from tests.support import FP64, last_weights, weights

SLOTS = "resources.slots_per_trial"
WITH_NO_EXEC = {"entrypoint": "python3 -m detvis.launch model_def:CycleGANTrial"}


@pytest.mark.parametrize("nodes", [[1], [2], [1, 1]], ids=str)
def test_a_missing_folder_is_tried_once_and_ends_the_log(nodes, cyclegan, tmp_path):
    overrides = cyclegan.overrides({"data.source": "/data/paintings"})
    experiment = submit(tmp_path, cyclegan.config, overrides, ok=False, allocations=[nodes])

    assert len(experiment.trial.exit_codes) == 1
    assert experiment.log.count("/data/paintings does not exist") == 1
    assert "bind_mounts" in experiment.log.splitlines()[-1]
    assert "Traceback" not in experiment.log


@pytest.mark.parametrize(
    "keys", [{SLOTS: 2}, {"entrypoint": "model_def:CycleGANTrial"}], ids=["2 slots", "legacy"]
)
def test_a_loss_that_is_not_finite_is_tried_once(keys, cyclegan, tmp_path):
    experiment = submit(tmp_path, cyclegan.config, cyclegan.overrides(keys, lr=1e39), ok=False)

    assert len(experiment.trial.exit_codes) == 1
    assert experiment.log.count("is not finite at step") == 1


BUG_ON_THE_LAST_NODE = """
import model_def

class Own(model_def.CycleGANTrial):
    def compute_losses(self, batch):
        if self.context.distributed.rank:
            return batch.no_such_thing
        return super().compute_losses(batch)
"""


def test_a_bug_on_one_node_keeps_its_traceback(cyclegan, tmp_path):
    keys, flags = own_trial(tmp_path, BUG_ON_THE_LAST_NODE)
    overrides = cyclegan.overrides(keys)
    experiment = submit(
        tmp_path, cyclegan.config, overrides, flags=flags, ok=False, allocations=[[1, 1]]
    )

    assert len(experiment.trial.exit_codes) == 1
    assert experiment.log.count("Traceback") == 1
    assert "no_such_thing" in experiment.log.splitlines()[-1]


def test_trial_with_unusable_gpus_fails_once_and_before_reading_data(cyclegan, tmp_path):
    nvidia_smi = make_image(tmp_path / "gpu-image") / "nvidia-smi"
    nvidia_smi.write_text('#!/bin/sh\ncase "$1" in --query-gpu=*) echo 0, GPU-0, 0, 0, 80;; esac\n')
    nvidia_smi.chmod(0o755)
    overrides = cyclegan.overrides({"data.source": "/data/absent"})

    experiment = submit(
        tmp_path, cyclegan.config, overrides, ok=False, image=tmp_path / "gpu-image"
    )

    assert experiment.trial.exit_codes == [[1]]
    assert "has 1 GPUs, but torch" in experiment.log.splitlines()[-1]


def test_a_download_that_fails_is_tried_again(cyclegan, tmp_path):
    keys = {"data.source": "http://127.0.0.1:9/paintings.zip", "max_restarts": 1}
    experiment = submit(tmp_path, cyclegan.config, cyclegan.overrides(keys), ok=False)

    assert experiment.trial.exit_codes == [[1], [1]]
    assert "Cannot fetch" in experiment.log.splitlines()[-1]


def test_a_lost_node_is_tried_again(cyclegan, tmp_path):
    overrides = cyclegan.overrides({"scheduling_unit": 4}, checkpoint_every=1)
    experiment = submit(
        tmp_path, cyclegan.config, overrides, allocations=[[1, 1], [1]], interruption="kill"
    )

    assert experiment.trial.exit_codes[0][1] == -signal.SIGKILL
    assert experiment.trial.restarts == 1
    assert experiment.saved_steps[-1] == 9


@pytest.mark.parametrize(
    ("nodes", "keys"), [([1], {}), ([2], {}), ([1, 1], {}), ([1], WITH_NO_EXEC)], ids=str
)
def test_sigterm_to_a_container_saves_at_that_step(nodes, keys, cyclegan, tmp_path):
    settings = FP64 | keys | {"scheduling_unit": 5}
    experiment = submit(
        tmp_path,
        cyclegan.config,
        cyclegan.overrides(settings),
        allocations=[nodes, nodes],
        interruption="terminate",
    )

    assert experiment.saved_steps == [5, 9]
    # A master would take 0 for a finished trial.
    assert all(experiment.trial.exit_codes[0])
    assert "Traceback" not in experiment.log
    unbroken = cyclegan.train(tmp_path / "unbroken", settings, slots=sum(nodes))
    assert weights(experiment.last_checkpoint).equal(last_weights(unbroken))
