"""The modern optimizers as their papers state them, in float64. Each yields the weights after every gradient."""

import functools
import math

import torch


def lion(w, grads, lr, betas=(0.9, 0.99), weight_decay=0.0):
    m = 0
    for g in grads:
        w = w - lr * (torch.sign(betas[0] * m + (1 - betas[0]) * g) + weight_decay * w)
        m = betas[1] * m + (1 - betas[1]) * g
        yield w


def sparse_adam(w, grads, lr, betas=(0.9, 0.999), eps=1e-8, maximize=False):
    """The cheaper order of operations that Kingma and Ba give at the end of their section 2."""
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = betas[0] * m + (1 - betas[0]) * (-g if maximize else g), betas[1] * v + (1 - betas[1]) * g**2
        w = w - lr * math.sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t) * m / (v.sqrt() + eps)
        yield w


def ademamix(
    w, grads, lr, betas=(0.9, 0.999, 0.9999), alpha=2.0, beta3_warmup=1, alpha_warmup=1, eps=1e-8, weight_decay=0.0
):
    (b1, b2, final), m1, m2, v = betas, 0, 0, 0
    for t, g in enumerate(grads, 1):
        done = min(t / beta3_warmup, 1)
        b3 = math.exp(math.log(b1) * math.log(final) / ((1 - done) * math.log(final) + done * math.log(b1)))
        m1, m2, v = b1 * m1 + (1 - b1) * g, b3 * m2 + (1 - b3) * g, b2 * v + (1 - b2) * g**2
        mixture = m1 / (1 - b1**t) + min(t * alpha / alpha_warmup, alpha) * m2
        w = w - lr * (mixture / ((v / (1 - b2**t)).sqrt() + eps) + weight_decay * w)
        yield w


def schedule_free(
    w, grads, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, warmup_steps=1, r=0, weight_lr_power=2, average=False
):
    x, z, v, total = w, w, 0, 0
    for t, g in enumerate(grads, 1):
        y = (1 - betas[0]) * z + betas[0] * x
        v = betas[1] * v + (1 - betas[1]) * g**2
        rate = lr * min(1, t / warmup_steps)
        z = z - rate * g / ((v / (1 - betas[1] ** t)).sqrt() + eps) - rate * weight_decay * y
        weight = t**r * rate**weight_lr_power
        total += weight
        x = (1 - weight / total) * x + weight / total * z
        yield x if average else (1 - betas[0]) * z + betas[0] * x


def _adam(grads, betas, eps):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
        yield m / (1 - betas[0] ** t) / ((v / (1 - betas[1] ** t)).sqrt() + eps)


def adamw(w, grads, lr, betas, eps, weight_decay):
    for ratio in _adam(grads, betas, eps):
        w = w - lr * (ratio + weight_decay * w)
        yield w


def lamb(w, grads, lr, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01):
    for ratio in _adam(grads, betas, eps):
        update = ratio + weight_decay * w
        w = w - lr * w.norm() / update.norm() * update
        yield w


def lars(
    w, grads, lr, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False, trust_coeff=1e-3, eps=1e-8,
    trust_clip=False, always_adapt=False,
):  # fmt: skip
    """With the rate applied after the momentum, as in torch's SGD; and LARC's clipping."""
    v = None
    for g in grads:
        local = trust_coeff * w.norm() / (g.norm() + weight_decay * w.norm() + eps)
        local = min(local / lr, 1) if trust_clip else local
        g = (local if weight_decay or always_adapt else 1) * (g + weight_decay * w)
        v = g if v is None else momentum * v + (1 - dampening) * g
        w = w - lr * (g + momentum * v if nesterov else v)
        yield w


def prodigy(
    w, grads, lr, betas=(0.9, 0.999), beta3=None, eps=1e-8, weight_decay=0.0, decouple=True,
    use_bias_correction=False, safeguard_warmup=False, d0=1e-6, d_coef=1.0, growth_rate=math.inf,
):  # fmt: skip
    """`w` is all the weights. The epsilon is scaled by the new `d`, as in the authors' package."""
    (b1, b2), b3, w0, m, v, r, s, d, d_max = betas, beta3 or betas[1] ** 0.5, w, 0, 0, 0, 0, d0, d0
    for k, g in enumerate(grads, 1):
        gamma = lr * (math.sqrt(1 - b2**k) / (1 - b1**k) if use_bias_correction else 1)
        g = g if decouple else g + weight_decay * w
        m, v = b1 * m + (1 - b1) * d * g, b2 * v + (1 - b2) * d**2 * g**2
        r = b3 * r + gamma * d**2 * (g * (w0 - w)).sum()
        s = b3 * s + (1 if safeguard_warmup else gamma) * d**2 * g
        d_max = max(d_max, d_coef * r / s.abs().sum())
        new_d = d_max if d == d0 else min(d_max, growth_rate * d)
        w = w - gamma * d * ((m if b1 else new_d * g) / (v.sqrt() + new_d * eps) + decouple * weight_decay * w)
        d = new_d
        yield w


def adafactor(w, grads, lr, beta2_decay=-0.8, eps=(0, 1e-3), d=1.0, weight_decay=0.0, maximize=False):
    """Without the first epsilon, which torch applies as a floor that no gradient here comes near."""
    rows = columns = v = 0
    for t, g in enumerate(grads, 1):
        beta = 1 - t**beta2_decay
        if g.ndim > 1:
            rows = beta * rows + (1 - beta) * (g**2).sum(-1, keepdim=True)
            columns = beta * columns + (1 - beta) * (g**2).sum(-2, keepdim=True)
            v = rows @ columns / rows.sum(-2, keepdim=True)
        else:
            v = beta * v + (1 - beta) * g**2
        update = (-g if maximize else g) / v.sqrt()
        size = max(eps[1], w.square().mean().sqrt()) * min(lr, t**-0.5)
        w = w - lr * weight_decay * w - size * update / max(1, update.square().mean().sqrt() / d)
        yield w


JORDAN = (3.4445, -4.775, 2.0315)
POLAR_EXPRESS = [
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
]


def newton_schulz(matrix, ns_steps=5, ns_coefficients=JORDAN):
    """The iteration is an odd polynomial of the matrix, so here it is applied to the singular values."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm()
    if ns_coefficients == "polar_express":
        s = s / 1.01
        for step in range(ns_steps):
            (a, b, c), s = (POLAR_EXPRESS[step], s / 1.01) if step < 7 else ((1.875, -1.25, 0.375), s)
            s = a * s + b * s**3 + c * s**5
        return u * s @ vh
    for a, b, c in ns_coefficients if isinstance(ns_coefficients, list) else [ns_coefficients] * ns_steps:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh


def muon(w, grads, lr, weight_decay=0.1, momentum=0.95, nesterov=True, adjust_lr_fn=None, beta2=None, **iteration):
    """With `beta2` it is NorMuon: as in its paper under `match_rms_adamw`, and otherwise as in its authors' code."""
    buffer, v, (rows, columns), is_matched = 0, 0, w.flatten(1).shape, adjust_lr_fn == "match_rms_adamw"
    for g in grads:
        buffer = momentum * buffer + g
        update = newton_schulz((g + momentum * buffer if nesterov else buffer).flatten(1), **iteration)
        update = update * (0.2 * max(rows, columns) ** 0.5 if is_matched else max(1, rows / columns) ** 0.5)
        if beta2 is not None:
            v = beta2 * v + (1 - beta2) * (update**2).mean(1, keepdim=True)
            length = 0.2 * (rows * columns) ** 0.5 if is_matched else update.norm()
            update = update / (v.sqrt() + 1e-10)
            update = update * length / (update.norm() + 1e-10)
        w = w - lr * (update.view_as(w) + weight_decay * w)
        yield w


normuon = functools.partial(muon, beta2=0.95)


def soap(
    w,
    grads,
    lr,
    betas=(0.95, 0.95),
    shampoo_beta=None,
    eps=1e-8,
    weight_decay=0.01,
    precondition_frequency=10,
    max_precond_dim=10_000,
    merge_dims=True,
):
    """As in the authors' code, the first gradient only gives the basis, which is sorted before it is renewed."""
    shape = w.flatten(1).shape if merge_dims and w.ndim > 1 else w.shape
    sides = [side for side, length in enumerate(shape) if length <= max_precond_dim and w.ndim > 1]
    if not sides:
        yield from adamw(w, grads, lr, betas, eps, weight_decay)
        return

    def outer(g, side):
        others = [dim for dim in range(g.ndim) if dim != side]
        return torch.tensordot(g, g, (others, others))

    def rotated(x, back=False):
        for side in sides:
            x = torch.tensordot(x, q[side], ([side], [int(back)])).movedim(-1, side)
        return x

    (b1, b2), beta = betas, shampoo_beta or betas[1]
    first, *grads = (g.reshape(shape) for g in grads)
    factors = {side: (1 - beta) * outer(first, side) for side in sides}
    q = {side: torch.linalg.svd(factors[side]).U for side in sides}
    m = v = 0
    yield w
    for t, g in enumerate(grads, 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * rotated(g) ** 2
        update = rotated(rotated(m) / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + eps), back=True)
        w = w - lr * (update.reshape(w.shape) + weight_decay * w)
        factors = {side: beta * factors[side] + (1 - beta) * outer(g, side) for side in sides}
        for side in sides if t % precondition_frequency == 0 else ():
            order = (q[side].T @ factors[side] @ q[side]).diag().argsort(descending=True)
            q[side], v = torch.linalg.qr(factors[side] @ q[side][:, order]).Q, v.index_select(side, order)
        yield w


def came(w, grads, lr, eps=(1e-30, 1e-16), clip_threshold=1.0, betas=(0.9, 0.999, 0.9999), weight_decay=0.0):
    """Algorithm 2 of Luo et al. A vector has Adafactor's step with momentum, as in their code."""

    def rank_one(squares):
        rows, columns = squares.sum(-1, keepdim=True), squares.sum(-2, keepdim=True)
        return rows * columns / rows.sum(-2, keepdim=True)

    m = v = s = torch.zeros_like(w)  # sums are linear, so the factors' averages are those of the whole average
    for g in grads:
        v = betas[1] * v + (1 - betas[1]) * (g**2 + eps[0])
        u = g / (rank_one(v) if w.ndim > 1 else v).sqrt()
        u = u / (u.square().mean().sqrt() / clip_threshold).clamp(min=1)
        m = betas[0] * m + (1 - betas[0]) * u
        s = betas[2] * s + (1 - betas[2]) * ((u - m) ** 2 + eps[1])
        w = w - lr * (weight_decay * w + (m / rank_one(s).sqrt() if w.ndim > 1 else m))
        yield w


def adopt(
    w, grads, lr, betas=(0.9, 0.9999), eps=1e-6, clip_exp=0.333, weight_decay=0.0, decoupled=False, maximize=False
):
    """Algorithm 2 of Taniguchi et al."""
    m = 0
    for t, g in enumerate(grads):
        g = (-g if maximize else g) + (0 if decoupled else weight_decay * w)
        if t == 0:
            v = g**2
        else:
            limit = math.inf if clip_exp is None else t**clip_exp
            m = betas[0] * m + (1 - betas[0]) * (g / v.sqrt().clamp(min=eps)).clamp(-limit, limit)
            w = w - lr * (m + decoupled * weight_decay * w)
            v = betas[1] * v + (1 - betas[1]) * g**2
        yield w


def stable_adamw(w, grads, lr, betas=(0.9, 0.99), eps=1e-6, weight_decay=1e-2):
    """Algorithm 2 of Wortsman et al."""
    m = v = 0
    for t, g in enumerate(grads, 1):
        beta1, beta2 = (beta * (1 - beta ** (t - 1)) / (1 - beta**t) for beta in betas)
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        rate = lr / (g**2 / v.clamp(min=eps**2)).mean().sqrt().clamp(min=1)
        w = w - rate * (weight_decay * w + m / (v.sqrt() + eps))
        yield w
