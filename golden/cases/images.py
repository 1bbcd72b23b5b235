"""One large image or volume, where no batch is left to divide, and two losses over wide broadcasts."""

import torch
import torch.nn.functional as F
from torch import nn

from golden.case import Workload, case


class Slide(nn.Module):
    """A classifier of pathology slides."""

    def __init__(self):
        super().__init__()
        first = nn.Conv2d(3, 32, 3), nn.SiLU(), nn.Conv2d(32, 32, 3), nn.SiLU(), nn.AvgPool2d(2)
        self.features, self.head = nn.Sequential(*first, nn.Conv2d(32, 32, 3), nn.SiLU()), nn.Linear(32, 4)

    def forward(self, image, label):
        return F.cross_entropy(self.head(self.features(image).mean((2, 3))), label)


@case(at_most=0.2, convolves=True, budget="10MiB")
def large_image(scale):
    return Workload(Slide(), (torch.randn(1, 3, 300 * scale, 260), torch.randint(4, (1,))))


class Scan(nn.Module):
    """One level of a 3D U-Net, with instance norms."""

    def __init__(self, width=16):
        super().__init__()

        def block(given, made, stride=1):
            norm = nn.InstanceNorm3d(made, affine=True)
            return nn.Sequential(nn.Conv3d(given, made, 3, stride, 1, bias=False), norm, nn.SiLU())

        self.first, self.down, self.last = block(1, width), block(width, width, 2), block(2 * width, width)
        self.up, self.head = nn.ConvTranspose3d(width, width, 2, 2), nn.Conv3d(width, 2, 1)

    def forward(self, volume, target):
        skip = self.first(volume)
        return F.mse_loss(self.head(self.last(torch.cat([self.up(self.down(skip)), skip], 1))), target)


@case(at_most=0.6, convolves=True, budget="26MiB")
def volume(scale):
    return Workload(Scan(), (torch.randn(1, 1, 40 * scale, 40, 40), torch.randn(1, 2, 40 * scale, 40, 40)))


class Rotations(nn.Module):
    """RotatE's scores against sampled tails. The real and imaginary parts are stacked, and then reduced."""

    def __init__(self):
        super().__init__()
        self.entities, self.phases = nn.Embedding(500, 64), nn.Embedding(20, 32)

    def forward(self, heads, relations, tails):
        (a, b), (c, d) = self.entities(heads)[:, None].chunk(2, 2), self.entities(tails).chunk(2, 2)
        phase = self.phases(relations)[:, None]
        parts = a * phase.cos() - b * phase.sin() - c, a * phase.sin() + b * phase.cos() - d
        return F.softplus(40 - torch.stack(parts).norm(dim=0).sum(2)).mean()


@case(at_most=0.15)
def complex_scores(scale):
    rows = 128 * scale
    return Workload(
        Rotations(), (torch.randint(500, (rows,)), torch.randint(20, (rows,)), torch.randint(500, (rows, 128)))
    )


class Transducer(nn.Module):
    """A joiner over every frame and label, and the forward algorithm, a frame at a time."""

    def __init__(self):
        super().__init__()
        self.frames, self.labels, self.out = nn.Linear(20, 32), nn.Embedding(800, 32), nn.Linear(32, 800)

    def forward(self, audio, text):
        joint = self.frames(audio)[:, :, None] + self.labels(F.pad(text, (1, 0)))[:, None]
        scores = self.out(joint.tanh()).log_softmax(-1)
        picks = text[:, None, :, None].expand(-1, audio.size(1), -1, 1)
        blank, emitted = scores[..., 0], F.pad(scores[:, :, :-1].gather(3, picks).squeeze(3).cumsum(2), (1, 0))
        paths = emitted[:, 0]
        for frame in range(1, audio.size(1)):
            paths = emitted[:, frame] + (paths + blank[:, frame - 1] - emitted[:, frame]).logcumsumexp(1)
        return -(paths[:, -1] + blank[:, -1, -1]).mean()


@case(at_most=0.2)
def transducer(scale):
    return Workload(Transducer(), (torch.randn(16 * scale, 6, 20), torch.randint(1, 800, (16 * scale, 23))))
