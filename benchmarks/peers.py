"""Plain training loops on stock modules, on the shipped recipes. None of them ever ends.

With no `Tricks` they do what the tutorials do: float32, eager, float images, batches as they come,
and a look at the loss after every step.
"""

import itertools
import os
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.datasets import CocoDetection, ImageFolder
from torchvision.models.detection import FasterRCNN, retinanet_resnet50_fpn_v2
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from torchvision.transforms import v2

from benchmarks.stock_cyclegan import StockCycleGAN, discriminator
from detvis.images import IMAGENET_MEAN, IMAGENET_STD
from detvis.nn import compiler
from detvis.nn.precision import fastest_precision
from detvis.runtime.workers import MOST_CLASSIFIER_WORKERS, MOST_WORKERS, default_workers
from detvis.stock import generator
from detvis.training.sampling import Draw

T = TypeVar("T")

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
TO_FLOAT = (v2.ToImage(), v2.ToDtype(torch.float32, scale=True))


class Tricks(NamedTuple):
    # A fused optimizer, uint8 copies that do not block, no look at the loss, and the workers that
    # detvis has. A detector's batch has one scale, and the closest aspect ratios.
    practised: bool = False
    bf16: bool = False
    channels_last: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    first_step: int = 0  # detvis warms up for longer, and timed steps must have the same scales.

    def to_tensor(self, *normalise: Any) -> list[Any]:
        return [v2.ToImage()] if self.practised else [*TO_FLOAT, *normalise]

    def place(self, model: Any) -> Any:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return model.to(DEVICE, memory_format=layout, non_blocking=self.practised)

    def send(self, tensor: Tensor) -> Tensor:
        return tensor.to(DEVICE, non_blocking=self.practised)

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.bf16)

    def compiled(self, function: T, any_size: bool = False, optimize_layout: bool = True) -> T:
        """`triton.cudagraphs` is the mode `reduce-overhead`. The layout is what detvis asks for."""
        if not self.compile:
            return function
        torch._dynamo.config.cache_size_limit = 64  # It counts all stages as one function.
        options = {"triton.cudagraphs": self.cuda_graphs, "force_layout_optimization": True}
        options |= {"layout_optimization": optimize_layout}
        compile_: Any = torch.compile
        result = compile_(function, dynamic=False, options=options)
        if any_size:
            result.register_forward_pre_hook(lambda _, maps: compiler.allow_any_size(maps))
        return cast(T, result)

    @property
    def fused(self) -> bool | None:
        return self.practised or None


def machine() -> str:
    name = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    return f"{name}, torch {torch.__version__}, {fastest_precision(DEVICE)}"


def _shuffled(count: int, batch: int) -> list[list[int]]:
    order = random.sample(range(count), count)
    return [order[start : start + batch] for start in range(0, count - batch + 1, batch)]


def _batches(
    dataset: Any, epoch: Callable[[], list[list[int]]], tricks: Tricks, **options: Any
) -> Iterator[Any]:
    """One stream through all epochs, so that the loader never starts cold."""
    # The tutorials' worker counts would only get in each other's way on a small machine.
    most = MOST_CLASSIFIER_WORKERS if isinstance(dataset, ImageFolder) else MOST_WORKERS
    workers = default_workers(DEVICE, 1, most) if tricks.practised else min(8, os.cpu_count() or 1)
    stream = itertools.chain.from_iterable(iter(epoch, None))
    options |= {"multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(
        dataset, batch_sampler=stream, num_workers=workers, pin_memory=ON_GPU, **options
    )
    for batch in loader:
        if tricks.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        yield batch


def _descend(
    optimizer: torch.optim.Optimizer, loss: Tensor, tricks: Tricks, clip: float | None = None
) -> None:
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()
    optimizer.zero_grad()
    if not tricks.practised:
        loss.item()


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


class Boxes(Dataset[Any]):
    def __init__(self, annotations: Path, tricks: Tricks, first_label: int = 0) -> None:
        self.coco = CocoDetection(annotations.parent, str(annotations))
        ids = self.coco.coco.getCatIds()
        self.labels = {id_: label for label, id_ in enumerate(ids, first_label)}
        self.transform = v2.Compose([*tricks.to_tensor(), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.coco)

    def __getitem__(self, index: int) -> Any:
        image, objects = self.coco[index]
        corners = [[x, y, x + w, y + h] for x, y, w, h in (entry["bbox"] for entry in objects)]
        boxes = tv_tensors.BoundingBoxes(
            torch.tensor(corners).reshape(-1, 4), format="XYXY", canvas_size=image.size[::-1]
        )
        labels = torch.tensor([self.labels[entry["category_id"]] for entry in objects]).long()
        return self.transform(image, {"boxes": boxes, "labels": labels})

    def by_aspect_ratio(self, batch: int) -> list[list[int]]:
        """The best that any grouping could do."""
        images = self.coco.coco.loadImgs(self.coco.ids)
        order = sorted(range(len(self)), key=lambda n: images[n]["width"] / images[n]["height"])
        return [order[start : start + batch] for start in range(0, len(order), batch)]


def _backbone(weights: Path, **options: Any) -> Any:
    """As torchvision builds it from pretrained weights: frozen norms, and three stages trained."""
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, **options)
    backbone.body.load_state_dict(torch.load(weights), strict=False)
    return backbone


def retinanet(weights: Path, annotations: Path, batch: int, sizes: Any, tricks: Tricks) -> None:
    dataset = Boxes(annotations, tricks)
    model = retinanet_resnet50_fpn_v2(num_classes=len(dataset.labels), **sizes)
    top = LastLevelP6P7(2048, 256)
    model.backbone = _backbone(weights, returned_layers=[2, 3, 4], extra_blocks=top)
    optimizer = torch.optim.AdamW(_trained(tricks.place(model)), 1e-5, fused=tricks.fused)
    # With layout optimization, torch 2.11 specializes a graph to one pyramid level's strides. That
    # is the suspected cause of Inductor's stride assertion on an H100.
    for head in (model.head.classification_head, model.head.regression_head):
        head.conv = tricks.compiled(head.conv, any_size=True, optimize_layout=False)
    train_detector(model, optimizer, dataset, batch, tricks)


def faster_rcnn(weights: Path, annotations: Path, batch: int, sizes: Any, tricks: Tricks) -> None:
    dataset = Boxes(annotations, tricks, first_label=1)
    model = tricks.place(FasterRCNN(_backbone(weights), 1 + len(dataset.labels), **sizes))
    optimizer = torch.optim.SGD(_trained(model), 1e-5, 0.9, weight_decay=1e-4, fused=tricks.fused)
    if tricks.compile:  # Or the pyramid would be compiled again for odd and even sizes.
        top = model.backbone.fpn.extra_blocks
        top.forward = torch.compiler.disable(top.forward)
    model.rpn.head = tricks.compiled(model.rpn.head, any_size=True)
    train_detector(model, optimizer, dataset, batch, tricks)


def train_detector(
    model: Any, optimizer: torch.optim.Optimizer, dataset: Boxes, batch: int, tricks: Tricks
) -> None:
    """The parts that wait for the device stay eager, which also rules out CUDA graphs."""
    body, sides = model.backbone.body, model.transform.min_size
    for name in (name for name in list(body) if name.startswith("layer")):
        body[name] = tricks.compiled(body[name], any_size=True)
    model.backbone.fpn = tricks.compiled(model.backbone.fpn, any_size=True)
    epoch = dataset.by_aspect_ratio(batch) if tricks.practised else _shuffled(len(dataset), batch)

    # cuDNN plans anew for each shape. A long run has met them all, so the warm-up must too.
    for step, samples in enumerate(_batches(dataset, lambda: epoch, tricks, collate_fn=list)):
        if not tricks.practised:
            torch.default_generator.manual_seed(step % len(epoch))
        elif step < len(sides) * len(epoch):
            model.transform.min_size = (sides[step // len(epoch)],)
        else:  # The scale that detvis draws at this step, so that the work is equal.
            draw = Draw(0, 0, 0, *divmod(tricks.first_step + step, len(epoch)), 0)
            model.transform.min_size = (sides[draw.batch_rng().integers(len(sides))],)
        images = [tricks.send(image) for image, _ in samples]
        images = [image / 255 for image in images] if tricks.practised else images
        targets = [{k: tricks.send(v) for k, v in target.items()} for _, target in samples]
        with tricks.autocast():
            losses = model(images, targets)
        _descend(optimizer, torch.stack([loss.float() for loss in losses.values()]).sum(), tricks)


def classifier(weights: Path, folder: Path, batch: int, tricks: Tricks) -> None:
    torch.backends.cudnn.benchmark = tricks.practised
    steps = [v2.RandomResizedCrop(224, (0.35, 1)), v2.RandomHorizontalFlip()]
    steps += tricks.to_tensor(v2.Normalize(IMAGENET_MEAN, IMAGENET_STD))
    dataset = ImageFolder(folder, v2.Compose(steps))
    mean, std = 255 * torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=DEVICE)[..., None, None]
    model: Any = timm.create_model("mobilenetv2_100", checkpoint_path=str(weights))
    model.reset_classifier(len(dataset.classes))
    for layer in tricks.place(model).modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval().requires_grad_(False)
    optimizer = torch.optim.AdamW(_trained(model), 1e-5, fused=tricks.fused)

    @tricks.compiled
    def loss_of(images: Tensor, labels: Tensor) -> Tensor:
        images = (images - mean) / std if tricks.practised else images
        with tricks.autocast():
            return F.cross_entropy(model(images), labels, label_smoothing=0.1)

    for images, labels in _batches(dataset, lambda: _shuffled(len(dataset), batch), tricks):
        _descend(optimizer, loss_of(tricks.place(images), tricks.send(labels)), tricks, clip=5)


class Unpaired(Dataset[Any]):
    def __init__(self, folder: Path, size: int, tricks: Tricks) -> None:
        self.A, self.B = (sorted((folder / name).iterdir()) for name in ("trainA", "trainB"))
        crop = [v2.Resize(int(size * 1.12), v2.InterpolationMode.BICUBIC), v2.RandomCrop(size)]
        to_tensor = tricks.to_tensor(v2.Normalize([0.5] * 3, [0.5] * 3))
        self.transform = v2.Compose([*crop, v2.RandomHorizontalFlip(), *to_tensor])

    def __len__(self) -> int:
        return len(self.A)

    def __getitem__(self, index: int) -> Any:
        paths = (self.A[index], random.choice(self.B))
        return [self.transform(Image.open(path).convert("RGB")) for path in paths]


def cyclegan(folder: Path, size: int, batch: int, tricks: Tricks) -> None:
    torch.backends.cudnn.benchmark = tricks.practised
    dataset = Unpaired(folder, size, tricks)
    networks = (generator.build(), generator.build(), discriminator(), discriminator())
    G_AB, G_BA, D_A, D_B = map(tricks.place, networks)
    model = StockCycleGAN(G_AB, G_BA, D_A, D_B, tricks.autocast, tricks.compiled, tricks.fused)
    pools: dict[str, list[Tensor]] = {"A": [], "B": []}

    def replay(domain: str, images: Tensor) -> Tensor:
        pool, chosen = pools[domain], []
        for image in images.clone():  # A CUDA graph writes over its outputs.
            if len(pool) < 50:
                pool.append(image)
            elif (place := random.randrange(100)) < 50:
                image, pool[place] = pool[place], image
            chosen.append(image)
        return torch.stack(chosen)

    for pair in _batches(dataset, lambda: _shuffled(len(dataset), batch), tricks):
        real_A, real_B = (
            tricks.place(image) / 127.5 - 1 if tricks.practised else tricks.place(image)
            for image in pair
        )
        losses = model.step(real_A, real_B, replay)
        for loss in () if tricks.practised else losses.values():
            loss.item()
