"""The examples of docs/extending.md, run from the page in a project that `init` wrote."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import detvis
from detvis import UserError
from detvis.config.master_rules import weaknesses
from detvis.config.yaml_files import parse_yaml
from tests.cluster.submit import submit
from tests.support import (
    DETVIS,
    FP64,
    ROOT,
    TINY_RUN,
    last_weights,
    metric_lines,
    relative_error,
    started,
    wait_until,
    weights,
)

BLOCK = re.compile(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", re.S)
EXAMPLES = dict(BLOCK.findall((ROOT / "docs/extending.md").read_text()))


def project_with(folder, *names):
    """Each example goes at the end of the file that its first line names."""
    detvis.init(folder)
    for name in names:
        with (folder / name).open("a") as file:
            file.write("\n" + EXAMPLES[name])
    return folder


def assert_slots_and_resume_hold(config, keys, tmp_path):
    """Returns the unbroken run."""

    def train(name, more=None, slots=0):
        return detvis.train(config, keys | (more or {}), slots=slots, out=tmp_path / name)

    whole = train("whole")
    early = last_weights(train("broken", {"hyperparameters.max_batches": 2}))
    shutil.copytree(tmp_path / "broken", tmp_path / "two slots")
    resumed = train("broken", {"data.n_cpu": 2})
    on_two = train("two slots", {"hyperparameters.micro_batch_size": 1}, slots=2)

    assert last_weights(resumed).equal(last_weights(whole))
    assert relative_error(last_weights(on_two) - early, last_weights(whole) - early) < 1e-6
    assert metric_lines(on_two.folder.path)[-1] == pytest.approx(whole.best, abs=1e-6)
    return whole


def config_of(project, tiny):
    return project / tiny.config.relative_to(ROOT)


def test_a_transform_keeps_the_promises_and_is_used(tiny, tmp_path):
    project = project_with(tmp_path / "project", "data.py")

    run = assert_slots_and_resume_hold(config_of(project, tiny), tiny.overrides(FP64), tmp_path)

    assert not last_weights(run).equal(last_weights(tiny.train(tmp_path / "plain", FP64)))


def test_an_own_dataset_keeps_the_promises_and_is_evaluated(classifier, tmp_path):
    project = project_with(tmp_path / "project", "own_dataset.py")
    keys = classifier.overrides(FP64 | {"entrypoint": "own_dataset:FoldersTrial"})

    run = assert_slots_and_resume_hold(config_of(project, classifier), keys, tmp_path)

    evaluation = detvis.evaluate(run.folder.path)
    assert evaluation.metrics["loss"] == pytest.approx(run.best["loss"])
    assert [row["name"] for row in evaluation.classes] == ["disc", "square", "triangle"]
    assert not last_weights(run).equal(last_weights(classifier.train(tmp_path / "plain", FP64)))
    assert detvis.check(config_of(project, classifier), keys).ok


def test_an_own_loss_takes_its_key_from_the_config(classifier, tmp_path):
    config = config_of(project_with(tmp_path / "project", "own_loss.py"), classifier)

    def first_line(gamma):
        keys = classifier.overrides({"entrypoint": "own_loss:FocalTrial"}, gamma=gamma)
        return metric_lines(detvis.train(config, keys, out=tmp_path / str(gamma)).folder.path)[0]

    plain, focal = first_line(0), first_line(2)

    assert plain["loss"] == pytest.approx(plain["cross_entropy"])
    assert focal["loss"] < 0.9 * focal["cross_entropy"]


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    """Bright rectangles on noise, in images of two sizes."""
    folder, rng = tmp_path_factory.mktemp("masks"), np.random.default_rng(0)
    for split, count in (("train", 10), ("val", 3)):
        for number in range(count):
            mask = np.zeros((56, 56 + 8 * (number % 2)), np.uint8)
            top, left = rng.integers(30, size=2)
            mask[top : top + 24, left : left + 24] = 150
            image = mask[..., None] + rng.integers(100, size=(*mask.shape, 3), dtype=np.uint8)
            for kind, pixels in (("images", image), ("masks", mask)):
                (folder / split / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / split / kind / f"{number}.png")
    return folder


@pytest.fixture
def segmentation(tmp_path):
    project = project_with(tmp_path / "project", "segmentation.py", "segmentation.yaml")
    return project / "segmentation.yaml"


def test_the_segmentation_trial_is_short_and_keeps_the_promises(segmentation, masks, tmp_path):
    assert len(EXAMPLES["segmentation.py"].splitlines()) <= 60
    keys = TINY_RUN | FP64 | {"data.source": masks}

    assert_slots_and_resume_hold(segmentation, keys, tmp_path)


def test_the_segmentation_trial_learns_and_works_with_every_command(segmentation, masks, tmp_path):
    keys, out = {"data.source": masks, "hyperparameters.precision": "fp32"}, tmp_path / "out"
    run = detvis.train(segmentation, keys, out=tmp_path / "run")
    model = run.folder.path

    printed = subprocess.check_output([DETVIS, "evaluate", model, "--json"], cwd=tmp_path)
    detvis.predict(model, masks / "val/images", out)

    assert json.loads(printed)["iou"] == run.best["iou"] > 0.9
    assert detvis.evaluate(model, masks).metrics == {"iou": run.best["iou"]}
    found, true = (
        np.array(Image.open(at / "1.png")) for at in (out / "pictures", masks / "val/masks")
    )
    assert ((found > 0) == (true > 0)).mean() > 0.95
    assert detvis.export(model, "onnx", tmp_path / "a.onnx").files[0].exists()
    assert "2.bias" in torch.load(detvis.export(model, "torch", tmp_path / "a.pt").files[0])
    assert detvis.check(segmentation, keys).ok
    assert detvis.profile(segmentation, keys, steps=2).timings.steps == 2
    again = keys | {"hyperparameters.init_from": model, "hyperparameters.max_batches": 1}
    assert (
        detvis.train(
            segmentation, again | {"hyperparameters.lr": 1e-6}, out=tmp_path / "again"
        ).best["iou"]
        > 0.9
    )


def test_a_model_from_elsewhere_is_found_through_model_def(
    segmentation, masks, tmp_path, monkeypatch
):
    run = detvis.train(segmentation, TINY_RUN | {"data.source": masks}, out=tmp_path / "run")
    model = shutil.copytree(run.folder.model, tmp_path / "a/download/model")
    monkeypatch.chdir(segmentation.parent)
    with pytest.raises(UserError, match=r"no trial has the task segmentation .* model_def\.py"):
        detvis.evaluate(model, masks)

    with open("model_def.py", "a") as file:
        file.write("from segmentation import SegmentationTrial\n")

    assert detvis.evaluate(model, masks).metrics["iou"] == run.best["iou"]


def test_the_segmentation_trial_trains_on_a_cluster(segmentation, masks, tmp_path):
    keys = TINY_RUN | {"data.source": str(masks), "resources.slots_per_trial": 2}

    experiment = submit(tmp_path / "cluster", segmentation, keys, context=segmentation.parent)

    assert "Plan for SegmentationTrial" in experiment.log and "2 on cpu" in experiment.log
    local = detvis.train(segmentation, keys, out=tmp_path / "local")
    assert experiment.reported("validation")[-1]["iou"] == pytest.approx(local.best["iou"])
    assert weights(experiment.last_checkpoint).equal(last_weights(local))


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name.endswith(".yaml")])
def test_example_config_has_no_cluster_warnings(name):
    assert list(weaknesses(parse_yaml(EXAMPLES[name], name))) == []


def test_a_network_may_use_view(segmentation, masks, tmp_path):
    code = segmentation.with_suffix(".py")
    viewing = "class Viewing(nn.ReLU):\n    forward = lambda _, x: x.view(-1).view(x.shape)\n"
    code.write_text(code.read_text().replace("nn.ReLU()", "Viewing()") + viewing)

    run = detvis.train(segmentation, TINY_RUN | {"data.source": masks}, out=tmp_path / "run")

    assert detvis.predict(run.folder.path, masks / "val/images", tmp_path / "out").images == 3


def test_a_loss_that_goes_around_ddp_is_refused(segmentation, masks, tmp_path):
    code = segmentation.with_suffix(".py")
    code.write_text(code.read_text().replace("self.model(", "self.network("))

    with pytest.raises(UserError, match=r"must call self\.model"):
        detvis.train(segmentation, {"data.source": masks}, slots=2, out=tmp_path / "run")


def test_a_third_detector_is_a_file_a_trial_and_a_yaml(boxes, tmp_path):
    project = project_with(tmp_path / "project", "centres.py", "model_def.py", "centres.yaml")
    config = project / "centres.yaml"
    keys = {"data.source": boxes, "hyperparameters.backbone": "test_efficientnet"}
    longer = keys | {"hyperparameters.epochs": 25, "hyperparameters.validate_every": 25}

    run = detvis.train(config, longer, out=tmp_path / "run")

    assert run.best["map_50"] > 0.2
    assert detvis.evaluate(run.folder.path).metrics["map"] == pytest.approx(run.best["map"])
    assert detvis.predict(run.folder.path, boxes / "val", tmp_path / "found").images == 12
    assert "sides.bias" in torch.load(
        detvis.export(run.folder.path, "torch", tmp_path / "a.pt").files[0]
    )
    with pytest.raises(UserError, match="no ONNX form"):
        detvis.export(run.folder.path, "onnx", tmp_path / "a.onnx")
    assert detvis.check(config, keys, sheet=tmp_path / "sheet.jpg").ok
    two_steps = keys | {"hyperparameters.max_batches": 2}
    assert detvis.train(config, two_steps, slots=2, out=tmp_path / "two").finished


def test_the_python_api_runs_the_projects_own_copy(classifier, tmp_path, capsys):
    project = detvis.init(tmp_path / "project")
    for name, old, new in (
        ("training/schedule.py", "return self.peak * self.factor(step)", "return 0.125"),
        ("commands/evaluate.py", "[*notes, *result.notes]", "['by the copy']"),
    ):
        file = project / "detvis" / name
        file.write_text(file.read_text().replace(old, new))
    config, keys = config_of(project, classifier), classifier.overrides(max_batches=1)

    run = detvis.train(config, keys, out=tmp_path / "run")

    assert run.finished and metric_lines(run.folder.path)[0]["lr"] == 0.125
    assert "Plan for ClassifierTrial" in capsys.readouterr().out
    assert detvis.evaluate(run.folder.path).notes == ["by the copy"]
    with pytest.raises(UserError, match="is not a known key"):
        detvis.train(config, {"hyperparameters.nothing": 1})


def test_a_signal_stops_and_saves_a_run_in_the_projects_copy(classifier, tmp_path):
    project, out = detvis.init(tmp_path / "project"), tmp_path / "run"
    with (project / "detvis/errors.py").open("a") as file:
        file.write("# An edit.\n")
    arguments = str(config_of(project, classifier)), classifier.overrides(epochs=10_000)
    code = f"import detvis; print('finished', detvis.train(*{arguments}, out='{out}').finished)"

    with started([sys.executable, "-c", code]) as process:
        wait_until((out / "model/model.json").exists, process)
        process.terminate()

        assert "finished False" in process.communicate(timeout=60)[0]


@pytest.mark.core
def test_custom_datasets_reject_the_data_keys_that_they_do_not_read(classifier, tmp_path):
    project = project_with(tmp_path / "project", "own_dataset.py")
    code = project / "own_dataset.py"
    code.write_text(code.read_text().replace('f"{data.source}/val"', "data.validation_source"))
    validation = {"data.validation_source": str(classifier.source / "val")}
    keys = classifier.overrides({"entrypoint": "own_dataset:FoldersTrial"} | validation)

    def list_problems(overrides, **options):
        config = config_of(project, classifier)
        result = detvis.check(config, keys | overrides, sheet=tmp_path / "sheet.jpg", **options)
        return " ".join(row["examples"][0]["message"] for row in result.problems)

    assert list_problems({}) == ""
    assert "data.group_by is set, but" in list_problems({"data.group_by": "patient"})
    assert "--dump is not available" in list_problems({}, dump=tmp_path / "dump.json")
