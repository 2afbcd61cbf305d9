"""Fine-tuning a transformer."""

from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from steepest import schedules
from steepest.groups import param_groups
from steepest.optim.adams import AdamW
from steepest.settings.parsing import takes_text


@takes_text
def bert_optimizer(
    model: nn.Module,
    lr: float,
    total_steps: int,
    warmup_steps: int | None = None,
    layer_decay: float = 0.95,
    weight_decay: float = 0.01,
    max_grad_norm: float | None = 1.0,
    eps: float = 1e-6,
    **options: Any,
) -> tuple[AdamW, LambdaLR]:
    """AdamW and its schedule, as `Trainer(optimizers=...)` takes them. Step the scheduler after each step.

    Args:
        model: Its trainable parameters are grouped by `steepest.param_groups`.
        lr: The peak learning rate of whatever follows the model's blocks.
        total_steps: The learning rate falls in a line, to 0 at this step.
        warmup_steps: The learning rate rises in a line until this step. `None`: a tenth of `total_steps`.
        layer_decay: Each block's learning rate over that of the block above it.
        weight_decay: For all but biases, norms and learned positions.
        max_grad_norm: Clip by the norm of all gradients, inside the step.
        eps: Adam's.
        **options: Further keywords of `steepest.AdamW`.
    """
    schedule = schedules.warmup_linear(total_steps // 10 if warmup_steps is None else warmup_steps, total_steps)
    groups = param_groups(model, lr, weight_decay, layer_decay)
    optimizer = AdamW(groups, lr=lr, eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm, **options)
    return optimizer, LambdaLR(optimizer, schedule)
