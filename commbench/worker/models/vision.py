"""Image classifiers: bottleneck ResNets (He et al. 2015) and single-tower AlexNet."""

from collections.abc import Sequence

import torch
from torch import nn

from commbench.core.models import IMAGE_CLASSES

# Output channels, kernel, stride, padding, and whether pooling follows.
_CONVOLUTIONS = (
    (64, 11, 4, 2, True),
    (192, 5, 1, 2, True),
    (384, 3, 1, 1, False),
    (256, 3, 1, 1, False),
    (256, 3, 1, 1, True),
)


def _normed_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _normed_conv(inputs, width, 1),
            nn.ReLU(inplace=True),
            _normed_conv(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _normed_conv(width, 4 * width, 1),
        )
        same_shape = stride == 1 and inputs == 4 * width
        self.shortcut = nn.Identity() if same_shape else _normed_conv(inputs, 4 * width, 1, stride)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.branch(features) + self.shortcut(features))


def resnet(depths: Sequence[int]) -> nn.Module:
    layers = [_normed_conv(3, 64, 7, stride=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for stage, depth in enumerate(depths):
        width = 64 * 2**stage
        for block in range(depth):
            layers.append(Bottleneck(channels, width, stride=2 if stage and not block else 1))
            channels = 4 * width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, IMAGE_CLASSES)
    return nn.Sequential(*layers, *head)


def alexnet() -> nn.Module:
    layers: list[nn.Module] = []
    channels = 3
    for outputs, kernel, stride, padding, pooled in _CONVOLUTIONS:
        layers += [nn.Conv2d(channels, outputs, kernel, stride, padding), nn.ReLU(inplace=True)]
        if pooled:
            layers.append(nn.MaxPool2d(3, 2))
        channels = outputs
    layers.append(nn.Flatten())
    for inputs in (channels * 6 * 6, 4096):
        layers += [nn.Dropout(), nn.Linear(inputs, 4096), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(4096, IMAGE_CLASSES))
