"""The code around the optimizer for common jobs, each as one call."""

from steepest.recipes._bert import bert_optimizer
from steepest.recipes._gan import GANOptimizer
from steepest.recipes._meta import MetaOptimizer
from steepest.recipes._penalties import gradient_penalty, r1_penalty
from steepest.recipes._ppo import PPOOptimizer, gae

__all__ = [
    "GANOptimizer",
    "MetaOptimizer",
    "PPOOptimizer",
    "bert_optimizer",
    "gae",
    "gradient_penalty",
    "r1_penalty",
]
