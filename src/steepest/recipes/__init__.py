"""The code around the optimizer for common jobs, each as one call."""

from steepest.recipes.bert import bert_optimizer
from steepest.recipes.gan import GANOptimizer
from steepest.recipes.meta import MetaOptimizer
from steepest.recipes.penalties import gradient_penalty, r1_penalty
from steepest.recipes.ppo import PPOOptimizer, gae
from steepest.recipes.pretraining import pretraining_optimizer

__all__ = [
    "GANOptimizer",
    "MetaOptimizer",
    "PPOOptimizer",
    "bert_optimizer",
    "gae",
    "gradient_penalty",
    "pretraining_optimizer",
    "r1_penalty",
]
