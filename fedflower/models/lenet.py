"""The `cnn` model."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

_UNPADDED_FROM = 28
_LARGEST_MAP = 5


class LeNet(nn.Module):
    """LeNet-5 with ReLU and max pooling. Small images are padded, and large maps are averaged down to 5x5."""

    def __init__(self, num_classes: int, image_size: int = 32) -> None:
        super().__init__()
        padding = 0 if image_size >= _UNPADDED_FROM else 2
        side = ((image_size + 2 * padding - 4) // 2 + 2 * padding - 4) // 2
        self.conv1 = nn.Conv2d(3, 6, 5, padding=padding)
        self.conv2 = nn.Conv2d(6, 16, 5, padding=padding)
        self.shrink = nn.AdaptiveAvgPool2d(_LARGEST_MAP) if side > _LARGEST_MAP else nn.Identity()
        self.fc1 = nn.Linear(16 * max(1, min(side, _LARGEST_MAP)) ** 2, 120)
        self.fc2 = nn.Linear(120, 84)
        self.head = nn.Linear(84, num_classes)
        # PyTorch's default shrinks the signal in each layer, and a few local steps per round take long to recover.
        for layer in (self.conv1, self.conv2, self.fc1, self.fc2):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        is_fast = self.training and images.stride(1) == 1  # channels last
        first, second = self._widened_convolutions() if is_fast else (self.conv1, self.conv2)
        # Pooling first gives the same result, and leaves ReLU a quarter of the work.
        maps = functional.max_pool2d(first(images), 2).relu()
        maps = functional.max_pool2d(second(maps), 2).relu()
        return self.head(self.fc2(self.fc1(self.shrink(maps).flatten(1)).relu()).relu())

    def _widened_convolutions(self) -> list[Callable[[Tensor], Tensor]]:
        """The convolutions with two channels of zeros between them, since eight floats fill a vector register."""
        assert self.conv1.bias is not None
        first = functional.pad(self.conv1.weight, (0, 0, 0, 0, 0, 0, 0, 2)), functional.pad(self.conv1.bias, (0, 2))
        second = functional.pad(self.conv2.weight, (0, 0, 0, 0, 0, 2)), self.conv2.bias
        return [partial(functional.conv2d, weight=w, bias=b, padding=self.conv1.padding) for w, b in (first, second)]
