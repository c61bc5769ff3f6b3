"""AlexNet in its one-tower form: nearly all parameters lie in the last three layers."""

from __future__ import annotations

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
