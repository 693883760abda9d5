"""The fast CycleGAN step computes what the published one does."""

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import stock_cyclegan as stock
from detvis.sources import shapes
from detvis.stock import generator
from detvis.tasks.translation.replay import ReplayPool
from tests.support import FP64, first_step, flat, metric_lines, relative_error

WIDTH = 24


# In fp32, rounding flips a few ReLUs: that puts the stock gradient up to 4e-3 from its own in fp64.
@pytest.mark.parametrize(
    ("networks", "channels", "precision", "tolerance"),
    [("post", 3, "fp64", 1e-9), ("paper", 1, "fp64", 1e-9), ("post", 3, "fp32", 1e-2)],
)
def test_a_step_matches_stock_networks_trained_pass_by_pass(
    networks, channels, precision, tolerance, cyclegan, tmp_path
):
    size = {"data.channels": channels, "data.img_height": 80, "data.img_width": 88}
    keys = {"networks": networks, "precision": precision, "filters": WIDTH, "global_batch_size": 2}
    with cyclegan.trial(tmp_path, size, **keys) as trial:
        ours = dict(trial.network.generators.named_children())
        ours |= dict(trial.network.discriminators.named_children())
        batch = next(iter(trial.build_training_data_loader()))
        real_A, real_B = map(trial.network.normalise, (batch.images_A, batch.images_B))
        paper, theirs = networks == "paper", {}
        for name, network in ours.items():
            made = generator.build("paper" if paper else "post", channels, 1, WIDTH)
            theirs[name] = made if name[0] == "G" else stock.discriminator(channels, WIDTH, paper)
            theirs[name].to(real_A.dtype).load_state_dict(network.state_dict())
        losses = stock.StockCycleGAN(**theirs).step(real_A, real_B, lambda _, images: images)
        expected = {name: loss.item() for name, loss in losses.items()}

        trial.train_batch(batch, 0, 0)

        assert trial.losses.per_slot_reduce().means == pytest.approx(expected, rel=tolerance / 1000)
        moments = {
            k: v for optimizer in trial.context.optimizers for k, v in optimizer.state.items()
        }
        for name, network in ours.items():
            trained = {
                key: weight for key, weight in network.named_parameters() if weight.requires_grad
            }
            # After one step, Adam's first moment is half of the gradient.
            gradient = flat(2 * moments[weight]["exp_avg"] for weight in trained.values())
            stock_gradient = flat(theirs[name].get_parameter(key).grad for key in trained)
            assert relative_error(gradient, stock_gradient) < tolerance, name
            # The biases that we leave out have no gradient to speak of.
            others = [
                weight.grad for key, weight in theirs[name].named_parameters() if key not in trained
            ]
            assert flat(others).norm() < tolerance * stock_gradient.norm()


def test_the_passes_for_two_streams_give_the_same_step(cyclegan, tmp_path, monkeypatch):
    expected = first_step(cyclegan, tmp_path, FP64)
    monkeypatch.setattr("detvis.tasks.translation.models.has_second_stream", lambda: True)

    torch.testing.assert_close(first_step(cyclegan, tmp_path, FP64), expected)


def test_the_pool_at_batch_1_is_the_papers():
    pool, rng = (
        ReplayPool(50, 1, (1, 1, 1, 1), torch.empty(0)),
        torch.Generator().manual_seed(0),
    )
    lane, returned = torch.tensor([0]), []
    for step in range(2050):
        image, draw = torch.full((1, 1, 1, 1), float(step)), torch.rand(1, generator=rng)
        returned.append(int(pool.exchange(image, lane, draw, torch.tensor([step]))))

    older = [image for step, image in enumerate(returned) if image != step]
    assert returned[:50] == list(range(50))
    assert 0.45 < len(older) / 2000 < 0.55
    assert len(set(older)) == len(older)
    assert set(range(50)) <= set(older)


@pytest.mark.parametrize(("batch", "depth"), [(1, 50), (4, 13), (64, 1)])
def test_lanes_hold_at_least_the_pool_between_them(batch, depth):
    assert ReplayPool(50, batch, (batch, 1, 1, 1), torch.empty(0)).images.shape[1] == depth


def test_a_pool_of_0_returns_what_it_is_given():
    images = torch.rand(2, 1, 2, 2)
    pool = ReplayPool(0, 2, images.shape, images)

    assert pool.exchange(images, torch.arange(2), torch.zeros(2), torch.full([2], 3)).equal(images)


def test_the_cycle_loss_falls_and_the_grid_has_four_rows(cyclegan, tmp_path):
    shapes.write_translation(tmp_path / "data", train=10, validation=6)
    more = {"data.source": str(tmp_path / "data"), "data.sample_interval": 50}
    out = cyclegan.train(
        tmp_path / "run", more, epochs=12, filters=16, validate_every=1
    ).folder.path

    cycle = [line["loss_cycle"] for line in metric_lines(out) if line["split"] == "validation"]
    assert cycle[-1] < 0.8 * cycle[0]
    grids = EventAccumulator(str(out / "tensorboard")).Reload().Images("translations")
    # 50 does not divide by the batch of 4, and the last step has a picture too.
    assert [grid.step for grid in grids] == [13, 25, 36]
    assert (grids[0].height // 32, grids[0].width // 32) == (4, 5)


def test_validation_is_deterministic_and_counts_each_image_once(cyclegan, tmp_path):
    shapes.write_translation(tmp_path / "data", train=2, validation=20)
    for path in sorted((tmp_path / "data" / "testB").iterdir())[3:]:
        path.unlink()
    Image.new("L", (9, 200), 200).save(tmp_path / "data" / "testB" / "narrow.png")
    with (
        cyclegan.trial(tmp_path, {"data.source": str(tmp_path / "data")}) as trial,
        torch.no_grad(),
    ):
        metrics = []
        for _ in range(2):
            for batch in trial.build_validation_data_loader():
                trial.evaluate_batch(batch, 0)
            metrics.append(trial.results.per_slot_reduce())
        G, cycle = trial.network.generators, {"A": [], "B": []}
        for item in range(24):
            domain, image = trial.validation_set[item][2:4]
            real = trial.network.normalise(image[None])
            back = G.G_BA(G.G_AB(real)) if domain == "A" else G.G_AB(G.G_BA(real))
            cycle[domain].append((back - real).abs().mean().item())

    assert metrics[0] == metrics[1]
    expected = (sum(cycle["A"]) / 20 + sum(cycle["B"]) / 4) / 2
    assert metrics[0]["loss_cycle"] == pytest.approx(expected, rel=1e-5)
