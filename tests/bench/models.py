"""The benchmarks' models in Python. As a script, trains one through ballast.fit or a loop."""

import gzip
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, CONTEXT, WIDTH = 1024, 64, 128


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(True), nn.MaxPool2d(2)]


def cnn():
    head = [nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(True), nn.Dropout(0.25), nn.Linear(128, 10)]
    return nn.Sequential(*block(1, 32), *block(32, 64), *head).to(memory_format=torch.channels_last)


def mlp():
    hidden = [nn.Linear(784, 512), nn.ReLU(True), nn.Linear(512, 512), nn.ReLU(True)]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(512, 10))


def resnet18():
    import torchvision

    return torchvision.models.resnet18(num_classes=10).to(memory_format=torch.channels_last)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(4)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


MODELS = {"cnn": cnn, "mlp": mlp, "resnet18": resnet18, "lm": LanguageModel}


def tensors(name, folder=None):
    """The inputs and the targets. Only Fashion-MNIST is real."""
    random = torch.Generator().manual_seed(1)
    if name == "resnet18":
        return torch.rand(4096, 3, 32, 32, generator=random), torch.arange(4096) % 10
    if name == "lm":
        text = torch.randint(VOCABULARY, (4096, CONTEXT + 1), generator=random)
        return text[:, :-1], text[:, 1:]

    def read(file, header):
        data = bytearray(gzip.decompress((folder / f"train-{file}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8)[header:]

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def loss(model, batch):
    inputs, targets = batch
    logits = model(inputs / 255 if inputs.dtype == torch.uint8 else inputs)
    return functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)


def main(name, way="spec", folder="."):
    """The optimizer is the spec's, unless the way is "fit" or "loop"."""
    import ballast
    from ballast._speed.compiling import require_compiled

    def compiled_loss(model, batch):
        mean = loss(model, batch)
        require_compiled()
        return mean

    data = torch.utils.data.TensorDataset(*tensors(name, Path(folder)))
    if way == "compiled":
        ballast.fit(model=lambda: torch.compile(MODELS[name]()), data=data, loss=compiled_loss)
        return
    if way != "loop":
        ballast.fit(
            model=MODELS[name], data=data, loss=loss, optimizer=sgd if way == "fit" else None
        )
        return
    run = ballast.init()
    model = MODELS[name]()
    optimizer = sgd(model)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(data):
        step.backward(lambda batch: loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(*sys.argv[1:])
