"""What a batch above `reference_batch_size` changes, so that the model stays as good.

A larger batch saves fewer updates than its size suggests: they fall towards a floor (McCandlish et
al., 2018). docs/scaling.md has the rule, and what it was measured to keep.
"""

import math
from dataclasses import dataclass
from typing import Any

# The share of the reference batch's updates that even the largest batch needs.
_FLOOR = 0.28
# Within this factor of the floor, a larger batch is not worth its cost.
_NEAR_THE_FLOOR = 1.15
# Adam's averages reach no fewer updates back than these give.
_LEAST_MOMENTS = {"momentum": 0.8, "b2": 0.95}


@dataclass(frozen=True)
class Stretch:
    steps_per_epoch: int
    steps_per_pass: int
    # The steps of an epoch at the reference batch, and the fewest at any batch.
    reference_steps: int
    fewest_steps: int
    # How many of the reference batch's updates one update stands for.
    gain: float
    applies: bool = True

    @property
    def saves_updates(self) -> bool:
        """Under the rule. Warm-up and Adam's betas then follow."""
        return self.applies and self.gain > 1


def stretch(hparams: Any, images: int, epochs: float | None, reader_version: int) -> Stretch:
    """`epochs` is None for a run whose length is in batches or is only a cap. That one stays."""
    batch = hparams.global_batch_size
    reference = getattr(hparams, "reference_batch_size", batch)
    per_pass, at_reference = math.ceil(images / batch), math.ceil(images / reference)
    if not (hparams.batch_rule and epochs):
        return Stretch(per_pass, per_pass, at_reference, 1, batch / reference, applies=False)

    # The cap is for each epoch, so that `epochs` changes only the length and not the rate.
    max_steps = (
        hparams.get_max_stretched_steps() if reader_version > 2 else hparams.enough_updates / epochs
    )

    def needed(share: float) -> int:
        return max(1, round(min(share * at_reference, max_steps)))

    steps = needed(_FLOOR + (1 - _FLOOR) * reference / batch) if batch > reference else 0
    gain = min(at_reference / steps, batch / reference) if steps > per_pass else batch / reference
    return Stretch(max(steps, per_pass), per_pass, at_reference, needed(_FLOOR), gain)


def with_moments(hparams: Any, rule: Stretch) -> Any:
    """Adam then averages over as many images as before. SGD's momentum is part of its rate."""
    if not rule.saves_updates or getattr(hparams, "optimizer", None) == "sgd":
        return hparams
    asked = {key: getattr(hparams, key) for key in _LEAST_MOMENTS if hasattr(hparams, key)}
    moments = {
        key: max(beta**rule.gain, min(beta, _LEAST_MOMENTS[key])) for key, beta in asked.items()
    }
    return hparams.model_copy(update=moments)


def stretch_lines(hparams: Any, rule: Stretch) -> dict[str, str]:
    """For the plan."""
    if hparams.global_batch_size <= hparams.reference_batch_size:
        return {}
    reference, lines = f"batch {hparams.reference_batch_size}", {}
    if (passes := rule.steps_per_epoch / rule.steps_per_pass) > 1:
        lines["epoch"] = f"{passes:.2f} passes over the data, to keep the quality of {reference}"
    gain, most = (rule.reference_steps / n for n in (rule.steps_per_epoch, rule.fewest_steps))
    if not rule.applies:
        outlook = "The batch rule is not in force, so the model may be worse"
    elif most > gain * _NEAR_THE_FLOOR:
        outlook = f"A larger batch on more slots can reach {most:.1f}x"
    else:
        outlook = "A larger batch on more slots buys nothing more"
    return lines | {"speed-up": f"{gain:.1f}x fewer updates than at {reference}. {outlook}"}
