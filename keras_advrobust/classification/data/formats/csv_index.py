"""Reads a CSV file that lists inputs with their labels."""

import re
from collections.abc import Collection
from pathlib import Path

from keras_advrobust.classification.data.formats.base import IndexEntry
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.csv_table import CsvTable, missing_header_error
from keras_advrobust.io.damage import too_many_unreadable
from keras_advrobust.io.path_finder import PathFinder
from keras_advrobust.io.problems import Problem, WithProblems
from keras_advrobust.io.text import normalize_number

INDEX_SUFFIXES = frozenset({".csv", ".tsv", ".txt"})
# The best heading comes first. `filename` and `infection` are those of the CAP authors' indexes.
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "infection", "class", "classname", "category", "diagnosis"),
    "patient": ("patient", "patientid", "subject", "subjectid"),
    "study": ("study", "studyid"),
    "split": ("split", "subset", "set"),
}
_NO_VALUE = re.compile(r"[-?]|n/?a|#n/a|nan|null|#[a-z/0]+[!?]", re.IGNORECASE)


def read_csv_index(index: Path, images: Path | None = None) -> WithProblems[list[IndexEntry]]:
    """The index's paths start from `images`, or else from its own folder."""
    table = CsvTable.find(index, _HEADINGS, required=("path", "label"))
    if table is None:
        raise missing_header_error(index, "path,label,patient,split")
    hint = "Correct them, or name their folder with `images`."
    rows, problems = _read_rows(table, ("path", "label", "split"), images or index.parent, hint)
    entries = []
    for line, path, row in rows:
        split = table.split(line, row["split"]) if "split" in row else None
        patient = normalize_number(row.get("patient", "")).casefold() or None
        # Study ids often restart for each patient.
        study = "/".join(filter(None, [patient, row.get("study")])) or str(path)
        if row.get("study"):
            patient = patient or study
        entries.append(IndexEntry(path, normalize_number(row["label"]), study, patient, split))
    _require_one_label_each(entries, index)
    # A file that is listed in two splits stays in both, and is reported as a leak.
    unique = list({(entry.path, entry.split): entry for entry in entries}.values())
    return unique, problems + _repeat_problems(len(rows) - len(unique), index)


def read_listed_paths(index: Path) -> WithProblems[list[Path]]:
    """Each path once, in the order of the rows. No other column is needed."""
    # A title such as "Image" could pass for a header of one column, so try two first.
    table = CsvTable.find(index, _HEADINGS, required=("path", "label"))
    table = table or CsvTable.find(index, _HEADINGS, required=("path",))
    if table is None:
        raise missing_header_error(index, "path")
    hint = "Correct them, or move the index to their folder."
    rows, problems = _read_rows(table, ("path",), index.parent, hint)
    unique = list(dict.fromkeys(path for _, path, _ in rows))
    return unique, problems + _repeat_problems(len(rows) - len(unique), index)


def _read_rows(
    table: CsvTable, required: Collection[str], folder: Path, hint: str
) -> WithProblems[list[tuple[int, Path, dict[str, str]]]]:
    """Each row's line, input and values. `hint` is the advice for paths that are not found."""
    finder, rows, absent = PathFinder(folder), [], []
    for line, cells in table.rows():
        row = {column: "" if _NO_VALUE.fullmatch(cell) else cell for column, cell in cells.items()}
        for column in required:
            if column in row and not row[column]:
                raise table.error(line, f"the {column} is missing. Fill it in or delete the row")
        if not (found := finder.find(row["path"])):  # a few are reported when they are read
            absent.append(f"{row['path']} (line {line})")
        rows.append((line, Path(found or folder / row["path"]), row))
    if absent and too_many_unreadable(len(absent), len(rows)):
        raise UserError(
            f"{table.path} lists {len(absent)} paths that are not under {folder}: "
            f"{first_few(absent)}. {hint}"
        )
    if not rows:
        raise UserError(f"{table.path} has no rows under its header. Add a row for each image.")
    problems = list(finder.problems)
    if searched := [f"{written} is {found}" for written, found in finder.searched.items()]:
        text = (
            f"{len(searched)} paths in {table.path} do not exist as written and were matched by "
            f"their endings: {first_few(searched, 1)}"
        )
        problems.append(Problem(text))
    return rows, problems


def _require_one_label_each(entries: list[IndexEntry], index: Path) -> None:
    first_labels: dict[Path, str] = {}
    for entry in entries:
        first = first_labels.setdefault(entry.path, entry.label)
        if first.casefold() != entry.label.casefold():
            raise UserError(
                f"{index} labels {entry.path} both {first!r} and {entry.label!r}. Keep one row."
            )


def _repeat_problems(count: int, index: Path) -> list[Problem]:
    return [Problem(f"{count} repeated rows of {index} are left out")] if count else []
