"""The distance between two sets of features."""

from functools import cached_property

from torch import Tensor, linalg

_ROWS_AT_ONCE = 1024


class FeatureSet:
    """Two or more rows [N, D]. What concerns one set alone is worked out once."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows.double()

    @cached_property
    def mean_kernel(self) -> float:
        """Over all pairs of different rows, each taken once."""
        rows, starts = self.rows, range(0, len(self.rows), _ROWS_AT_ONCE)
        blocks = (_kernel(rows[at : at + _ROWS_AT_ONCE], rows[at:]) for at in starts)
        return (
            2 * float(sum(block.triu_(1).sum() for block in blocks)) / (len(rows) ** 2 - len(rows))
        )

    @cached_property
    def root(self) -> Tensor:
        """R, where the covariance is R'R."""
        root: Tensor = linalg.qr(self.rows - self.rows.mean(0), mode="r").R
        return root.div((len(self.rows) - 1) ** 0.5)


def kernel_distance(first: FeatureSet, other: FeatureSet) -> float:
    """KID (Binkowski et al. 2018) over the whole sets. It is unbiased, so it can be below 0."""
    total = sum(_kernel(rows, other.rows).sum() for rows in first.rows.split(_ROWS_AT_ONCE))
    across = float(total) / (len(first.rows) * len(other.rows))
    return first.mean_kernel + other.mean_kernel - 2 * across


def frechet_distance(first: FeatureSet, other: FeatureSet) -> float:
    """FID (Heusel et al. 2017). It overstates the distance of small sets."""
    # In this form, the root of the covariances' product needs no matrix of full rank.
    R, S = first.root, other.root
    spread = R.square().sum() + S.square().sum() - 2 * linalg.svdvals(R @ S.T).sum()
    return float((first.rows.mean(0) - other.rows.mean(0)).square().sum() + spread)


def _kernel(rows: Tensor, other: Tensor) -> Tensor:
    return (rows @ other.T).div_(rows.shape[1]).add_(1).pow_(3)
