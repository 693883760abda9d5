"""Inputs and weights that the detectors are compared with torchvision on."""

import torch
from torch import nn

import data

CLASSES = 5
# The last is crowded past what the matcher takes at once, and the second has no objects.
SIZES_AND_BOXES = [((160, 224), 3), ((160, 170), 0), ((160, 200), 40)]


def random_boxes(count, height, width):
    corner = torch.rand(count, 2) * torch.tensor([width, height]) * 0.6
    return torch.cat([corner, corner + 2 + torch.rand(count, 2) * 60], 1)


def batch_both_ways(sizes_and_boxes, canvas):
    samples = [
        data.DetectionSample(
            "",
            0,
            torch.randint(256, (*size, 3), dtype=torch.uint8),
            canvas,
            random_boxes(count, *size),
            torch.randint(CLASSES, (count,)),
        )
        for size, count in sizes_and_boxes
    ]
    images = [sample.image.permute(2, 0, 1) / 255 for sample in samples]
    targets = [{"boxes": sample.boxes, "labels": sample.labels} for sample in samples]
    return data.DetectionSet.collate(samples), images, targets


def like_trained(stock, norm):
    for name, layer in stock.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(std=0.1)
            layer.running_var.uniform_(0.5, 2)
            # Damped branches, as in a trained ResNet. Without them rounding grows at every block.
            nn.init.uniform_(layer.weight, *((0.05, 0.2) if name.endswith("bn3") else (0.5, 1.5)))
            nn.init.normal_(layer.bias, std=0.1)
            layer.train(norm == "batch")


def differing(network, other):
    theirs = other.state_dict()
    return {name for name, value in network.state_dict().items() if not value.equal(theirs[name])}
