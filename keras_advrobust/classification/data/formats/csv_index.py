"""Reads a CSV file that lists inputs with their labels."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from keras_advrobust.classification.data.formats.base import IndexEntry
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.csv_table import CsvTable, no_header
from keras_advrobust.io.damage import are_too_many
from keras_advrobust.io.path_finder import PathFinder
from keras_advrobust.io.text import plain_number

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


def read_csv_index(index: Path, images: Path | None, problems: list[str]) -> list[IndexEntry]:
    """Paths start from `images`, or else from the index's folder. Remarks go to `problems`."""
    table = CsvTable.find(index, _HEADINGS, required=("path", "label"))
    if table is None:
        raise no_header(index, "path,label,patient,split")
    entries = []
    needed = ("path", "label", "split")
    cure = "Correct them, or name their folder with --images."
    for line, path, row in _rows(table, needed, images or index.parent, cure, problems):
        split = table.split(line, row["split"]) if "split" in row else None
        patient = plain_number(row.get("patient", "")).casefold() or None
        # Study ids often restart for each patient.
        study = "/".join(filter(None, [patient, row.get("study")])) or str(path)
        if row.get("study"):
            patient = patient or study
        entries.append(IndexEntry(path, plain_number(row["label"]), study, patient, split))
    return _without_repeats(entries, index, problems)


def listed_paths(index: Path, problems: list[str]) -> list[Path]:
    """Each path once, in the order of the rows. No other column is needed."""
    # A line that names two columns is the surer header.
    table = CsvTable.find(index, _HEADINGS, required=("path", "label"))
    table = table or CsvTable.find(index, _HEADINGS, required=("path",))
    if table is None:
        raise no_header(index, "path")
    cure = "Correct them, or move the index to their folder."
    paths = [path for _, path, _ in _rows(table, ("path",), index.parent, cure, problems)]
    unique = list(dict.fromkeys(paths))
    if len(unique) < len(paths):
        problems.append(f"{len(paths) - len(unique)} repeated rows of {index} are left out.")
    return unique


def _rows(
    table: CsvTable, needed: Collection[str], folder: Path, cure: str, problems: list[str]
) -> Iterator[tuple[int, Path, dict[str, str]]]:
    """Each row with its line and its input. `cure` is the advice for paths that are not found."""
    finder, absent, count = PathFinder(folder, problems), [], 0
    for line, cells in table.rows():
        count += 1
        row = {column: "" if _NO_VALUE.fullmatch(cell) else cell for column, cell in cells.items()}
        for column in needed:
            if column in row and not row[column]:
                raise table.error(line, f"the {column} is missing. Fill it in or delete the row")
        if not (found := finder.find(row["path"])):
            absent.append(f"{row['path']} (line {line})")
        yield line, Path(found or folder / row["path"]), row  # reading it names a missing one
    if absent and are_too_many(len(absent), count):
        raise UserError(
            f"{table.path} lists {len(absent)} paths that are not under {folder}: "
            f"{first_few(absent)}. {cure}"
        )
    if not count:
        raise UserError(f"{table.path} has no rows under its header. Add a row for each image.")
    if searched := [f"{written} is {found}" for written, found in finder.searched.items()]:
        problems.append(
            f"{len(searched)} paths in {table.path} do not exist as written and were matched by "
            f"their endings: {first_few(searched, 1)}."
        )


def _without_repeats(
    entries: list[IndexEntry], index: Path, problems: list[str]
) -> list[IndexEntry]:
    first_labels: dict[Path, str] = {}
    for entry in entries:
        first = first_labels.setdefault(entry.path, entry.label)
        if first.casefold() != entry.label.casefold():
            raise UserError(
                f"{index} labels {entry.path} both {first!r} and {entry.label!r}. Keep one row."
            )
    # A file that is listed in two splits stays in both, and is reported as a leak.
    unique = list({(entry.path, entry.split): entry for entry in entries}.values())
    if len(unique) < len(entries):
        problems.append(f"{len(entries) - len(unique)} repeated rows of {index} are left out.")
    return unique
