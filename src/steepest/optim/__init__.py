"""The `torch.optim.Optimizer` classes: groups, state, checkpoints and mixed precision."""
