"""The classifier is timm's model, and its figures are exact."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from detvis import UserError
from detvis.settings import ClassifierHyperparameters
from detvis.sources.records import LabelledImages, categories, pack_paths
from detvis.tasks.classification.crops import prepare_for_inference, random_crop
from detvis.tasks.classification.metrics import metrics_of, predictions_of
from detvis.tasks.classification.task import CLASSIFIER
from tests.support import flat, initialised_network, new_network, relative_error


def started(**keys):
    hparams = ClassifierHyperparameters(**{"global_batch_size": 1, "image_size": 64} | keys)
    return initialised_network(CLASSIFIER, hparams, "abc")[0]


def saved_model(name, path, **options):
    torch.manual_seed(0)
    stock = timm.create_model(name, **options)
    for layer in stock.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(std=0.1)
            layer.running_var.uniform_(0.5, 2)
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.normal_(layer.bias, std=0.1)
    safetensors.torch.save_file(stock.state_dict(), path)
    return stock


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        ("mobilenetv2_100", "frozen"),
        ("mobilenetv2_100", "batch"),
        ("mobilenetv3_small_050", "frozen"),
        ("tf_efficientnet_lite0", "frozen"),
        ("resnet10t", "frozen"),
        ("densenet121", "frozen"),
        ("test_convnext", "frozen"),
        ("test_vit", "frozen"),
    ],
)
def test_loss_and_gradients_match_the_stock_model_which_loads_our_weights(name, norm, tmp_path):
    stock = saved_model(name, tmp_path / "w.safetensors", num_classes=3)
    size = 160 if name == "test_vit" else 64
    ours = started(
        backbone=name, norm=norm, pretrained=str(tmp_path / "w.safetensors"), image_size=size
    )
    changed = [k for k, v in ours.model.state_dict().items() if not v.equal(stock.state_dict()[k])]
    assert changed
    assert all(f"model.{key}".startswith(ours.class_head) for key in changed)
    stock.load_state_dict(ours.model.state_dict())
    ours.double().to(memory_format=torch.channels_last)
    images, labels = torch.randint(256, (3, size, size, 3), dtype=torch.uint8), torch.arange(3)
    mean, std = (torch.tensor(stock.pretrained_cfg[key]).double() for key in ("mean", "std"))
    normalised = ((images.double() / 255 - mean) / std).permute(0, 3, 1, 2)

    loss = F.cross_entropy(ours.train()(images), labels)
    expected = F.cross_entropy(stock.double().train(norm == "batch")(normalised), labels)
    (loss + expected).backward()

    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    names = [name for name, _ in ours.model.named_parameters()]
    gradients = [
        flat(network.get_parameter(n).grad for n in names) for network in (ours.model, stock)
    ]
    assert relative_error(*gradients) < 1e-4


def test_a_hub_name_chooses_the_model_and_its_preprocessing():
    hparams = ClassifierHyperparameters(global_batch_size=1, pretrained="timm/resnet18.tv_in1k")
    _, description = new_network(CLASSIFIER, hparams, "ab")

    assert description.architecture["backbone"] == "resnet18.tv_in1k"
    assert description.preprocessing["interpolation"] == "bilinear"
    assert description.preprocessing["size"] == 224


def test_a_transformer_takes_another_size_than_its_weights_have(tmp_path):
    saved_model("test_vit", tmp_path / "w.safetensors")
    network = started(backbone="test_vit", pretrained=str(tmp_path / "w.safetensors"))

    assert network(torch.zeros(1, 64, 64, 3, dtype=torch.uint8)).shape == (1, 3)


def test_wrong_names_and_weights_are_refused(tmp_path):
    saved_model("resnet10t", tmp_path / "w.safetensors")
    with pytest.raises(UserError, match="do not fit timm's mobilenetv2_100"):
        started(pretrained=str(tmp_path / "w.safetensors"))
    with pytest.raises(UserError, match="Did you mean mobilenetv2_100"):
        started(backbone="mobilenet_v2_100")


def test_a_model_with_dropout_is_deterministic_while_it_trains():
    network = started(backbone="swin_s3_tiny_224", image_size=224).train()
    images = torch.randint(256, (4, 224, 224, 3), dtype=torch.uint8)
    assert any(getattr(layer, "drop_prob", 0) for layer in network.modules())

    with torch.no_grad():
        assert network(images).equal(network(images))


def test_head_only_training_moves_the_head_alone(classifier, tmp_path):
    first = classifier.train(tmp_path / "first", max_batches=1).folder.model
    second = classifier.train(tmp_path / "run", trainable="head", init_from=str(first), slots=2)

    before, after = (
        safetensors.torch.load_file(folder / "model.safetensors")
        for folder in (first, second.folder.model)
    )
    moved = {name for name in before if not before[name].equal(after[name])}
    assert moved == {"model.classifier.weight", "model.classifier.bias"}


def test_figures_count_each_image_once_and_each_class_apart():
    labels = np.array([0, 0, 0, 2])
    truth = LabelledImages(pack_paths("wxyz"), labels, categories("abc"))
    shares = torch.tensor([[0.5, 0.3, 0.2], [0.8, 0.1, 0.1], [0.1, 0.7, 0.2], [0.2, 0.2, 0.6]])

    figures = metrics_of(truth, list(predictions_of(shares.log(), torch.from_numpy(labels))))

    losses = -np.log([0.5, 0.8, 0.1, 0.6])
    by_class = {
        "accuracy_a": 2 / 3,
        "accuracy_c": 1,
        "loss_a": losses[:3].mean(),
        "loss_c": losses[3],
    }
    assert figures == pytest.approx({"accuracy": 0.75, "loss": losses.mean(), **by_class})


@given(st.integers(1, 300), st.integers(1, 300), st.floats(0.01, 1), st.integers(0, 1000))
def test_any_image_can_be_cropped(height, width, min_area, seed):
    # Each pixel holds its own position, so a crop shows where it was cut.
    rows, columns = torch.meshgrid(
        *(torch.arange(n) * 255 // n for n in (height, width)), indexing="ij"
    )
    image = torch.stack([rows, columns, torch.full_like(rows, 77)], 2).byte()
    preprocessing = {"size": 32, "crop_share": 0.875, "interpolation": "bilinear"}

    anywhere = random_crop(image, preprocessing, min_area, np.random.default_rng(seed))
    centre = prepare_for_inference(image, preprocessing)

    for crop in (anywhere.int(), centre.int()):
        assert crop.shape == (32, 32, 3)
        assert crop[..., 2].eq(77).all()
        assert (crop[..., 0].diff(dim=0) >= 0).all() and (crop[..., 1].diff(dim=1) >= 0).all()
    side = max(1, round(0.875 * min(height, width)))
    top, left = (height - side) // 2, (width - side) // 2
    expected = Image.fromarray(image.numpy()).crop((left, top, left + side, top + side))
    assert (
        np.abs(np.asarray(expected.resize((32, 32), Image.BILINEAR)) - centre.int().numpy()).max()
        <= 1
    )


def test_random_crops_keep_to_their_area_and_reach_every_edge():
    steps = torch.arange(256)
    image = torch.stack(
        [*torch.meshgrid(steps, steps, indexing="ij"), 0 * steps.expand(256, -1)], 2
    )
    preprocessing, rng = (
        {"size": 256, "crop_share": None, "interpolation": "bilinear"},
        np.random.default_rng(0),
    )

    crops = torch.stack([random_crop(image.byte(), preprocessing, 0.35, rng) for _ in range(200)])

    first, last = crops[:, 0, 0, :2].int(), crops[:, -1, -1, :2].int()
    areas = (last - first + 1).prod(1) / 256**2
    assert 0.34 < areas.min() < 0.4 and areas.max() > 0.9
    assert first.amin(0).tolist() == [0, 0] and last.amax(0).tolist() == [255, 255]
    assert first.amax(0).min() > 60
