"""Train the demo's transformer under FSDP2, save, and resume.

    torchrun --nproc-per-node 2 examples/fsdp.py --steps 50
    torchrun --nproc-per-node 3 examples/fsdp.py --steps 100    # goes on from step 50, on another number of ranks

It uses a GPU for each rank if there are enough, and otherwise the CPU.
"""

import argparse
import os
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import steepest
from steepest.cli import text
from steepest.cli.transformer import Transformer

CONTEXT = 32


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50, help="the step to stop at")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"), help="where to save and resume")
    parser.add_argument("--batch", type=int, default=24, help="windows in a step, over all ranks")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--depth", type=int, default=4)
    return parser.parse_args(argv)


def say(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


def state_of(model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments}


def resume(model, optimizer, folder):
    """Load the latest finished checkpoint, if there is one, and return its step. `.metadata` is written last."""
    step = max((int(path.parent.name.removeprefix("step-")) for path in folder.glob("step-*/.metadata")), default=0)
    if step:
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=folder / f"step-{step}")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        say(f"resumed from step {step}")
    return step


def train(args, device):
    rank, size = dist.get_rank(), dist.get_world_size()
    if args.batch % size:
        raise SystemExit(f"--batch {args.batch} does not divide among {size} ranks")
    corpus = text.Corpus.of(text.manual())
    torch.manual_seed(0)
    model = Transformer(len(corpus.alphabet), CONTEXT, args.width, args.depth).to(device)
    mesh = init_device_mesh(device.type, (size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    # After sharding, which replaces the parameters. The norm is that of the whole model.
    optimizer = steepest.AdamW(model, lr=5e-4, max_grad_norm=1.0)

    done = resume(model, optimizer, args.checkpoints)
    if done >= args.steps:
        say(f"nothing to do: pass --steps above {done}")
        return model
    batches = islice(text.batches(corpus.train, args.batch, CONTEXT, device), done, args.steps)
    for step, batch in enumerate(batches, done + 1):
        inputs, targets = (tensor.chunk(size)[rank] for tensor in batch)
        # Through the model's call, where FSDP gathers the weights.
        loss = torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == args.steps:
            mean = loss.detach() / size
            dist.all_reduce(mean)
            say(f"step {step}: loss {mean:.4f}, gradient norm {optimizer.last_step.grad_norm:.4f}")
    folder = args.checkpoints / f"step-{args.steps}"
    dcp.save(state_of(model, optimizer), checkpoint_id=folder)
    say(f"saved {folder}\n{optimizer.explain()}")
    return model


def main():
    args = parse()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("start this with torchrun: torchrun --nproc-per-node 2 examples/fsdp.py")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(args, device)
        dist.barrier()  # without it, gloo may abort at exit
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
