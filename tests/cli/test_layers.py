"""No layer includes one above it."""

import re

from problems import ROOT

# From the bottom up.
LAYERS = [
    "base",
    "backend",
    "stats",
    "operator",
    "engine",
    "model",
    "infer",
    "driver",
    "assess",
    "kernels",
    "demos",
    "api",
    "io",
    "report",
    "command",
]


def height(folder):
    return next(k for k, layer in enumerate(LAYERS) if folder in layer.split("|"))


def test_the_library():
    upward = [
        f"{path.relative_to(ROOT)} includes {folder}"
        for path in (ROOT / "src").rglob("*.[ch]")
        for folder in re.findall(r'#include "(\w+)/', path.read_text())
        if height(folder) > height(path.relative_to(ROOT / "src").parts[0])
    ]
    assert upward == []


def test_what_stands_on_the_public_headers():
    paths = [path for folder in ("cli", "petsc", "examples") for path in (ROOT / folder).rglob("*.[ch]")]
    assert len(paths) > 10
    assert [path for path in paths if re.search(rf'#include ".*\b({"|".join(LAYERS)})/', path.read_text())] == []
