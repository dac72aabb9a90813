import torch
from torch import nn

import ballast

x = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
ballast.fit(
    model=lambda: nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 1)
    ),
    data=torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True)),
    loss=lambda model, batch: nn.functional.mse_loss(model(batch[0]), batch[1]),
    optimizer=lambda model: torch.optim.AdamW(model.parameters()),
    global_batch=32,
    replicas=4,
    steps=20,
)
