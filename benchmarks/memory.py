"""Measures the memory of fine-tuning under Hugging Face's Trainer, beside bitsandbytes' and torchao's optimizers.

python benchmarks/memory.py    (the other libraries come with `pip install -e '.[benchmarks]'`)

The model has the proportions of Llama-3.2-1B, with a tied table, bfloat16 weights and gradient checkpointing. A batch
has 32 tokens. The figures count all that torch's allocator holds on the CPU, from before the model is built.
"""

import argparse
import gc
import importlib
import tempfile
from functools import partial
from itertools import accumulate

import torch
import transformers

from steepest.cli.tables import table
from steepest.integrations.transformers import attach

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 16032}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1}
TOKENS, MARK = 32, "before the step"
INT4, INT8 = {"state_dtype": torch.int4}, {"grad_dtype": torch.int8}
IN_BACKWARD = {"in_backward": True, "clip_by": "tensor"}


def peer(module, name, trainer):
    trainer.optimizer = getattr(importlib.import_module(module), name)(trainer.model.parameters(), lr=5e-5)


CONTENDERS = {
    "Trainer's AdamW": lambda _: None,
    "bitsandbytes, 8-bit": partial(peer, "bitsandbytes.optim", "AdamW8bit"),
    "torchao, 8-bit": partial(peer, "torchao.optim", "AdamW8bit"),
    "torchao, 4-bit": partial(peer, "torchao.optim", "AdamW4bit"),
    "int8 state": partial(attach, state_dtype=torch.int8),
    "int4 state": partial(attach, **INT4),
    "int4 state, int8 gradients": partial(attach, **INT4, **INT8),
    "int4 state, in backward": partial(attach, **INT4, **IN_BACKWARD),
    "int4 state, int8 gradients, in backward": partial(attach, **INT4, **INT8, **IN_BACKWARD),
}
"""What gives a trainer its optimizer."""


def llama(layers):
    config = transformers.LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **SIZES | HEADS)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def mark(*_, **__):
    with torch.autograd.profiler.record_function(MARK):
        pass


def train(give, layers, accumulation):
    """Two steps, since only the second begins with all its state."""
    data = [{"input_ids": row, "labels": row} for row in torch.randint(SIZES["vocab_size"], (2 * accumulation, TOKENS))]
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": accumulation, "max_steps": 2}
    settings |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(folder, gradient_checkpointing=True, max_grad_norm=1.0, **settings)
        trainer = transformers.Trainer(llama(layers), args, train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(callback := transformers.TrainerCallback())
        callback.on_pre_optimizer_step = mark
        give(trainer)
        trainer.train()


def held_and_peak(work):
    """The bytes at the last mark, and the most at any time."""
    gc.collect()  # or an earlier run's memory would be freed in this one
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() in ("[memory]", MARK)]
    events.sort(key=lambda event: event.start_ns())
    totals = list(accumulate(event.nbytes() for event in events))
    return [total for total, event in zip(totals, events, strict=True) if event.name() == MARK][-1], max(totals)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--accumulation", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--only", default="", help="a part of the names of the rows to measure")
    args = parser.parse_args()
    with torch.device("meta"):
        size = llama(args.layers).num_parameters()
    columns = [f"{figure}, accumulating {count}" for count in args.accumulation for figure in ("held", "peak")]
    rows = [[f"bytes for each of {size:,} parameters", *columns]]
    for name in [name for name in CONTENDERS if args.only in name]:
        try:
            train(CONTENDERS[name], 1, 1)  # torchao compiles here, with tensors of its own
        except Exception as error:  # a library may be missing, or lack a kernel or a compiler
            print(f"{name} cannot run: {type(error).__name__}: {error}")
            continue
        runs = [held_and_peak(partial(train, CONTENDERS[name], args.layers, count)) for count in args.accumulation]
        rows.append([name, *(f"{figure / size:.2f}" for run in runs for figure in run)])
    print(table(rows))


if __name__ == "__main__":
    main()
