"""The code around the optimizer for common jobs, each as one call."""

from steepest.recipes._bert import bert_optimizer
from steepest.recipes._gan import GANOptimizer
from steepest.recipes._penalties import gradient_penalty, r1_penalty

__all__ = [
    "GANOptimizer",
    "bert_optimizer",
    "gradient_penalty",
    "r1_penalty",
]
