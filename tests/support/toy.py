"""Small models with known ground-truth explanations."""

import torch
from torch import nn

LABELS = ["warm", "cold", "neither"]
PREPROCESSING = {"size": 64, "mode": "squash", "mean": [0, 0, 0], "std": [1, 1, 1]}
# Head weights, with shape (class, RGB channel).
PLANTED = [[40.0, 20.0, -20.0], [-30.0, 0.0, 50.0], [0.0, 0.0, 0.0]]


class Planted(nn.Module):
    """Channels 0 to 2 respond to pure red, green and blue; the others to the gray background."""

    def __init__(self, outputs=3):
        super().__init__()
        torch.manual_seed(0)
        color_conv, identity_conv = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.features = nn.Sequential(
            color_conv, nn.ReLU(), nn.AvgPool2d(4), identity_conv, nn.ReLU(True)
        )
        self.head = nn.Linear(8, outputs)
        with torch.no_grad():
            color_conv.weight[:3], color_conv.bias[:3] = 0, 0
            color_conv.weight[:3, :, 1, 1] = 2 * torch.eye(3) - 1
            color_conv.weight[3:] *= 0.3
            identity_conv.weight[:], identity_conv.bias[:] = torch.eye(8)[..., None, None], 0
            self.head.weight[:] = 0
            self.head.weight[:, :3] = torch.tensor(PLANTED)[:outputs]

    def forward(self, images):
        return self.head(self.features(images).mean((2, 3)))


class Doubled(Planted):
    """Has the same state dict as `Planted`, but returns different logits."""

    def forward(self, images):
        return 2 * super().forward(images) + 1


class Deep(Planted):
    """Has a nonlinear head with dropout, after an in-place ReLU."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(), nn.Linear(16, 3))


def transform(image):
    from torchvision.transforms.functional import resize, to_tensor

    return to_tensor(resize(image, [64, 64]))


def mirrored_transform(image):
    return 1 - transform(image)


class Staged(Planted):
    """Has a coarse final feature map, so localization also uses an earlier stage.

    The stored fixtures contain weights for this model: do not change its layers.
    """

    def __init__(self):
        super().__init__()
        self.last = nn.Sequential(nn.AvgPool2d(2), nn.ReLU())

    def forward(self, images):
        return self.head(self.last(self.features(images)).mean((2, 3)))


class Biased(Planted):
    """Tells warm from cold by red and blue, but a green patch outweighs both."""

    def __init__(self):
        super().__init__()
        with torch.no_grad():
            self.head.weight[:, :3] = torch.tensor([[20.0, 90, 0], [0, 0, 20], [0, 0, 0]])
