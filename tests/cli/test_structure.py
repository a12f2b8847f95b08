"""The rules of docs/architecture.md that no compiler checks."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [path for path in (ROOT / "src").rglob("*") if path.suffix in (".h", ".cpp")]


def mentions(pattern, outside):
    return [
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for path in SOURCES
        if not path.is_relative_to(ROOT / outside)
        for line in path.read_text().splitlines()
        if re.search(pattern, line.split("//")[0])
    ]


def test_only_the_families_know_their_names():
    names = re.findall(r'\{"(\w+)", family<', (ROOT / "src/model/families/families.cpp").read_text())
    assert "llama" in names
    assert mentions(f'"({"|".join(names)}|mlp)"', outside="src/model/families") == []


def test_only_the_objectives_know_grpo():
    assert mentions(r"grpo|Grpo", outside="src/objectives") == []


def test_only_the_linear_layer_multiplies_by_weights():
    callers = {line.split(":")[0] for line in mentions(r"(\.|->)linear(_backward)?\(", outside="src/doctor")}
    assert callers == {"src/model/layers/linear.h"}


def test_a_folder_fits_in_one_listing():
    paths = [path for top in ("src", "kernels", "tests") for path in (ROOT / top).rglob("*") if path.is_file()]
    sizes = Counter(path.parent for path in paths if path.suffix != ".pyc")
    assert {folder: size for folder, size in sizes.items() if size > 40} == {}


def test_the_manual_shows_the_family_as_it_is():
    assert (ROOT / "src/model/families/mistral.cpp").read_text() in (ROOT / "docs/extending.md").read_text()
