"""Muon (Jordan et al., 2024): each matrix moves along all directions of its gradient alike.

PyTorch's own takes no convolution kernels, and is missing from the stock image's torch.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

# The published Newton-Schulz polynomial, which takes singular values to about 1.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
# Each iteration amplifies the Gram matrix's rounding errors 12-fold. It is recomputed after two of
# the five, because otherwise they diverge under TF32, which NGC images enable for float32 products.
_ITERATIONS_PER_GRAM = (2, 3)
# An update's root mean square is about AdamW's, so both share a rate and a weight decay.
_UPDATE_SIZE = 0.2
_EPSILON = 1e-12


class Muon(torch.optim.AdamW):
    """For the groups that have `orthogonal` set. The others get AdamW. No step waits for a GPU."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("orthogonal")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if group.get("orthogonal"):
                self._step_matrices(group)

    @torch.no_grad()
    def _step_matrices(self, group: dict[str, Any]) -> None:
        weights, beta = [w for w in group["params"] if w.grad is not None], group["betas"][0]
        # In fp16, the scaler leaves it to a fused optimizer to unscale, and to skip an overflow.
        scale, overflow = (getattr(self, name, None) for name in ("grad_scale", "found_inf"))
        lr = group["lr"] if overflow is None else group["lr"] * (overflow == 0)
        directions = []
        for weight in weights:
            if not (state := self.state[weight]):
                # AdamW's loader looks for a step in every state.
                state.update(exp_avg=torch.zeros_like(weight), step=weight.new_zeros(()).float())
            gradient = weight.grad if scale is None else weight.grad / scale
            if overflow is not None:
                gradient = gradient.where(overflow == 0, state["exp_avg"])
            nesterov = gradient.lerp(state["exp_avg"].lerp_(gradient, 1 - beta), beta)
            directions.append(nesterov.movedim(1, -1).flatten(1))  # No copy in channels_last.
        for weight, update in zip(weights, orthogonalised(directions), strict=True):
            size = _UPDATE_SIZE * max(update.shape) ** 0.5
            update = update.reshape(weight.movedim(1, -1).shape).movedim(-1, 1)
            weight.sub_(update.mul_(size).add_(weight, alpha=group["weight_decay"]).mul_(lr))


def orthogonalised(matrices: list[Tensor]) -> list[Tensor]:
    """Run the Newton-Schulz iteration on the small Gram matrices, batched by their size."""
    indices_by_size = defaultdict(list)
    wide = [x if len(x) <= x.shape[1] else x.T for x in matrices]
    for index, x in enumerate(wide):
        indices_by_size[len(x)].append(index)
    for indices in indices_by_size.values():
        for phase, iteration_count in enumerate(_ITERATIONS_PER_GRAM):
            gram = torch.stack([wide[index] @ wide[index].T for index in indices])
            if phase:
                factors = _compute_factors(gram, iteration_count)
            else:
                squared_norms = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + _EPSILON**2
                factors = _compute_factors(gram / squared_norms, iteration_count)
                factors *= squared_norms.rsqrt()
            for index, factor in zip(indices, factors, strict=True):
                wide[index] = factor @ wide[index]
    return [x if x.shape == given.shape else x.T for x, given in zip(wide, matrices, strict=True)]


def _compute_factors(gram: Tensor, iteration_count: int) -> Tensor:
    """Return F such that F @ X is X after `iteration_count` iterations, for `gram` = X @ X.T."""
    (a, b, c), total = _COEFFICIENTS, None
    for remaining in reversed(range(iteration_count)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(0, 1, 2).add_(a)
        total = factor if total is None else factor @ total
        gram = factor @ gram @ factor if remaining else gram
    assert total is not None
    return total
