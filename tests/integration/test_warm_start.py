"""`init_from` and a master's warm starts: the class head follows the names."""

import shutil

import pytest
import torch

import detvis
from detvis.nn.model_folder import Description, Saved, read_model
from detvis.nn.warm_start import load_saved_weights
from detvis.nn.weights import under
from detvis.tasks.detection.retinanet import by_anchor
from detvis.tasks.detection.task import FASTER_RCNN, RETINANET
from tests.cluster.submit import submit
from tests.support import last_weights, weights


def with_classes(source, folder, names):
    """A copy of class folders, with those in `names` alone, renamed."""
    for old, new in names.items():
        for images in source.glob(f"*/{old}"):
            shutil.copytree(images, folder / images.parent.name / new)
    return str(folder)


@pytest.mark.parametrize(("key", "slots"), [("source_trial_id", 1), ("source_checkpoint_uuid", 2)])
def test_a_warm_start_takes_other_classes_as_init_from_does(key, slots, classifier, tmp_path):
    source = classifier.train(tmp_path / "source").folder.latest().path
    data = with_classes(classifier.source, tmp_path / "data", {"disc": "yes", "square": "square"})
    keys = {"data.source": data, "resources.slots_per_trial": slots, "scheduling_unit": 2}
    start = {f"searcher.{key}": 3 if key == "source_trial_id" else source.name}

    experiment = submit(
        tmp_path,
        classifier.config,
        classifier.overrides(keys | start),
        storage=source.parent,
        earlier_trials={3: source.name},
        allocations=[[slots], [slots]],
    )

    expected = classifier.train(tmp_path / "expected", keys, slots=slots, init_from=str(source))
    assert weights(experiment.last_checkpoint).equal(last_weights(expected))
    # The stand-in describes every checkpoint by a real master's recorded reply.
    start = f"from the checkpoint {source.name} (step 375, map 0.6908)"
    taken = "with all weights but the outputs of the new classes: yes"
    assert experiment.log.count(f"{start}, {taken}") == 1


def test_a_source_checkpoint_hands_over_weights_alone(cyclegan, tmp_path):
    source = cyclegan.train(tmp_path / "source", slots=2).folder.latest().path
    changes = {"hyperparameters.b1": 0.1, "hyperparameters.global_batch_size": 2}
    overrides = cyclegan.overrides(changes | {"searcher.source_checkpoint_uuid": source.name})
    experiment = submit(tmp_path, cyclegan.config, overrides, storage=source.parent)

    expected = cyclegan.train(tmp_path / "expected", changes, init_from=str(source))
    assert weights(experiment.last_checkpoint).equal(last_weights(expected))


def test_a_source_that_is_not_in_the_storage_is_tried_once(cyclegan, tmp_path):
    overrides = cyclegan.overrides({"searcher.source_checkpoint_uuid": "gone"})
    experiment = submit(tmp_path, cyclegan.config, overrides, ok=False)

    assert experiment.trial.exit_codes == [[1]]
    assert "no model of detvis in the checkpoint gone" in experiment.log.splitlines()[-1]


def test_warm_start_with_another_architecture_names_the_key(cyclegan, trained, tmp_path):
    source = shutil.copytree(trained("cyclegan").folder.latest().path, tmp_path / "storage/first")
    overrides = cyclegan.overrides({"searcher.source_trial_id": 3}, filters=8)

    experiment = submit(
        tmp_path, cyclegan.config, overrides, earlier_trials={3: source.name}, ok=False
    )

    expected = "the checkpoint first of searcher.source_trial_id, has filters 4"
    assert expected in experiment.log.splitlines()[-1]


def scores_by_class(network, features):
    """What the head says of each class, by the networks' own layout."""
    if hasattr(network, "roi_heads"):
        logits, deltas = network.roi_heads.box_predictor(features)
        return torch.cat([logits[..., None], deltas.unflatten(1, (-1, 4))], 2)[:, 1:]
    logits = network.head.classification_head.cls_logits(features)
    return by_anchor([logits], network.architecture.num_classes).flatten(0, 1)


@pytest.mark.parametrize("model", ["retinanet", "faster_rcnn"])
def test_a_detectors_class_keeps_its_outputs_in_another_place(model, trained):
    saved = read_model(str(trained(model).folder.model))
    first, _, last = saved.description.classes
    classes = [last, {"name": "new"}, first, {"name": "newer"}]
    architecture = saved.description.architecture | {"num_classes": 4}
    detector = (RETINANET if architecture["name"] == "retinanet" else FASTER_RCNN).detector
    old, new = map(detector.from_keys, (saved.description.architecture, architecture))
    old.load_state_dict(saved.weights)
    head = under(new.class_head, new.state_dict())
    width = next(iter(head.values())).shape[1]
    features = torch.randn((2, width, 3, 3) if model == "retinanet" else (2, width))
    untrained = scores_by_class(new, features)

    description = Description("detection", architecture, classes, {})
    taken = load_saved_weights(new, description, saved, head, layout=new.head_layout)

    assert taken.endswith("the new classes: new, newer")
    before, after = scores_by_class(old, features), scores_by_class(new, features)
    torch.testing.assert_close(after[:, [0, 2]], before[:, [2, 0]])
    torch.testing.assert_close(after[:, [1, 3]], untrained[:, [1, 3]])


def test_as_many_other_classes_get_a_new_head():
    old, new = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    cats, dogs = (Description("", {}, [{"name": n} for n in names], {}) for names in ("ab", "cd"))
    untrained = new.weight.clone()

    taken = load_saved_weights(new, dogs, Saved(cats, old.state_dict(), ""), new.state_dict())

    assert new.weight.equal(untrained)
    assert "but the class head" in taken


def test_another_architecture_is_refused(classifier, trained, tmp_path):
    with pytest.raises(detvis.UserError, match="has name cyclegan, and this config has classifier"):
        classifier.train(tmp_path / "run", init_from=str(trained("cyclegan").folder.model))
