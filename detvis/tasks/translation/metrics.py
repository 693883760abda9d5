"""Validation: what is measured of each image, and the metrics over both domains."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from detvis.nn.precision import widen
from detvis.nn.transfers import fetched
from detvis.tasks.translation.distances import FeatureSet, frechet_distance, kernel_distance
from detvis.tasks.translation.extractor import Extractor
from detvis.tasks.translation.loss import distances_from_real
from detvis.tasks.translation.models import RoundTrip, to_uint8

WAYS = ("AB", "BA")
_LOSSES = ("loss_cycle", "loss_real_D")
# Whether smaller is better.
CYCLEGAN_METRICS = {
    **{name + part: True for name in _LOSSES for part in ("", "_A", "_B")},
    **{
        name + part: name == "kid"
        for name in ("kid", "content", "quality")
        for part in ("", "_AB", "_BA")
    },
}
# The starts of the names of those that need an extractor.
OF_FEATURES = ("kid", "quality")

_EDGE_MAP_SIDE = 64  # Finer detail is texture, which a translation may change.
_INVERTED_CONTENT = -0.25
_EPSILON = 1e-6

Features = NDArray[np.float32]


class Measured(NamedTuple):
    domain: str
    loss_cycle: float
    loss_real_D: float
    content: float
    real: Features | None = None
    translated: Features | None = None


class Meter:
    """Keeps the features of the real images from one validation to the next."""

    def __init__(self, extractor: Extractor | None) -> None:
        self.extractor = extractor
        self.real_features: dict[int, Features] = {}

    def measure(self, items: Sequence[int], trip: RoundTrip) -> Iterator[Measured]:
        cycle = (widen(trip.cycled) - trip.real).abs().mean((1, 2, 3))
        content = kept_content(trip.real, widen(trip.translated))
        numbers = torch.stack([cycle, distances_from_real(trip.scores), content])
        domain, features = trip.domain, []
        if self.extractor:
            features.append(self.extractor(to_uint8(trip.translated)))
            if not self.real_features.keys() >= set(items):
                features.append(self.extractor(to_uint8(trip.real)))

        def finish(numbers: Tensor, *features: Tensor) -> Iterator[Measured]:
            columns = [[domain] * len(items), *numbers.tolist()]
            if features:
                translated, *fresh = (tensor.numpy().copy() for tensor in features)
                for real in fresh:
                    self.real_features.update(zip(items, real, strict=True))
                columns += [[self.real_features[item] for item in items], list(translated)]
            return map(Measured, *columns)

        return fetched(finish, numbers, *features)


def kept_content(real: Tensor, translated: Tensor) -> Tensor:
    """The cosine between the edges of each pair: 1 if the same, 0 if unrelated, -1 if inverted."""
    size = min(real.shape[2], _EDGE_MAP_SIDE), min(real.shape[3], _EDGE_MAP_SIDE)
    grey = F.adaptive_avg_pool2d(torch.cat([real, translated]).mean(1), size)
    before, after = torch.cat([grey.diff(dim=axis).flatten(1) for axis in (1, 2)], 1).chunk(2)
    lengths: Tensor = (before.square().sum(1) + _EPSILON) * (after.square().sum(1) + _EPSILON)
    return ((before * after).sum(1) + _EPSILON) / lengths.sqrt()


def quality(kid: float, untranslated: float, content: float) -> float:
    """It rises with both, and is 0 for a copy as for an unrelated picture, however real."""
    fall = min(1.0, (untranslated - kid) / max(abs(untranslated), _EPSILON))
    return fall * content if min(fall, content) > 0 else min(fall, 0) + min(content, 0)


def cyclegan_metrics(
    images: Sequence[Measured], device: torch.device, with_fid: bool = False
) -> dict[str, float]:
    """Each is the mean of its two domains or directions."""
    domains = [[image for image in images if image.domain == domain] for domain in "AB"]
    means = {
        name: [fmean(getattr(image, name) for image in domain) for domain in domains]
        for name in ("content", *_LOSSES)
    }
    metrics: dict[str, float] = {}
    if images[0].real is not None:
        sets = [
            FeatureSet(torch.from_numpy(np.stack([getattr(x, kind) for x in domain])).to(device))
            for kind in ("real", "translated")
            for domain in domains
        ]
        metrics |= _distances("kid", kernel_distance, sets)
        metrics |= _distances("fid", frechet_distance, sets) if with_fid else {}
        scores = [
            quality(metrics[f"kid_{way}"], metrics["kid_untranslated"], content)
            for way, content in zip(WAYS, means["content"], strict=True)
        ]
        metrics |= _with_mean("quality", scores)
    for name, values in means.items():
        metrics |= _with_mean(name, values, "AB" if name in _LOSSES else WAYS)
    # A run prints the first two.
    return {
        name: metrics[name] for name in ("kid", "content", *_LOSSES) if name in metrics
    } | metrics


def inversion_notes(metrics: Mapping[str, float]) -> list[str]:
    return [
        f"the translation from {way[0]} to {way[1]} inverts colours: dark turns light, and light "
        "turns dark. A run seldom recovers. If you do not want this, start again with "
        "hyperparameters.networks: projected, a higher .lambda_id, or another seed"
        for way in WAYS
        if metrics[f"content_{way}"] < _INVERTED_CONTENT
    ]


def _distances(
    name: str, distance: Callable[[FeatureSet, FeatureSet], float], sets: list[FeatureSet]
) -> dict[str, float]:
    real_A, real_B, fake_B, fake_A = sets
    translated = _with_mean(name, [distance(fake_B, real_B), distance(fake_A, real_A)])
    return translated | {f"{name}_untranslated": distance(real_A, real_B)}


def _with_mean(name: str, values: list[float], parts: Sequence[str] = WAYS) -> dict[str, float]:
    each = {f"{name}_{part}": value for part, value in zip(parts, values, strict=True)}
    return {name: fmean(values), **each}
