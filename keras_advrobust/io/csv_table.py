"""Reads CSV files with any common delimiter, and with titles or notes above the header."""

import contextlib
import csv
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from keras_advrobust.errors import UserError
from keras_advrobust.io.names import alphanumeric_key
from keras_advrobust.io.split_names import parse_split
from keras_advrobust.io.text import open_text

_DELIMITERS = ",;\t|"
_LINES_TO_SEARCH = 100


@dataclasses.dataclass(frozen=True)
class CsvTable:
    """A CSV file whose delimiter and columns are known. `rows` reads it."""

    path: Path
    delimiter: str
    header: list[str]
    columns: dict[str, int]  # the index of each known column
    first_row: list[str] | None = None  # where the data starts, if there is no header

    @classmethod
    def find(
        cls, path: Path, headings: Mapping[str, Sequence[str]], required: Collection[str]
    ) -> Self | None:
        """Looks for the first line that names the `required` columns, and takes it as the header.

        `headings` has each column's spellings, best first, in the form of `alphanumeric_key`.
        """
        for delimiter, cells in first_rows(path):
            found = [alphanumeric_key(cell) for cell in cells]
            columns = {
                name: found.index(spelling)
                for name, spellings in headings.items()
                for spelling in reversed(spellings)
                if spelling in found
            }
            if columns.keys() >= set(required):
                return cls(path, delimiter, cells, columns)
        return None

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yields each data row's line number, and its values by column name."""
        width = len(self.header)
        start = self.first_row or self.header
        # `first_row` is matched by its first cell, since a later quoted one may span lines.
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
        """Parses a value of the split column."""
        if split := parse_split(cell):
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


def first_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yields (delimiter, cells) for each of the first lines and each possible delimiter."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        top = file.read(1 << 16).split("\n")[:_LINES_TO_SEARCH]
    for line, delimiter in itertools.product(top, _DELIMITERS):
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            yield delimiter, [cell.strip() for cell in cells]


def missing_header_error(path: Path, example: str) -> UserError:
    """The error for a file in which `CsvTable.find` found no header."""
    with open_text(path) as file:
        file.read(1)  # raises a better error if the cause is the encoding
    return UserError(f"{path} has no header that names its columns. Start it with: {example}")
