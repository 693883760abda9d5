"""`detvis check` and `detvis train` on configs/predict.yaml."""

import pytest

import detvis
from detvis import UserError
from detvis.config.files import read_config
from tests.cluster import recorded
from tests.support import ROOT, run_cli

CONFIG = ROOT / "configs" / "predict.yaml"


def test_the_config_is_one_that_a_master_takes_and_train_explains(shared):
    assert recorded.schemas().check(read_config(CONFIG)) == []
    with pytest.raises(UserError, match="detvis predict MODEL"):
        detvis.train(CONFIG)


def test_check_accepts_the_shipped_config_and_names_what_it_cannot_see():
    result = run_cli("check", CONFIG)

    assert result.exit_code == 0
    assert result.stdout.endswith("Prediction can start.\n")
    assert "data.source /data/photos is not on this machine" in result.stdout


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.treshold": 0.5}, "Did you mean data.threshold"),
        ({"data.threshold": 0.5}, "threshold"),
        ({"resources.shm_size": "16 gb"}, "shm_size"),
        ({"checkpoint_storage": {"save_trial_best": 0, "save_trial_latest": 0}}, "would delete"),
    ],
    ids=["unknown key", "option of another task", "refused by a master", "no retention"],
)
def test_check_rejects_a_config_that_would_fail(overrides, message, trained, boxes):
    keys = {"data.model": str(trained("classifier").folder.path), "data.source": str(boxes / "val")}
    assert detvis.check(CONFIG, keys).plan["text"]["source"].endswith("(12 images)")

    result = detvis.check(CONFIG, keys | overrides)

    assert not result.ok
    assert message in result.problems[0]["examples"][0]["message"]
