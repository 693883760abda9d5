"""`evaluate`, `predict` and `load`, on models that have been trained a little."""

import csv
import json
import shutil
import socket

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detvis
from detvis import UserError
from detvis.sources.records import Category
from detvis.stock import generator
from detvis.tasks import streaming
from detvis.tasks.detection.image_ids import ids_from
from detvis.tasks.inputs import Input
from tests.exported_models import in_torch
from tests.exports import noise
from tests.support import contents, get_cli_output, run_cli


def test_evaluate_repeats_the_training_figures_with_no_pickle_or_network(
    tiny, trained, tmp_path, monkeypatch
):
    run = trained(tiny.model)
    downloaded = tmp_path / "checkpoints" / "uuid"
    shutil.copytree(run.folder.best().path, downloaded, ignore=shutil.ignore_patterns("*.p*"))
    shutil.copytree(run.folder.model, tmp_path / "alone")
    monkeypatch.setattr(torch, "load", None)
    monkeypatch.setattr(socket.socket, "connect", None)
    source = json.loads((downloaded / "load_data.json").read_text())["experiment_config"]["data"]

    places = (run.folder.path, run.folder.model, downloaded, downloaded.parent)
    results = [*map(detvis.evaluate, places), detvis.evaluate(tmp_path / "alone", source["source"])]

    for result in results:
        assert result.metrics[run.folder.metric] > 0
        assert result.metrics == pytest.approx({k: run.best[k] for k in result.metrics}, abs=1e-5)
    with pytest.raises(UserError, match="Give --source"):
        detvis.evaluate(tmp_path / "alone")


def test_the_command_prints_a_table_or_one_json_object(trained):
    command = ["evaluate", trained("retinanet").folder.path]
    table = get_cli_output(*command)
    printed = json.loads(get_cli_output(*command, "--json", "--split", "train"))

    assert all(name in table for name in ("disc", "square", "triangle", "map_50"))
    assert printed["images"] == 40
    assert printed["map"] == pytest.approx(np.mean([row["map"] for row in printed["classes"]]))


@pytest.mark.parametrize("model", ["retinanet", "faster_rcnn"])
def test_predictions_scored_by_pycocotools_give_evaluates_figure(model, trained, boxes, tmp_path):
    run = trained(model).folder.path
    result = detvis.predict(run, boxes / "val", tmp_path / "out")

    truth = COCO(boxes / "annotations/instances_val.json")
    truth.dataset["info"] = {}
    for annotation in truth.anns.values():
        annotation |= {"iscrowd": 0, "area": annotation["bbox"][2] * annotation["bbox"][3]}
    scoring = COCOeval(truth, truth.loadRes(str(result.written[0])), "bbox")
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    assert scoring.stats[0] > 0
    assert scoring.stats.tolist() == pytest.approx([*detvis.evaluate(run).metrics.values()][:12])
    assert len(list((tmp_path / "out/pictures").glob("*.jpg"))) == result.images == 12


def test_image_ids_come_from_annotations_or_file_names(trained, boxes, tmp_path):
    run, photos = trained("retinanet").folder.path, tmp_path / "photos"
    for name in ("a/000007.jpg", "b/000007.jpg", "b/000009.jpg"):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(boxes / "val/val_00001.jpg", photos / name)

    def ids(folder, **listed):
        images = [{"id": id_, "file_name": name} for id_, name in listed.items()]
        (tmp_path / "ids.json").write_text(json.dumps({"images": images}))
        options = {"annotations": tmp_path / "ids.json"} if listed else {}
        (file,) = detvis.predict(run, folder, tmp_path / "out", pictures=False, **options).written
        return {entry["file_name"]: entry["image_id"] for entry in json.loads(file.read_text())}

    assert ids(photos / "b") == {"000007.jpg": 7, "000009.jpg": 9}
    assert list(ids(photos).values()) == [1, 2, 3]
    assert ids(photos, x="C:\\b\\000007.JPG") == {"b/000007.jpg": "x"}
    with pytest.raises(UserError, match="does not say which image"):
        ids(photos, x="000007.jpg")


def test_other_data_is_matched_by_class_name(trained, boxes, tmp_path):
    run = trained("retinanet").folder.path
    document = json.loads((boxes / "annotations/instances_val.json").read_text())
    shutil.copytree(boxes / "val", tmp_path / "other")
    for category in document["categories"]:
        category |= {"id": 100 - category["id"], "name": category["name"].replace("disc", "moon")}
    for category in document["annotations"]:
        category["category_id"] = 100 - category["category_id"]
    (tmp_path / "other/labels.json").write_text(json.dumps(document))

    own, other = detvis.evaluate(run), detvis.evaluate(run, tmp_path / "other")

    assert other.classes[:2] == own.classes[1:]
    assert (other.classes[2]["name"], other.classes[2]["map"]) == ("moon", 0)
    assert "moon" in other.notes[-1]


def test_a_bad_image_costs_no_other_and_nothing_is_overwritten(trained, tmp_path):
    photos, sizes = tmp_path / "photos", {"a.png": (37, 50), "a.jpg": (3, 1), "A.bmp": (64, 32)}
    sizes["deeper/a.png"] = (9, 9)
    (photos / "deeper").mkdir(parents=True)
    for name, size in sizes.items():
        Image.new("RGB", size, "teal").save(photos / name)
    (photos / "broken.jpg").write_bytes(b"\xff\xd8")
    before, run = contents(photos), trained("cyclegan").folder.path

    for _ in range(2):  # The second time, the first's results lie among the inputs.
        done = run_cli("predict", run, photos, "--out", photos / "out", "--direction", "ba")

    assert done.exit_code == 1
    assert "Predicted 4 images" in done.stdout and "broken.jpg" in done.stdout
    written = sorted(Image.open(file).size for file in (photos / "out/B_to_A").rglob("*.png"))
    assert written == sorted(sizes.values())
    assert contents(photos).items() >= before.items()
    for inputs, out, message in [
        (photos, photos, "could be overwritten"),
        (photos / "out/B_to_A", photos / "out", "could be overwritten"),
        (photos / "a.png", photos / "deeper", "holds other files"),
        (photos / "missing", tmp_path / "new", "does not exist"),
    ]:
        with pytest.raises(UserError, match=message):
            detvis.predict(run, inputs, out)


def test_a_spreadsheet_runs_no_cell_of_the_classifiers(trained, tmp_path):
    model = shutil.copytree(trained("classifier").folder.model, tmp_path / "model")
    description = (model / "model.json").read_text().replace('"disc"', '"@SUM(1)"')
    (model / "model.json").write_text(description)
    (tmp_path / "photos").mkdir()
    for name in ("=1+1.png", "a;-2+3.png", 'plain, "é".png'):
        Image.new("L", (40, 30)).save(tmp_path / "photos" / name)

    (file,) = detvis.predict(model, tmp_path / "photos", tmp_path / "out").written

    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert [row["file"] for row in rows] == ["'=1+1.png", "a;'-2+3.png", 'plain, "é".png']
    assert {rows[0][f"class{n}"] for n in ("", "_2", "_3")} == {"'@SUM(1)", "square", "triangle"}
    assert sum(float(rows[0][f"confidence{n}"]) for n in ("", "_2", "_3")) == pytest.approx(1, 1e-5)


def test_load_takes_files_images_and_arrays_alike(trained, boxes):
    state = torch.get_rng_state()
    model, file = detvis.load(trained("retinanet").folder.path), boxes / "val/val_00002.jpg"
    image = Image.open(file)

    found = [model(file), model(image), model(np.array(image))]

    assert torch.get_rng_state().equal(state)
    assert all(np.array_equal(entry.rows, found[0].rows) for entry in found)
    assert set(zip(found[0].names, found[0].category_ids, strict=True)) <= {
        ("disc", 1),
        ("square", 2),
        ("triangle", 3),
    }
    assert found[0].boxes.shape == (len(found[0].scores), 4)
    with pytest.raises(UserError, match="Cannot read the image"):
        model(boxes / "annotations/instances_val.json")


def test_a_stream_reads_only_a_little_ahead(trained):
    model, taken = detvis.load(trained("classifier").folder.path), []
    endless = (taken.append(n) or np.full((8, 8), n % 256, np.uint8) for n in range(10**9))

    assert next(model.stream(endless)).name in ("disc", "square", "triangle")
    assert len(taken) < 2 * streaming.WAITING_IMAGES


def test_sixteen_bit_images_get_the_window_of_training(trained, tmp_path):
    model = shutil.copytree(trained("cyclegan").folder.model, tmp_path / "model")
    description = json.loads((model / "model.json").read_text())
    description["preprocessing"]["intensity_window"] = [1000, 1255]
    (model / "model.json").write_text(json.dumps(description))
    levels = np.random.default_rng(0).integers(256, size=(16, 16))
    Image.fromarray((1000 + levels).astype(np.uint16)).save(tmp_path / "deep.png")

    translate = detvis.load(model)

    assert np.array_equal(translate(tmp_path / "deep.png"), translate(levels.astype(np.uint8)))


def released_file(path):
    """With the running statistics that the paper's files have."""
    stock = generator.build("paper", n_residual_blocks=2, filters=4)
    statistics = {"model.2.running_mean": torch.zeros(4), "model.2.running_var": torch.ones(4)}
    torch.save(stock.state_dict() | statistics, path, _use_new_zipfile_serialization=False)
    return stock


def test_a_generator_file_of_the_papers_predicts_and_starts_a_run(cyclegan, tmp_path):
    stocks = {way: released_file(tmp_path / f"latest_net_G_{way[0]}.pth") for way in ("AB", "BA")}
    pixels, file = (
        torch.randint(256, (40, 32, 3), dtype=torch.uint8),
        tmp_path / "latest_net_G_A.pth",
    )
    keys = {"networks": "paper", "n_residual_blocks": 2, "lr": 1e-12, "max_batches": 1}
    run = cyclegan.train(tmp_path / "run", init_from=str(file), **keys).folder.path

    for way, stock in stocks.items():
        expected = (
            stock(pixels.permute(2, 0, 1)[None] / 127.5 - 1)[0].permute(1, 2, 0) + 1
        ) * 127.5
        for model in (file, run):
            ours = np.array(detvis.load(model, direction=way)(pixels.numpy()))
            assert np.abs(ours - expected.detach().numpy()).max() < 0.51
    with pytest.raises(UserError, match="has one generator"):
        detvis.load(file.rename(tmp_path / "horse2zebra.pth"), direction="BA")
    with pytest.raises(UserError, match="has networks paper, and this config has post"):
        cyclegan.train(tmp_path / "other", init_from=str(tmp_path / "horse2zebra.pth"))


def test_commands_run_the_named_generator_when_both_files_exist(tmp_path):
    stocks = {domain: released_file(tmp_path / f"200_net_G_{domain}.pth") for domain in "AB"}
    path, image = tmp_path / "200_net_G_B.pth", noise(tmp_path / "photos/a.png", (32, 24))
    real = torch.from_numpy(np.array(Image.open(image))).permute(2, 0, 1)[None] / 127.5 - 1
    expected = (stocks["B"](real)[0].permute(1, 2, 0).detach().numpy() + 1) * 127.5

    detvis.predict(path, image, tmp_path / "out")
    (exported,) = in_torch(path, tmp_path)(real)

    outputs = [detvis.load(path)(image), Image.open(tmp_path / "out/B_to_A/a.png")]
    for output in [*outputs, (exported[0].transpose(1, 2, 0) + 1) * 127.5]:
        assert np.abs(np.array(output) - expected).max() < 0.51


def test_a_file_with_code_in_it_is_not_run(tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model.1.weight": Planted()}, tmp_path / "g.pth")

    with pytest.raises(UserError, match="not a file of plain tensors"):
        detvis.load(tmp_path / "g.pth")
    assert not (tmp_path / "ran").exists()


def test_evaluate_scores_the_runs_own_data_or_refuses(classifier, tmp_path):
    source = shutil.copytree(classifier.source, tmp_path / "data")
    run = classifier.train(tmp_path / "run", {"data.source": source}, max_batches=1)
    moved = shutil.copytree(source, tmp_path / "moved")
    shutil.copy(next(source.glob("train/disc/*")), next(source.glob("val/disc/*")))

    for split in (None, "train"):
        with pytest.raises(UserError, match=r"is not what \S+ was validated on"):
            detvis.evaluate(run.folder.path, split=split)
    found = detvis.evaluate(run.folder.path, overrides={"data.source": moved})
    assert found.metrics["loss"] == pytest.approx(run.best["loss"])

    (moved / "val/disc/broken.jpg").touch()
    with pytest.raises(UserError, match=r"data\.skip_bad_files"):
        detvis.evaluate(run.folder.path, moved)
    options = [f"--source={moved}", "--set=data.skip_bad_files=true"]
    assert "1 skipped" in get_cli_output("evaluate", run.folder.path, *options)


def test_predictions_take_the_category_ids_of_the_annotations(trained, boxes, tmp_path):
    def predict(**ids):
        document = json.loads((boxes / "annotations/instances_val.json").read_text())
        document["categories"] = [{"id": id_, "name": name} for name, id_ in ids.items()]
        (file := tmp_path / "ids.json").write_text(json.dumps(document))
        run = trained("retinanet").folder.path
        out = detvis.predict(run, boxes / "val", tmp_path / "out", annotations=file, pictures=False)
        return {
            entry["category"]: entry["category_id"]
            for entry in json.loads(out.written[0].read_text())
        }

    assert predict(triangle=1, moon=2, disc=3) == {"triangle": 1, "disc": 3, "square": 4}
    with pytest.raises(UserError, match="classes have the model's names"):
        predict(moon=1)


def test_thousands_of_equal_file_names_get_their_ids(tmp_path):
    names = [f"patient{n}/left.png" for n in range(5000)]
    images = [{"id": n, "file_name": name} for n, name in enumerate(names)]
    (tmp_path / "ids.json").write_text(json.dumps({"images": images}))
    inputs = [Input(f"/photos/{name}", name) for name in names]

    ids = ids_from(tmp_path / "ids.json", inputs, [Category(1, "eye")])

    assert list(ids.images.values()) == list(range(5000))


def test_predict_keeps_every_confident_box_unless_max_detections_is_given(trained, tmp_path):
    run = trained("faster_rcnn").folder.path
    model = shutil.copytree(run / "model", tmp_path / "model")
    weights = safetensors.torch.load_file(model / "model.safetensors")
    for name in (name for name in weights if "cls_score" in name):  # Every region is a disc.
        weights[name] = weights[name] * 0 + (torch.eye(4)[1] * 9 if name.endswith("bias") else 0)
    safetensors.torch.save_file(weights, model / "model.safetensors")
    description = json.loads((model / "model.json").read_text())
    description["preprocessing"] |= {"min_size": 192, "max_size": 192}
    description["architecture"]["proposals"] = 2000
    (model / "model.json").write_text(json.dumps(description))
    photo = noise(tmp_path / "photos" / "a.png", (192, 192))

    usual, limited = (
        detvis.predict(model, photo, tmp_path / f"out {most}", max_detections=most)
        for most in (None, 150)
    )

    counts = [len(json.loads(result.written[0].read_text())) for result in (usual, limited)]
    assert counts[0] > counts[1] == 150
    assert "Raise --max-detections" in limited.notes[-1]
    assert not any("more objects" in note for note in usual.notes)


@pytest.mark.parametrize("window", [(500, 100), [500, 100]])
def test_a_reversed_window_is_refused(window, trained):
    with pytest.raises(detvis.UserError, match="then a higher one for white"):
        detvis.load(trained("classifier").folder.path, intensity_window=window)
