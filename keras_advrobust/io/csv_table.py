"""Reads a CSV file as spreadsheets and people save it."""

import contextlib
import csv
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from keras_advrobust.errors import UserError
from keras_advrobust.io.split_names import simplified, split_named
from keras_advrobust.io.text import open_text

_DELIMITERS = ",;\t|"
_LINES_TO_SEARCH = 100


@dataclasses.dataclass(frozen=True)
class CsvTable:
    path: Path
    delimiter: str
    header: list[str]
    columns: dict[str, int]  # the positions of the known ones
    first_row: list[str] | None = None  # of a table with no header, under any title

    @classmethod
    def find(
        cls, path: Path, headings: Mapping[str, Sequence[str]], required: Collection[str]
    ) -> Self | None:
        """The table under the first line that names the `required` columns, if there is one.

        `headings` has the spellings of each known column, best first, as `simplified` gives them.
        """
        for delimiter, cells in top_rows(path):
            found = [simplified(cell) for cell in cells]
            columns = {
                name: found.index(spelling)
                for name, spellings in headings.items()
                for spelling in reversed(spellings)
                if spelling in found
            }
            if columns.keys() >= set(required):
                return cls(path, delimiter, cells, columns)
        return None

    @classmethod
    def without_header(
        cls, path: Path, delimiter: str, names: Sequence[str], first_row: list[str]
    ) -> Self:
        """A table whose columns are known by their order."""
        return cls(path, delimiter, list(names), {n: i for i, n in enumerate(names)}, first_row)

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """The line number and the known columns of each row from the table's start."""
        width = len(self.header)
        start = self.first_row or self.header
        # By its first cell, since a quoted one further on may span lines.
        size = 1 if self.first_row else None
        lines = itertools.dropwhile(lambda line: line[1][:size] != start[:size], self._lines())
        for number, cells in lines:
            is_comment = cells and cells[0].startswith("#") and not any(cells[1:])
            if not any(cells) or cells == self.header or is_comment:
                continue
            if any(cells[width:]):
                raise self.error(
                    number,
                    "there are more cells than headings. "
                    "Put quotes around a value that holds the separator",
                )
            cells += [""] * (width - len(cells))
            yield number, {name: cells[column] for name, column in self.columns.items()}

    def split(self, line: int, cell: str) -> str:
        """The split that a cell names."""
        if split := split_named(cell):
            return split
        raise self.error(line, f"the split {cell!r} must be train, val or test")

    def error(self, line: int, text: object) -> UserError:
        return UserError(f"{self.path}, line {line}: {text}.")

    def _lines(self) -> Iterator[tuple[int, list[str]]]:
        parse = functools.partial(csv.reader, delimiter=self.delimiter, skipinitialspace=True)
        with open_text(self.path) as file:
            lines, again = itertools.tee(file)
            reader, number = parse(lines), 1
            try:
                for cells in reader:
                    span = list(itertools.islice(again, reader.line_num + 1 - number))
                    if len(span) > 1:  # a stray quote would swallow the rows below it
                        next(parse(span, strict=True))
                    yield number, [cell.strip() for cell in cells]
                    number += len(span)
            except csv.Error as error:
                raise self.error(number, f"{error}. Check the quotes") from error


def top_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each of the first lines, as each delimiter would divide it."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        top = file.read(1 << 16).split("\n")[:_LINES_TO_SEARCH]
    for line, delimiter in itertools.product(top, _DELIMITERS):
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            yield delimiter, [cell.strip() for cell in cells]


def no_header(path: Path, example: str) -> UserError:
    """For a file in which `CsvTable.find` found nothing."""
    with open_text(path) as file:
        file.read(1)  # another encoding hides a header
    return UserError(f"{path} has no header that names its columns. Start it with: {example}")
