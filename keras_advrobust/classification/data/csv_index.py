"""Reads a CSV file that lists inputs with their labels."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from keras_advrobust.classification.data.entries import Entry, simplified, split_named
from keras_advrobust.classification.data.path_finder import PathFinder
from keras_advrobust.errors import UserError, first_few

# The best heading comes first. `filename` and `infection` are those of the CAP authors' indexes.
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "infection", "class", "classname", "category", "diagnosis"),
    "patient": ("patient", "patientid", "subject", "subjectid"),
    "study": ("study", "studyid"),
    "split": ("split", "subset", "set"),
}
_DELIMITERS = ",;\t|"
_NO_VALUE = re.compile(r"[-?]|n/?a|#n/a|nan|null|#[a-z/0]+[!?]", re.IGNORECASE)


def read_csv_index(index: Path, images: Path | None, problems: list[str]) -> list[Entry]:
    """Paths start from `images`, or else from the index's folder. Remarks go to `problems`."""
    finder = PathFinder(images or index.parent)
    entries, absent = [], []
    for line, row in _rows(index):
        for column in ("path", "label", "split"):
            if column in row and not row[column]:
                raise UserError(
                    f"{index}, line {line}: the {column} is missing. Fill it in or delete the row."
                )
        split = split_named(row.get("split", ""))
        if "split" in row and split is None:
            raise UserError(
                f"{index}, line {line}: the split {row['split']!r} must be train, val or test."
            )
        path = finder.find(row["path"])
        if path is None:
            absent.append(f"{row['path']} (line {line})")
            continue
        patient = _plain_number(row.get("patient", "")).casefold() or None
        # Study ids often restart for each patient.
        study = "/".join(filter(None, [patient, row.get("study")])) or str(path)
        if row.get("study"):
            patient = patient or study
        entries.append(Entry(path, _plain_number(row["label"]), study, patient, split))
    if absent:
        raise UserError(
            f"{index} lists {len(absent)} paths that are not under {finder.folder}: "
            f"{first_few(absent)}. Correct them, or name their folder with --images."
        )
    if not entries:
        raise UserError(f"{index} has no rows under its header. Add a row for each image.")
    if finder.searched:
        problems.append(
            f"{len(finder.searched)} paths in {index} do not exist as written and were matched by "
            f"their endings: {first_few(finder.searched, 1)}."
        )
    return _without_repeats(entries, index, problems)


def _rows(index: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and the known columns of each row under the header."""
    try:
        text = index.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{index} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    try:
        lines, header = _lines_after_header(text, index)
        columns = _columns(header)
        for number, cells in lines:
            if not any(cells) or cells == header or _is_comment(cells):
                continue
            if any(cells[len(header) :]):
                raise UserError(
                    f"{index}, line {number}: there are more cells than headings. "
                    "Put quotes around a value that holds the separator."
                )
            cells += [""] * len(header)
            yield number, {name: _value(cells[column]) for name, column in columns.items()}
    except csv.Error as error:
        raise UserError(f"{index} is not valid CSV ({error}). Check its quotes.") from error


def _lines_after_header(
    text: str, index: Path
) -> tuple[Iterator[tuple[int, list[str]]], list[str]]:
    """The separator is the one under which some line names the path and label columns."""
    for delimiter in _DELIMITERS:
        lines = _split_lines(text, delimiter)
        for _, cells in lines:
            if {"path", "label"} <= _columns(cells).keys():
                return lines, cells
    raise UserError(
        f"{index} has no header that names a 'path' and a 'label' column. "
        "Start it with a line such as: path,label,patient,split"
    )


def _split_lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [cell.strip() for cell in cells]


def _columns(header: list[str]) -> dict[str, int]:
    headings = [simplified(cell) for cell in header]
    return {
        name: headings.index(spelling)
        for name, spellings in _HEADINGS.items()
        for spelling in reversed(spellings)
        if spelling in headings
    }


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(cells[1:])


def _value(cell: str) -> str:
    return "" if _NO_VALUE.fullmatch(cell) else cell


def _plain_number(cell: str) -> str:
    """Spreadsheets, pandas and NumPy write 1 as 1.0 or 1.00e+00."""
    return re.sub(r"^(\d+)([.,]0+)?([eE]\+00)?$", r"\1", cell)


def _without_repeats(entries: list[Entry], index: Path, problems: list[str]) -> list[Entry]:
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
