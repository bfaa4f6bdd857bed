"""Holds the package to the table in docs/architecture.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "keras_advrobust"
# They name the types of a task, so nothing that a task's step is made of may use them.
ABOVE_ATTACKS = "interfaces", "run_folder", "step"


def rows():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = text[text.index("| Package |") :].partition("\n\n")[0]
    return [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()[2:]]


def imported_by(path):
    """The packages and top-level modules of ours that a file imports."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield from re.findall(r"^keras_advrobust\.(\w+)", prefix + alias.name)


def test_the_table_lists_every_package():
    listed = [name for row in rows() for name in row]
    assert sorted(listed) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


def test_imports_point_down_the_table():
    level = {name: number for number, row in enumerate(rows()) for name in row}
    level |= dict.fromkeys(ABOVE_ATTACKS, level["attacks"] - 0.5)
    tasks, bottom, wrong = {"detection", "classification"}, len(rows()), []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:  # whose `load` is on top
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        wrong += [
            f"{path.relative_to(PACKAGE)} imports {name}"
            for name in imported_by(path)
            if level.get(name, bottom) < level.get(own, bottom) or {own, name} == tasks
        ]
    assert not wrong
