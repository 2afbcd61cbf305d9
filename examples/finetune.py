"""Fine-tune a Hugging Face encoder to classify the texts of a CSV file.

python examples/finetune.py train.csv --test test.csv --label-column category
"""

import argparse
import csv
import random
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

import steepest


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", type=Path, help="a UTF-8 file with a header, separated by commas, semicolons or tabs")
    parser.add_argument("--test", type=Path, help="another such file (default: hold out a tenth of the first)")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--lr", type=float, help="default: 5e-4, which suits the default model; try 5e-5 for BERT-base")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--max-length", type=int, default=128, help="longer texts are cut to this many tokens")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    others = parser.add_mutually_exclusive_group()
    others.add_argument("--prodigy", action="store_true", help="use Prodigy, which finds its own rate (--lr is then 1)")
    others.add_argument("--torch", action="store_true", help="use clip_grad_norm_ and torch's AdamW(fused=True)")
    parser.add_argument("--state-dtype", choices=["bfloat16", "int8", "int4"], help="for a smaller optimizer state")
    parser.add_argument("--grad-dtype", choices=["int8"], help="for smaller gradients")
    parser.add_argument("--micro-batches", type=int, default=1, help="parts of a batch, whose gradients are added up")
    parser.add_argument("--plot", type=Path, default="finetune.png")
    parser.add_argument("--save", type=Path, help="a folder for the encoder, its tokenizer and the head")
    args = parser.parse_args(argv)
    if args.lr is None:
        args.lr = 1.0 if args.prodigy else 5e-4
    if args.torch and (args.state_dtype or args.grad_dtype):
        parser.error("torch's AdamW has no --state-dtype or --grad-dtype")
    if min(args.epochs, args.batch_size, args.micro_batches, args.max_length) < 1:
        parser.error("--epochs, --batch-size, --micro-batches and --max-length must be 1 or more")
    return args


def find_column(path, header, column):
    """The index of the column of that name, or else of the only one that differs from it in letter case."""
    if column in header:
        return header.index(column)
    matches = [index for index, name in enumerate(header) if name.casefold() == column.casefold()]
    if len(matches) != 1:
        raise SystemExit(f"{path} has no column {column!r}; found {header}. See --text-column and --label-column")
    return matches[0]


def find_header(lines, columns):
    """The index of the first line that names both columns, and its separator. A title or notes may stand above it."""
    wanted, closest = {column.casefold() for column in columns}, (-1, 0, ",")
    for index, line in enumerate(lines):
        for separator in ",;\t|" if any(column in line.casefold() for column in wanted) else "":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if (found := len(wanted & {cell.strip().casefold() for cell in cells})) == len(wanted):
                return index, separator
            closest = max(closest, (found, -index, separator), key=lambda each: each[:2])
    return -closest[1], closest[2]  # whose cells the error then shows


def read_examples(path, text_column, label_column):
    """The file's (text, label) pairs."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = list(file)
        start, separator = find_header(lines, (text_column, label_column))
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        rows = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except (OSError, UnicodeError, csv.Error) as error:
        raise SystemExit(f"cannot read {path} as a UTF-8 table: {error}") from None
    if len(rows) < 2:
        raise SystemExit(f"{path} needs a header and at least one row")
    (_, header), *rows = rows
    text_index, label_index = (find_column(path, header, column) for column in (text_column, label_column))
    examples = []
    for line, row in rows:
        if len(row) != len(header):
            raise SystemExit(f"{path}, line {line}: {len(row)} fields, but the header has {len(header)}")
        text, label = row[text_index], row[label_index]
        if not (text and label):
            raise SystemExit(f"{path}, line {line}: {label_column if text else text_column!r} is empty")
        examples.append((text, label))
    return examples


def load_data(args):
    """The examples to train on, those to test on, and the names of their labels."""
    train = read_examples(args.train, args.text_column, args.label_column)
    labels = sorted({label for _, label in train})
    if len(labels) < 2:
        raise SystemExit(f"{args.train} has only the label {labels[0]!r}, so there is nothing to learn")
    if args.test is None:
        random.shuffle(train)
        held_out = max(1, len(train) // 10)
        return train[held_out:], train[:held_out], labels
    test = read_examples(args.test, args.text_column, args.label_column)
    if unseen := {label for _, label in test} - set(labels):
        raise SystemExit(f"{args.test} has labels that {args.train} lacks: {sorted(unseen)}")
    return train, test, labels


def make_batches(examples, labels, tokenizer, args):
    """Batches in random order, each of texts of about one length, so that little time goes into padding."""
    examples = random.sample(examples, len(examples))
    tokens = tokenizer([text for text, _ in examples], truncation=True, max_length=args.max_length)["input_ids"]
    targets = torch.tensor([labels.index(label) for _, label in examples])
    by_length = torch.tensor([len(ids) for ids in tokens]).argsort(stable=True)
    batches = [
        (tokenizer.pad({"input_ids": [tokens[row] for row in rows]}, return_tensors="pt"), targets[rows])
        for rows in by_length.split(args.batch_size)
    ]
    random.shuffle(batches)
    return [(inputs.to(args.device), targets.to(args.device)) for inputs, targets in batches]


class Classifier(nn.Module):
    """A linear layer on the mean of the encoder's token vectors."""

    def __init__(self, encoder, classes):
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, inputs):
        mask = inputs["attention_mask"].unsqueeze(-1)
        return self.head((self.encoder(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1))


def torch_optimizer(model, lr, total_steps):
    """What `bert_optimizer` does, on torch.optim."""
    groups = steepest.param_groups(model, lr, weight_decay=0.01, layer_decay=0.95)
    optimizer = torch.optim.AdamW(groups, eps=1e-6, fused=True)

    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    optimizer.register_step_pre_hook(clip)
    return optimizer, warm_up_and_decay(optimizer, total_steps)


def prodigy_optimizer(model, lr, total_steps, **options):
    """Prodigy has one rate for all layers."""
    optimizer = steepest.Prodigy(steepest.param_groups(model, lr, weight_decay=0.01), max_grad_norm=1.0, **options)
    return optimizer, warm_up_and_decay(optimizer, total_steps)


def warm_up_and_decay(optimizer, total_steps):
    schedule = steepest.schedules.warmup_linear(total_steps // 10, total_steps)
    return torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)


def accumulate(model, inputs, targets, parts):
    """The backward pass of a batch, in so many parts. Returns its loss."""
    total = 0
    for rows in torch.arange(len(targets)).chunk(parts):
        logits = model({name: values[rows] for name, values in inputs.items()})
        loss = nn.functional.cross_entropy(logits, targets[rows], reduction="sum") / len(targets)
        loss.backward()
        total += loss.item()
    return total


@torch.no_grad()
def evaluate(model, batches):
    model.eval()
    return torch.cat([model(inputs).argmax(1) == targets for inputs, targets in batches]).float().mean().item()


def plot(losses, accuracy, path):
    figure, axes = plt.subplots(figsize=(5, 3), layout="constrained")
    axes.plot(losses, linewidth=1)
    axes.set(xlabel="step", ylabel="training loss", title=f"Test accuracy {accuracy:.1%}")
    figure.savefig(path)
    plt.close(figure)


def main(argv=None):
    args = parse_arguments(argv)
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    train, test, labels = load_data(args)
    print(f"{len(train)} texts to train on, {len(test)} to test on, {len(labels)} labels")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = Classifier(AutoModel.from_pretrained(args.model, dtype=torch.float32), len(labels)).to(args.device)
    batches = [batch for _ in range(args.epochs) for batch in make_batches(train, labels, tokenizer, args)]
    make_optimizer = (
        torch_optimizer if args.torch else prodigy_optimizer if args.prodigy else steepest.recipes.bert_optimizer
    )
    options = {name: value for name in ("state_dtype", "grad_dtype") if (value := getattr(args, name))}
    optimizer, scheduler = make_optimizer(model, args.lr, total_steps=len(batches), **options)

    model.train()
    losses, start = [], time.perf_counter()
    for inputs, targets in (progress := tqdm(batches, unit="step")):
        loss = accumulate(model, inputs, targets, args.micro_batches)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    seconds = time.perf_counter() - start

    accuracy = evaluate(model, make_batches(test, labels, tokenizer, args))
    print(f"test accuracy {accuracy:.2%} after {len(batches)} steps in {seconds:.0f} s")
    if args.prodigy:
        print(f"Prodigy's estimate of the rate: {optimizer.param_groups[0]['d']:.2g}")
    if args.save:
        model.encoder.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
        torch.save({"labels": labels, "head": model.head.state_dict()}, args.save / "head.pt")
    plot(losses, accuracy, args.plot)
    return accuracy


if __name__ == "__main__":
    main()
