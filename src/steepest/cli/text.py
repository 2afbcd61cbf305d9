"""Text as training data, one token a character."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

from steepest.cli.errors import InputError

MIN_CHARACTERS, MAX_CHARACTERS = 1_000, 20_000_000
MAX_DISTINCT = 65_536  # each is a row of the model's embedding and of its output layer

Batch = tuple[torch.Tensor, torch.Tensor]
"""Windows of tokens, and the token that follows each."""


def manual() -> str:
    """Python's language reference: real text that every installation has."""
    return "\n".join(topics.values())


def read(path: Path) -> str:
    name = repr(str(path))
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text ({error.reason}): save it as UTF-8") from None
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{name} is too large: the limit is {MAX_CHARACTERS:,} characters")
    if not text.strip():
        raise InputError(f"{name} is empty")
    if len(text) < MIN_CHARACTERS:
        raise InputError(f"{name} is too short: {len(text):,} characters, and training needs {MIN_CHARACTERS:,}")
    if (distinct := len(set(text))) > MAX_DISTINCT:
        raise InputError(f"{name} has {distinct:,} distinct characters: the limit is {MAX_DISTINCT:,}")
    return text


@dataclass(frozen=True)
class Corpus:
    """A text's tokens, which index `alphabet`. Its last tenth is held out."""

    alphabet: str
    train: torch.Tensor
    held_out: torch.Tensor

    @staticmethod
    def of(text: str) -> "Corpus":
        codes = np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
        present = np.bincount(codes) > 0
        tokens = torch.from_numpy((present.cumsum(dtype=np.int64) - 1)[codes])
        split = len(tokens) - len(tokens) // 10
        return Corpus("".join(map(chr, np.flatnonzero(present))), tokens[:split], tokens[split:])


def batches(tokens: torch.Tensor, size: int, context: int, device: torch.device, seed: int = 0) -> Iterator[Batch]:
    """Random windows without end, the same for a `seed` on every device."""
    generator = torch.Generator().manual_seed(seed)
    windows = tokens.unfold(0, context + 1, 1)
    while True:
        chosen = windows[torch.randint(len(windows), (size,), generator=generator)].to(device)
        yield chosen[:, :-1], chosen[:, 1:]
