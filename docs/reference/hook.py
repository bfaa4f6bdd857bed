"""An mkdocs hook that expands a line `::: PACKAGE.*` into an entry for each name in `__all__`.

mkdocstrings can list a package by itself, but then leaves out any name that has no docstring.
"""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def on_page_markdown(markdown, **_):
    def entries(match):
        names = sorted(_public_names(match[1]), key=str.lower)
        return "\n\n".join(f"::: {match[1]}.{name}" for name in names)

    return re.sub(r"^::: ([\w.]+)\.\*$", entries, markdown, flags=re.MULTILINE)


def _public_names(package):
    source = ROOT.joinpath(*package.split("."), "__init__.py").read_bytes()
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    raise ValueError(f"{package} has no __all__.")
