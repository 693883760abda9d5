"""CycleGAN's least-squares and L1 losses, each averaged over the two domains."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from detvis.nn.precision import widen

_REAL = 1.0
_FAKE = 0.0


class Translations(NamedTuple):
    """What the generators make of a batch. Each field has a tensor for A and one for B."""

    # As that domain's discriminator takes them: images, or their features.
    real: Sequence[Tensor]
    fake: Sequence[Tensor]
    # Differences from the real images.
    cycle_errors: Sequence[Tensor]
    identity_errors: Sequence[Tensor]


def generator_losses(
    made: Translations, scores_of_fakes: Sequence[Tensor], lambda_cyc: float, lambda_id: float
) -> dict[str, Tensor]:
    adversarial = (_distance(scores_of_fakes[0], _REAL) + _distance(scores_of_fakes[1], _REAL)) / 2
    cycle, identity = (
        (of_A.abs().mean() + of_B.abs().mean()) / 2
        for of_A, of_B in (made.cycle_errors, made.identity_errors)
    )
    return {
        "loss_G": adversarial + lambda_cyc * cycle + lambda_id * identity,
        "loss_GAN": adversarial,
        "loss_cycle": cycle,
        "loss_identity": identity,
    }


def discriminator_loss(scores: Tensor) -> Tensor:
    """One discriminator's loss on a batch of real images followed by as many generated ones."""
    of_real, of_fake = scores.chunk(2)
    return (_distance(of_real, _REAL) + _distance(of_fake, _FAKE)) / 2


def distances_from_real(scores: Tensor) -> Tensor:
    """Of each image."""
    return (widen(scores) - _REAL).square().mean((1, 2, 3))


def _distance(scores: Tensor, target: float) -> Tensor:
    return (widen(scores) - target).square().mean()
