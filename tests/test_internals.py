"""torch's private names are used in one folder."""

import ast
from pathlib import Path

import torch

import steepest

SOURCE = Path(steepest.__file__).parent


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Attribute) and "(" not in (name := ast.unparse(node)):
            yield name


def is_private(name):
    first, *others = name.split(".")
    private = [part for part in others if part.startswith("_") and not part.endswith("__")]
    return bool(private) and (first == "torch" or (first != "self" and hasattr(torch.Tensor, private[-1])))


def test_no_other_folder_names_one():
    found = {path: {*filter(is_private, dotted_names(ast.parse(path.read_text())))} for path in SOURCE.rglob("*.py")}
    assert found[SOURCE / "internals/__init__.py"]
    assert not {path: names for path, names in found.items() if names and path.parent.name != "internals"}
