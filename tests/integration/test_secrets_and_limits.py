"""No secret is shown or stored, and input past a limit gets one line."""

import json
import shutil
import subprocess

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import detvis
from detvis import UserError
from detvis.config.files import parse_overrides, read_config, without_secrets
from detvis.urls import public_url, without_secrets_of
from tests.support import DETVIS, ROOT

BOMB = "a0: &a0 {k: v}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(9)
)


@given(
    st.text(" #?/@:%&'\"xy", max_size=5),
    st.sampled_from(
        [
            "http://me:{}@example.org/a.zip",
            "zip://a.csv::https://me:{}@example.org:8080/a.zip",
            "s3://key:{}@bucket/a",
        ]
    ),
)
def test_a_password_is_taken_out_whatever_it_holds(odd, form):
    url = form.format(f"se{odd}same") + "?version=2&token=sesame#sesame"
    stored = without_secrets({"data": {"source": [url], "validation_source": url}})

    assert public_url(url) == form.replace("me:{}@", "").replace("key:{}@", "") + "?version=2"
    assert "same" not in json.dumps(stored) + without_secrets_of(url, f"no {url}, or se{odd}same")


def test_an_at_sign_in_a_path_is_no_password():
    for url in ("hf://datasets/me/set@main/a.zip", "http://127.0.0.1:80/logo@2x.zip"):
        assert public_url(url) == url


def test_a_refused_value_shows_no_password(classifier, tmp_path):
    with pytest.raises(UserError, match=r"data\.source is \['memory://host/a', 7\]"):
        classifier.train(tmp_path, {"data.source": ["memory://me:open sesame@host/a", 7]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("labels: " + "[" * 5000 + "]" * 5000, "nested over 32 levels"),
        ("data: &a {x: *a}", "holds itself"),
        (BOMB, "over 200,000 values"),
        (f"a: &a {'x' * 900_000}\nb: [{'*a,' * 99}]", "over 200,000 values"),
        ("#" * 1_000_001, "over 1,000,000 bytes"),
        ("name: !!binary aGk=", "has the tag binary"),
        ("name: !!int x", "not valid YAML"),
        ("? [a, b]\n: 1", "a key is not plain text"),
        ("name: " + "9" * 5000, "not valid YAML"),
        ("password: sesame\npassword: sesame", r'duplicate key "password"\.$'),
    ],
    ids=range(10),
)
def test_a_config_past_a_limit_is_refused(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)

    with pytest.raises(UserError, match=message):
        read_config(tmp_path / "a.yaml")


def test_a_date_and_a_hash_sign_stay_text(classifier, tmp_path):
    values = parse_overrides(["a=batch #2", "b=2027-02-30", "c='x' # why", "d=#1", "e=5"])

    assert values == {"a": "batch #2", "b": "2027-02-30", "c": "x", "d": "#1", "e": 5}
    dated = parse_overrides(["description=2027-01-02"])
    assert classifier.train(tmp_path / "run", dated, max_batches=1).finished


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"global_batch_size": 1 << 20, "image_size": 512},
            "smaller hyperparameters.global_batch_size",
        ),
        ({"global_batch_size": 1 << 30}, "less than or equal to 1048576"),
        ({"image_size": 2048}, "ran out of memory.*image_size"),
    ],
)
def test_what_cannot_fit_in_memory_names_the_setting(
    keys, message, classifier, tmp_path, monkeypatch
):
    monkeypatch.setattr("detvis.system.hardware.host_memory", lambda: 500_000_000)

    with pytest.raises(UserError, match=message):
        classifier.train(tmp_path / "run", **keys)


def test_a_failed_allocation_is_one_line(cyclegan, tmp_path):
    command = ["prlimit", "--data=8000000000", *cyclegan.command(tmp_path / "run", pool_size=10**9)]
    done = subprocess.run(command, capture_output=True, text=True)

    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "ran out of memory" in done.stderr


def test_weights_for_another_backbone_name_it(retinanet, tmp_path):
    torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "weights.pt")

    with pytest.raises(
        UserError, match=r"are for resnet34, and hyperparameters\.backbone is resnet18"
    ):
        retinanet.train(
            tmp_path / "run", backbone="resnet18", pretrained=str(tmp_path / "weights.pt")
        )


def test_a_plain_pytorch_trial_is_told_what_it_lacks(classifier, tmp_path):
    code = "from determined.pytorch import PyTorchTrial\nclass Mine(PyTorchTrial): pass"
    (tmp_path / "mine.py").write_text(code)
    config = shutil.copy(classifier.config, tmp_path)

    with pytest.raises(UserError, match="mine:Mine is not a trial of detvis"):
        detvis.train(config, {"entrypoint": "mine:Mine"})


@pytest.mark.parametrize(
    "change", [{"task": "depth"}, {"architecture": {"name": "mine", "width": 3}}]
)
def test_the_model_of_a_users_own_trial_is_refused_in_one_line(change, trained, tmp_path):
    model = shutil.copytree(trained("classifier").folder.model, tmp_path / "model")
    (model / "model.json").write_text(
        json.dumps(json.loads((model / "model.json").read_text()) | change)
    )

    for command in (
        lambda: detvis.evaluate(model, "shapes"),
        lambda: detvis.predict(model, ROOT / "docs", tmp_path / "out"),
        lambda: detvis.export(model, "torch", tmp_path / "a.pt"),
    ):
        with pytest.raises(UserError, match="not a network that detvis can build"):
            command()


def test_no_function_hides_a_package():
    packages = {file.parent.name for file in (ROOT / "detvis").glob("*/__init__.py")}

    assert "sources" in packages and not packages & set(detvis.__all__)


def test_a_model_is_run_by_the_copy_of_detvis_that_trained_it(classifier, tmp_path):
    project = detvis.init(tmp_path / "project")
    reports = project / "detvis/commands/reports.py"
    reports.write_text(reports.read_text().replace('"Wrote {', '"Edited {'))
    command = classifier.command(tmp_path / "run", max_batches=1)
    command[2] = project / "configs/classifier/demo.yaml"
    subprocess.run(command, check=True, capture_output=True)

    export = [DETVIS, "export", tmp_path / "run/model", "--format=torch", f"--out={tmp_path}/a.pt"]
    assert subprocess.check_output(export, text=True, cwd=tmp_path).startswith("Edited")
    # Code that only lies above a model may have come with a download.
    export[2] = shutil.copytree(tmp_path / "run/model", project / "model")
    assert subprocess.check_output(export, text=True, cwd=tmp_path).startswith("Wrote")
    assert subprocess.check_output(export, text=True, cwd=project).startswith("Edited")
