"""CycleGAN from stock PyTorch layers, pass by pass: the peer to time, and the oracle in tests."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detvis.stock.generator import Network


def discriminator(channels: int = 3, width: int = 64, paper: bool = False) -> Network:
    layers = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
    for narrow, stride in ((width, 2), (2 * width, 2), (4 * width, 1 if paper else 2)):
        layers += [nn.Conv2d(narrow, 2 * narrow, 4, stride, 1), nn.InstanceNorm2d(2 * narrow)]
        layers += [nn.LeakyReLU(0.2, inplace=True)]
    layers += [] if paper else [nn.ZeroPad2d((1, 0, 1, 0))]
    return Network([*layers, nn.Conv2d(8 * width, 1, 4, padding=1)])


class StockCycleGAN:
    """Three optimizers, stepped in turn."""

    def __init__(
        self,
        G_AB: nn.Module,
        G_BA: nn.Module,
        D_A: Network,
        D_B: Network,
        autocast: Callable[[], AbstractContextManager[object]] = nullcontext,
        compiled: Callable[[Any], Any] = lambda function: function,
        fused: bool | None = None,
    ) -> None:
        self.autocast = autocast
        self.networks = {"G_AB": G_AB, "G_BA": G_BA, "D_A": D_A, "D_B": D_B}
        groups = ([*G_AB.parameters(), *G_BA.parameters()], D_A.parameters(), D_B.parameters())
        self.optimizers = [
            torch.optim.Adam(group, 2e-4, (0.5, 0.999), fused=fused) for group in groups
        ]
        self.translate, self.judge = compiled(self._translate), compiled(self._judge)

    def step(
        self, real_A: Tensor, real_B: Tensor, replay: Callable[[str, Tensor], Tensor]
    ) -> dict[str, Tensor]:
        *_, D_A, D_B = self.networks.values()
        for judge in (D_A, D_B):
            judge.requires_grad_(False)
        fake_A, fake_B, losses = self.translate(real_A, real_B)
        # Before the next CUDA graph can write over them.
        older = replay("A", fake_A), replay("B", fake_B)
        reported = dict(zip(losses, torch.stack(list(losses.values())).detach(), strict=True))
        _descend(self.optimizers[0], losses["loss_G"])

        judged = []
        for optimizer, judge, real, fake in zip(
            self.optimizers[1:], (D_A, D_B), (real_A, real_B), older, strict=True
        ):
            loss = self.judge(judge.requires_grad_(True), real, fake)
            judged.append(loss.detach() / 2)
            _descend(optimizer, loss)
        return reported | {"loss_D": judged[0] + judged[1]}

    def _translate(self, real_A: Tensor, real_B: Tensor) -> tuple[Tensor, Tensor, Any]:
        G_AB, G_BA, D_A, D_B = self.networks.values()
        with self.autocast():
            fake_B, fake_A = G_AB(real_A), G_BA(real_B)
            adversarial = (_squared(D_B(fake_B), 1) + _squared(D_A(fake_A), 1)) / 2
            cycle = (F.l1_loss(G_BA(fake_B), real_A) + F.l1_loss(G_AB(fake_A), real_B)) / 2
            identity = (F.l1_loss(G_BA(real_A), real_A) + F.l1_loss(G_AB(real_B), real_B)) / 2
        losses = {
            "loss_G": adversarial + 10 * cycle + 5 * identity,
            "loss_GAN": adversarial.detach(),
            "loss_cycle": cycle.detach(),
            "loss_identity": identity.detach(),
        }
        return fake_A.detach(), fake_B.detach(), losses

    def _judge(self, judge: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
        with self.autocast():
            return (_squared(judge(real), 1) + _squared(judge(fake), 0)) / 2


def _squared(scores: Tensor, target: float) -> Tensor:
    return F.mse_loss(scores, torch.full_like(scores, target))


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
