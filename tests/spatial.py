"""Small convolutional networks."""

import torch
import torch.nn.functional as F
from torch import nn

NORMS = {
    "none": lambda channels, rank: nn.Identity(),
    "group": lambda channels, rank: nn.GroupNorm(2, channels),
    "instance": lambda channels, rank: getattr(nn, f"InstanceNorm{rank}d")(channels, affine=True),
    "batch": lambda channels, rank: getattr(nn, f"BatchNorm{rank}d")(channels),
}


class Stripes(nn.Module):
    """Convolutions with no norm, and then a mean over the image."""

    def __init__(self, width=8, padding="reflect"):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, width, 3), nn.Conv2d(width, width, 3, padding=1, padding_mode=padding)
        self.third, self.head = nn.Conv2d(width, width, 3, padding=2, dilation=2), nn.Linear(width, 4)

    def forward(self, image, labels):
        features = F.max_pool2d(F.silu(self.second(F.silu(self.first(image)))), 2)
        return F.cross_entropy(self.head(F.silu(self.third(features)).mean((2, 3))), labels)


class UNet(nn.Module):
    """One level, with a skip, squeeze-and-excite and a loss for each pixel."""

    def __init__(self, rank=2, norm="group", width=8, upsampling="transposed", dropout=0.0):
        super().__init__()
        conv = getattr(nn, f"Conv{rank}d")

        def block(given, made, stride=1):
            return nn.Sequential(conv(given, made, 3, stride, 1, bias=False), NORMS[norm](made, rank), nn.SiLU())

        self.inner, self.down, self.out = block(2, width), block(width, width, 2), block(2 * width, width)
        self.gate, self.head, self.drop = conv(width, width, 1), conv(width, 3, 1), nn.Dropout(dropout)
        is_learned = upsampling == "transposed"
        transposed = getattr(nn, f"ConvTranspose{rank}d")
        self.up = transposed(width, width, 2, 2) if is_learned else nn.Upsample(scale_factor=2, mode=upsampling)

    def forward(self, image, labels):
        skip = self.inner(image)
        low = self.down(skip)
        low = low * self.gate(low.mean(tuple(range(2, low.dim())), keepdim=True)).sigmoid()
        return F.cross_entropy(self.head(self.drop(self.out(torch.cat([self.up(low), skip], 1)))), labels)


def segmented(*shape, batch=1):
    return torch.randn(batch, 2, *shape), torch.randint(3, (batch, *shape))


def classified(*shape):
    return torch.randn(1, 3, *shape), torch.randint(4, (1,))
