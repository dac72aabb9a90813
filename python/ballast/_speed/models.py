"""ResNet-50 and GPT-2 small. Each takes its targets too, so that its loss is compiled with it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_convolution(inputs, width, 1),
            nn.ReLU(True),
            *_convolution(width, width, 3, stride),
            nn.ReLU(True),
            *_convolution(width, 4 * width, 1),
        )
        projection = _convolution(inputs, 4 * width, 1, stride) if inputs != 4 * width else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.branch(x)
        return y.add_(self.shortcut(x)).relu_()


class ResNet50(nn.Module):
    def __init__(self, width: int = 64, side: int = 224) -> None:
        super().__init__()
        self.side = side
        layers = [*_convolution(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
        channels = width
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
                channels = 4 * width << stage
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
        self.layers = nn.Sequential(*layers)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(images), labels)

    def make_batch(self, size: int) -> list[Tensor]:
        images = torch.randn(size, 3, self.side, self.side)
        return [images.contiguous(memory_format=torch.channels_last), torch.randint(1000, (size,))]

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9, fused=True)


class Block(nn.Module):
    HEAD_WIDTH = 64

    def __init__(self, width: int) -> None:
        super().__init__()
        self.split = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.split(x).chunk(3, -1)
        q, k, v = (each.unflatten(-1, (-1, self.HEAD_WIDTH)).transpose(1, 2) for each in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        mixed: Tensor = self.mlp(x)
        return x + mixed


class Gpt2(nn.Module):
    """The vocabulary is padded to a multiple of 64, as is usual, and there is no dropout."""

    def __init__(
        self, width: int = 768, depth: int = 12, length: int = 1024, words: int = 50304
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(words, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.places = nn.Parameter(0.01 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)), nn.LayerNorm(width))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(self.blocks(self.tokens(tokens) + self.places), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def make_batch(self, size: int) -> list[Tensor]:
        text = torch.randint(self.tokens.num_embeddings, (size, len(self.places) + 1))
        return [text[:, :-1].contiguous(), text[:, 1:].contiguous()]

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


def make_model(name: str, small: bool) -> ResNet50 | Gpt2:
    if name == "resnet50":
        return ResNet50(width=8, side=64) if small else ResNet50()
    return Gpt2(width=128, depth=2, length=64, words=1024) if small else Gpt2()
