import random

import pytest
import torch
import transformers

from examples import finetune

TOPICS = {"fruit": ["apple", "pear"], "animal": ["cat", "dog"], "tool": ["saw", "drill"]}
FILLERS = ["the", "a", "my", "old", "new"]
CSV = 'text,label\n"two\nlines, one text",a\nNA,007\ncafé,a\n'


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    """A tiny BERT with its tokenizer, and a file sorted by label in which one word of each text gives the label."""
    folder = tmp_path_factory.mktemp("finetune")
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS, *(w for topic in TOPICS.values() for w in topic)]
    (folder / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    rng = random.Random(0)
    rows = [
        f"{' '.join(rng.choices(FILLERS, k=rng.randrange(4)))} {rng.choice(topic)},{label}"
        for label, topic in TOPICS.items()
        for _ in range(200)
    ]
    (folder / "data.csv").write_text("\n".join(["text,label", *rows]))
    return [str(folder / "data.csv"), "--model", str(folder), "--lr", "0.02", "--batch-size", "16"]


@pytest.mark.parametrize(
    "flags", [[], ["--torch"], ["--prodigy", "--lr=1", "--epochs=3"]], ids=["steepest", "torch", "prodigy"]
)
def test_a_short_run_learns_and_saves(arguments, flags, tmp_path):
    assert finetune.main([*arguments, *flags, "--plot", str(tmp_path / "plot.png"), "--save", str(tmp_path)]) > 0.9
    assert (tmp_path / "plot.png").stat().st_size
    assert torch.load(tmp_path / "head.pt", weights_only=True)["labels"] == sorted(TOPICS)


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV,
        CSV.replace("\n", "\r\n"),
        "\n" + CSV.replace("NA", "\n,\n  \nNA") + ",\n\n",
        ';\ntext;label\n"two\nlines, one text";a\nNA;007\ncafé;a\n',
        '"text"\t"label"\n"two\nlines, one text"\ta\nNA\t007\ncafé\ta\n',
        CSV.replace("text,label", "TEXT, Label"),
        'The "text" and its label, 2024\nSee 5" disks;\n,\n' + CSV,
        'sep=;\ntext;label\n"two\nlines, one text";a\nNA;007\ncafé;a\n',
    ],
    ids=["plain", "byte-order mark", "crlf", "empty rows", "semicolons", "tabs", "letter case", "notes", "sep"],
)
def test_the_way_a_file_was_saved_changes_nothing(content, tmp_path):
    (tmp_path / "data.csv").write_bytes(content.encode())
    examples = finetune.read_examples(tmp_path / "data.csv", "text", "label")
    assert examples == [("two\nlines, one text", "a"), ("NA", "007"), ("café", "a")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text,category\nhi,a\n", r"no column 'label'; found \['text', 'category'\]"),
        (b"TEXT,Text,label\nhi,ho,a\n", "no column 'text'"),
        (b"My data\ntext;label\nhi;a\nho;\n", "line 4: 'label' is empty"),
        (b"My data\ntext;kind\nhi;a\n", r"no column 'label'; found \['text', 'kind'\]"),
        (b"text,label\nhi, you,a\n", "line 2: 3 fields, but the header has 2"),
        (b"text,label\nhi,a\nho,\n", "line 3: 'label' is empty"),
        (b'text,label\n"hi,a\nho,b\n', "cannot read"),
        (b"text,label\ncaf\xe9,a\n", "UTF-8"),
        (b"text,label\n", "at least one row"),
        (b"text,label\nhi,a\n", "only the label 'a'"),
        (b"text,label\nhi,a\nho,b\n", r"has labels that .* lacks: \['c'\]"),
    ],
)
def test_a_bad_file_is_explained(content, message, tmp_path):
    (tmp_path / "train.csv").write_bytes(content)
    (tmp_path / "test.csv").write_text("text,label\nhi,c\n")
    with pytest.raises(SystemExit, match=message):
        finetune.main([str(tmp_path / "train.csv"), "--test", str(tmp_path / "test.csv")])
