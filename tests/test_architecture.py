"""The rules of docs/development.md on what may import what."""

import ast
from collections import Counter
from pathlib import Path

import pytest

import lightning_seqpar

ROOT = Path(lightning_seqpar.__file__).parent
FOLDERS = [
    "layout",
    "distributed",
    "rng",
    "kernels",
    "attention",
    "mixing",
    "loss",
    "step",
    "verify",
    "models",
    "model_parallel",
    "trainer",
    "recipes",
]
TREES = {file.relative_to(ROOT): ast.parse(file.read_text()) for file in ROOT.rglob("*.py")}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from [node.module] if isinstance(node, ast.ImportFrom) else (each.name for each in node.names)


def test_every_folder_is_listed():
    assert {file.parts[0] for file in TREES if len(file.parts) > 1} == set(FOLDERS)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_above_it(folder):
    rank = FOLDERS.index(folder)
    for file, tree in TREES.items():
        for package, *rest in (name.split(".") for name in imports(tree) if file.parts[0] == folder):
            assert package != "lightning_seqpar" or FOLDERS.index(rest[0]) <= rank, file
            assert package != "lightning" or rank >= FOLDERS.index("trainer"), file
            assert package != "transformers" or "transformers" in file.parts or folder == "recipes", file


def test_no_two_files_and_no_two_public_types_share_a_name():
    files = Counter(file.name for file in TREES if file.name != "__init__.py")
    types = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in (files + types).items() if count > 1] == []
