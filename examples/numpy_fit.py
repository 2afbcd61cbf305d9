"""Fits a small network to two spirals, in NumPy alone.

The whole model is one flat buffer, and its layers are views into it, so a step is one pass of one kernel.
"""

import math

import numpy as np

import steepest
from steepest import functional, rules

SHAPES = [(2, 32), (32,), (32,), ()]
SIZES = [math.prod(shape) for shape in SHAPES]
rng = np.random.default_rng(0)


def spirals(count):
    labels = rng.integers(2, size=count)
    radius = rng.uniform(0.3, 2, size=count)
    angle = 3 * radius + np.pi * labels + rng.normal(0, 0.2, size=count)
    return radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1), labels


def layers(buffer):
    parts = np.split(buffer, np.cumsum(SIZES)[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, SHAPES, strict=True)]


weights, grads = np.empty(sum(SIZES)), np.empty(sum(SIZES))
w1, b1, w2, b2 = layers(weights)
dw1, db1, dw2, db2 = layers(grads)
steepest.init_normal_(weights, seed=0, std=0.5)


def forward(x):
    hidden = np.tanh(x @ w1 + b1)
    return hidden, hidden @ w2 + b2


x, y = spirals(400)
rule = rules.AdamW(lr=0.05)
state = functional.init(rule, weights)
for step in range(501):
    hidden, logits = forward(x)
    dlogits = (0.5 + 0.5 * np.tanh(logits / 2) - y) / len(y)  # of the mean logistic loss
    dhidden = np.outer(dlogits, w2) * (1 - hidden**2)
    dw1[...], db1[...], dw2[...], db2[...] = x.T @ dhidden, dhidden.sum(0), hidden.T @ dlogits, dlogits.sum()
    functional.update_(rule, weights, grads, state, max_grad_norm=1.0)
    if step % 100 == 0:
        print(f"step {step:3}: loss {np.mean(np.logaddexp(0, logits) - y * logits):.4f}")

new_x, new_y = spirals(1000)
accuracy = np.mean((forward(new_x)[1] > 0) == new_y)
print(f"accuracy on new points: {accuracy:.1%}")
