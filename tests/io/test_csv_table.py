import pytest

from keras_advrobust.errors import UserError
from keras_advrobust.io.csv_table import CsvTable


def rows_of(tmp_path, text):
    (tmp_path / "index.csv").write_text(f"path,note\n{text}")
    table = CsvTable.find(tmp_path / "index.csv", {"path": ["path"]}, ["path"])
    return [(line, row["path"]) for line, row in table.rows()]


@pytest.mark.parametrize("below", ["c.png,fine\n", 'c.png,"fine, too"\nd.png,\n'])
def test_an_unclosed_quote_does_not_swallow_the_rows_below(tmp_path, below):
    with pytest.raises(UserError, match=r"line 3: .*Check the quotes"):
        rows_of(tmp_path, f'a.png,\nb.png,"blurred\n{below}')


def test_a_quoted_cell_may_span_lines_or_have_a_space_after_it(tmp_path):
    text = 'a.png,"one,\ntwo"\n"b.png" ,\nc.png,'
    assert rows_of(tmp_path, text) == [(2, "a.png"), (4, "b.png"), (5, "c.png")]
