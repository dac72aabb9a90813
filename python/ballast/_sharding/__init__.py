"""What torch.optim and torch.nn.utils need when a worker holds only some gradients and state."""
