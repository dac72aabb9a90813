"""A torchvision ResNet with augmentation, on FOLDER/train/CLASS and FOLDER/val/CLASS.

ballast run --workers 1:8 -- python examples/resnet.py FOLDER
"""

import argparse

import torch
import torch.nn.functional as F
from torchvision import datasets, models
from torchvision.transforms import v2

import ballast

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--model", default="resnet50")
parser.add_argument("--size", type=int, default=224)
args = parser.parse_args()

to_tensor = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]
augment = [v2.RandomResizedCrop(args.size), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]
centre = [v2.Resize(args.size * 8 // 7), v2.CenterCrop(args.size)]
train = datasets.ImageFolder(f"{args.folder}/train", v2.Compose(augment + to_tensor))
val = datasets.ImageFolder(f"{args.folder}/val", v2.Compose(centre + to_tensor))


def loss(model: torch.nn.Module, batch: list[torch.Tensor]) -> ballast.Loss:
    images, labels = batch
    logits = model(images)
    total = F.cross_entropy(logits, labels, label_smoothing=0.1, reduction="sum")
    return ballast.Loss(total, metrics={"accuracy": (logits.argmax(1) == labels).sum()})


ballast.fit(
    model=lambda: models.get_model(args.model, num_classes=len(train.classes)),
    data=train,
    eval_data=val,
    loss=loss,
    optimizer=lambda model: torch.optim.SGD(
        model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4
    ),
    schedule={"kind": "cosine", "warmup_steps": 500},
    global_batch=256,
    epochs=90,
    eval_every_epochs=1,
)
