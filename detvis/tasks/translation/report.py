"""The sections of a CycleGAN's report."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray
from torch import Tensor

from detvis.report.charts import line_chart
from detvis.report.figures import figure, picture
from detvis.report.page import Section, heading, side_by_side, text
from detvis.sources.records import Images
from detvis.tasks.translation.metrics import WAYS, Measured
from detvis.training.sampling import spread

# From a domain and an item: the image, its translation, and that translated back.
RoundTrips = Callable[[int, int], Sequence[Tensor]]

_DRAWN, _STRANGERS = 4, 12
_SIDE = 178


def sections(
    domains: Sequence[Images], measured: Sequence[Sequence[Measured]], round_trip: RoundTrips
) -> Iterator[Section]:
    names = ["{} to {}".format(*way) for way in WAYS]
    content, cycle = (
        [np.array([getattr(image, key) for image in own]) for own in measured]
        for key in ("content", "loss_cycle")
    )

    def gallery(domain: int, title: str, items: Any) -> list[Markup]:
        def drawn(item: int) -> Markup:
            scores = f"content {content[domain][item]:.2f}, loss_cycle {cycle[domain][item]:.3f}"
            pictures = (picture(image, _SIDE) for image in round_trip(domain, item))
            return figure(pictures, [domains[domain].path(item).rpartition("/")[2], scores])

        return [heading(title), side_by_side(map(drawn, items[:_DRAWN]))]

    shares, charts = np.linspace(0, 1, 101), []
    for key, values, least in (("content", content, -1), ("loss_cycle", cycle, 0)):
        lines = {f"{key}, {n}": np.quantile(v, shares) for n, v in zip(names, values, strict=True)}
        most = 1 if least else max(0.01, *map(np.max, values))
        charts.append(line_chart(lines, "share of the images below it", y_range=(least, most)))
    explanation = (
        "content is 1 if a translation keeps all edges, 0 if it keeps none, and -1 for a negative. "
        "loss_cycle is how far an image is from itself after it is translated and translated back."
    )
    yield Section("Image by image", [text(explanation), side_by_side(charts)])

    for domain, name in enumerate(names):
        blocks = [text("Each has the image, its translation, and that translated back.")]
        blocks += gallery(domain, "Samples", spread(len(domains[domain]), _DRAWN))
        blocks += gallery(domain, "The least content kept", content[domain].argsort())
        blocks += gallery(domain, "The worst way back", (-cycle[domain]).argsort())
        yield Section(name, blocks)

    has_features = measured[0][0].real is not None
    judge = "the discriminators" + " and the extractor" * has_features
    blocks = [text(f"These images look least like the rest of their domain, to {judge}.")]
    for domain, images in enumerate(domains):
        figures = (
            figure([picture(images.read(item), _SIDE)], [images.path(item).rpartition("/")[2]])
            for item in strangers(measured, domain)[:_STRANGERS].tolist()
        )
        blocks += [heading(f"In domain {'AB'[domain]}"), side_by_side(figures)]
    yield Section("Likely in the wrong domain", blocks)


def strangers(measured: Sequence[Sequence[Measured]], domain: int) -> NDArray[np.int64]:
    """A domain's items, with the one that is most like the other domain first."""
    own, other = measured[domain], measured[1 - domain]
    ranks = np.argsort([-image.loss_real_D for image in own]).argsort()
    if own[0].real is not None:
        features, others = (np.array([image.real for image in images]) for images in (own, other))
        ranks += (features @ (features.mean(0) - others.mean(0))).argsort().argsort()
    return ranks.argsort(kind="stable")
