"""Edits to a transform or a trial are noticed, and unchanged code is recognized."""

import json
import runpy

import pytest

import detvis
import model_def
from detvis import UserError
from detvis.runtime.replay_safety import SHIPPED_DIGESTS, hash_trial_class
from detvis.system.code_identity import describe_object, hash_source
from tests.support import optional, started_trial

SOURCE = """
GAIN = 2

def scale(image):
    return image.point(lambda value: GAIN * value)

def transform(image):
    return scale(image)
"""


def describe_source(source, path):
    path.write_text(source)
    return describe_object("transform", runpy.run_path(str(path))["transform"])


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("return scale(image)", '"""Brighten."""\n    return scale( image )  # A comment.', True),
        ("GAIN = 2", "GAIN = 3", False),
        ("GAIN * value", "GAIN + value", False),
    ],
)
def test_description_follows_the_behavior_of_user_code(old, new, is_same, tmp_path):
    before = describe_source(SOURCE, tmp_path / "before.py")

    assert (describe_source(SOURCE.replace(old, new), tmp_path / "after.py") == before) == is_same


def test_description_of_albumentations_has_parameters_and_no_random_state():
    A = optional("albumentations")

    first, second, changed = (
        describe_object("transform", A.Compose([A.Rotate(limit), A.Blur()])) for limit in (9, 9, 20)
    )

    assert json.loads(json.dumps(first)) == second != changed


def test_hash_source_is_none_without_source():
    assert hash_source(len) is None


def test_resume_rejects_a_changed_training_transform(classifier, tmp_path):
    detvis.init(project := tmp_path / "project")
    original = (project / "data.py").read_text() + "from torchvision.transforms import v2\n"

    def train(transform, step_count):
        (project / "data.py").write_text(f"{original}training_transform = lambda _: {transform}")
        config, keys = project / "configs/classifier/demo.yaml", {"max_batches": step_count}
        return detvis.train(config, classifier.overrides(**keys), slots=0, out=tmp_path / "run")

    train("v2.Compose([v2.RandomGrayscale(0.5)])", 1)

    with pytest.raises(
        UserError, match=r'training_transform.transforms.0.p "0.5".* now says "0.25"'
    ):
        train("v2.Compose([v2.RandomGrayscale(0.25)])", 2)
    with pytest.raises(UserError, match=r"training_transform .* code now says null"):
        train("None", 2)
    assert train("v2.Compose([v2.RandomGrayscale(p=0.5)])", 2).steps.before == 1


def test_shipped_digests_are_those_of_model_def():
    actual = {name: hash_trial_class(getattr(model_def, name)) for name in SHIPPED_DIGESTS}

    assert actual == SHIPPED_DIGESTS


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("self.hparams.label_smoothing", "self.hparams.label_smoothing  # A comment.", True),
        ("self.hparams.label_smoothing", "0.1 / (1 + self.context.current_train_batch())", False),
        ("self.hparams.clip_grad_norm", "None", False),
        ("batch.boxes, batch.labels, outputs", "batch.boxes, 0 * batch.labels, outputs", True),
    ],
)
def test_auto_replays_a_trial_only_while_its_methods_are_unedited(
    old, new, expected, classifier, tmp_path
):
    detvis.init(project := tmp_path / "project")
    source = (project / "model_def.py").read_text()
    assert source.count(old) == 1
    (project / "model_def.py").write_text(source.replace(old, new))
    config = project / "configs/classifier/demo.yaml"

    with started_trial(config, classifier.overrides(), tmp_path / "run") as trial:
        assert trial.workload().can_replay == expected
