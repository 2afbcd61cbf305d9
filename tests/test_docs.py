"""Runs the code blocks of the README and the docs, each page's in order."""

import ast
import os
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from steepest.cli.arguments import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
GPU, FILE = "# Needs a GPU", re.compile(r"# (\w+\.(?:py|yaml))")
SHORTER = {  # what is added to a command, so that it ends soon
    "examples/finetune.py": "--model encoder",
    "examples/gan.py": "--steps 2",
    "examples/maml.py": "--steps 2 --test-tasks 2",
    "examples/ppo.py": "--steps 2048",
    "examples/word2vec.py": "--steps 2",
    "benchmarks/precision.py": "--steps 2",
    "benchmarks.compare": "--steps 2 --width 4 --batch 2 --trials 1 --seeds 1 --jobs 1 --optimizers Lion",
    "benchmarks.pretraining": "--steps 4 --width 4 --batch 2 --choosing-seeds 1 --seeds 1 --jobs 1",
}


def blocks(page):
    """Each one's language and text, after enough empty lines for a traceback to show its place in the page."""
    return [
        (each[1], "\n" * page.count("\n", 0, each.start(2)) + textwrap.dedent(each[2])) for each in BLOCK.finditer(page)
    ]


def code_of(page):
    return [(language, text) for language, text in blocks(page.read_text(encoding="utf-8")) if language != "text"]


def test_blocks_keep_their_lines():
    page = "```sh\nmake\n```\n```python\na = 1\n```\n- item\n  ```\n  b = 2\n  ```\n"
    assert blocks(page) == [("sh", "\nmake\n"), ("python", "\n" * 4 + "a = 1\n"), ("", "\n" * 8 + "b = 2\n")]


def test_no_code_hides_in_a_text_block():
    for page in PAGES:
        for language, text in blocks(page.read_text(encoding="utf-8")):
            assert language != "text" or not re.search(r"steepest\.|^import |^python ", text, re.MULTILINE), page


def write_inputs():
    """Small stand-ins for the files that the commands name."""
    Path("tinyshakespeare.txt").write_text(topics["specialnames"] + " king night" * 5, encoding="utf-8")
    for folder in "banking77", "encoder":
        Path(folder).mkdir(exist_ok=True)
    for name in "train", "test":
        Path(f"banking77/{name}.csv").write_text("text,category\n" + "card,a\nfee,b\n" * 4)
    Path("encoder/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncard\nfee")
    sizes = {"hidden_size": 4, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 4}
    transformers.BertModel(transformers.BertConfig(vocab_size=7, **sizes)).save_pretrained("encoder")


def run_command(line, monkeypatch):
    words = [word for word in shlex.split(line, comments=True) if not word.startswith("OMP_NUM_THREADS=")]
    if words[0] == "make":  # CI runs the targets themselves, and `make` runs `pip install`
        subprocess.run(
            [*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True, env={"PATH": os.environ["PATH"]}
        )
    elif words[0] == "torchrun":
        subprocess.run([sys.executable, "-m", "torch.distributed.run", *words[1:]], check=True, timeout=300)
    elif words[:3] == ["python", "-m", "steepest"]:
        assert main(words[3:]) == 0
    elif words != ["pip", "install", "."]:
        assert words[0] == "python"
        is_module = words[1] == "-m"
        script, *arguments = words[1 + is_module :]
        write_inputs()
        monkeypatch.setattr(sys, "argv", [script, *arguments, *SHORTER[script].split()])
        runpy.run_module(script, run_name="__main__") if is_module else runpy.run_path(
            str(ROOT / script), None, "__main__"
        )


@pytest.mark.usefixtures("threads_restored")
@pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:.*found in sys.modules", "ignore:torch.distributed is disabled"
)
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: str(page.relative_to(ROOT)))
def test_code_runs_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, ran = types.ModuleType("page"), 0
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses and pickle look a class's module up
    for language, text in code_of(page):
        first = text.strip().partition("\n")[0]
        assert language in ("python", "sh", "yaml")
        if first == GPU and not torch.cuda.is_available():
            ast.parse(text)
            continue
        ran += 1
        if file := FILE.fullmatch(first):  # a later block uses it
            Path(file[1]).write_text(text)
        elif language == "python":
            exec(compile(text, str(page), "exec"), vars(module))
        else:
            for line in text.replace("\\\n", " ").strip().splitlines():
                run_command(line, monkeypatch)
    if not ran:
        pytest.skip("all of its code needs a GPU")


def test_the_start_and_the_guides_stay_short():
    pages = [page for page in PAGES if page.parent.name in ("start", "guides")]
    assert 0 < sum(len(page.read_text(encoding="utf-8").split()) for page in pages) < 9000


def test_the_links_of_the_readme_and_the_changelog_lead_to_files():
    for name in "README.md", "CHANGELOG.md":
        for target in re.findall(r"\]\(([^)#]+)", (ROOT / name).read_text(encoding="utf-8")):
            assert (ROOT / target).exists(), name
