import csv
import gzip
import io

import pytest

from ipujax.data import DataError, _text, imdb_reviews

ROWS = [
    ("A fine film, with a “café” scene", 1),
    ('"Never again"; I\tagree', 0),
    ("Two lines\n\nof praise", 1),
    ("Dull | 2/10", 0),
    ("No", 0),
]


def table(header=("text", "label"), row=lambda text, label: (text, label), **dialect):
    buffer = io.StringIO()
    rows = [row(*example) for example in ROWS]
    csv.writer(buffer, lineterminator="\n", **dialect).writerows([header, *rows] if header else rows)
    return buffer.getvalue()


CLEAN = table()


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "reviews.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        train, test = imdb_reviews(path, **options)
        return sorted(zip(train.texts + test.texts, [*train.labels, *test.labels], strict=True))

    return read


FORMS = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "title": "My reviews, 2024\n\nSaved on Monday,\n" + CLEAN,
    "quoted title": '"My reviews\nof films";\n' + table(delimiter=";"),
    "sep line": "sep=;\n" + table(delimiter=";"),
    "blank rows": "\n,\n" + CLEAN.replace("Dull", "\n , \nDull") + ",,\n\n",
    "filled rows": table(("text", "label", "", ""), lambda text, label: (text, label, "", "")),
    "extra columns": table(("", "SENTIMENT", "Review_Text", "stars"), lambda text, label: (0, label, text, 1)),
    "short rows": table(("text", "label", "notes")),
    "spaces": table((" Review ", " Sentiment "), lambda text, label: (text, f" {label} ")),
    "repeated header": CLEAN.replace("Dull", "\ufefftext,label\nDull"),
    "no header": table(None),
    "no header, label first": table(None, lambda text, label: (label, text), delimiter="\t"),
    **{f"delimiter {d!r}": table(delimiter=d) for d in ";\t|"},
    **{e: CLEAN.encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
    "utf-16-be with mark": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "all at once": gzip.compress(
        ("Films\n" + table(("Review", "Sentiment"), delimiter="\t")).replace("\n", "\r\n").encode("utf-16")
    ),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_a_saved_form_reads_like_the_clean_one(read, content):
    assert read(content) == sorted(ROWS)


@pytest.mark.parametrize("start", ["", "text,label\n"], ids=["no header", "header"])
@pytest.mark.parametrize("other", ["bad", "dull"])  # Only an even number of bytes can pass for UTF-16.
@pytest.mark.parametrize("text", ["É", "£5", "€", "¡¿qué?!", "ÀÉÎ", "Да", "好", "👍", "a\u200bb", "(╯°□°)╯︵ ┻━┻"])
def test_a_tiny_file_is_not_taken_for_another_encoding(read, start, other, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        if text.encode(encoding, "ignore").decode(encoding) == text:
            content = f"{start}{text},1\r{other},0\r".encode(encoding)
            assert read(content) == sorted([(text, 1), (other, 0)]), encoding


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_be_at_the_end(read, encoding):
    assert ("café", 1) in read(("text,label\n" + "Dull film,0\n" * 5000 + "café,1\n").encode(encoding))


@pytest.mark.parametrize(
    "labels",
    [
        ("neg", "pos"),
        ("Negative", "POSITIVE"),
        ("FALSE", "TRUE"),
        ("no", "yes"),
        ("-1", "+1"),
        ("0.0", "1,00"),
        ("0E+00", "1.000e+00"),
        ("\uff10", "\uff11"),
    ],
)
def test_label_spellings(read, labels):
    assert read(table(row=lambda text, label: (text, labels[label]))) == sorted(ROWS)


def test_a_tsv_without_quoting_keeps_its_quotes(read):
    assert read('text\tlabel\n"Wow" I said\t1\n"Awful\t0\n') == [('"Awful', 0), ('"Wow" I said', 1)]


def test_options_choose_columns(read):
    content = table(("Kritik", "Note", "text", "label"), lambda text, label: (text, label, "x", 1 - label))
    assert read(content, text_column="kritik", label_column="Note") == sorted(ROWS)
    assert read(content, text_column="Kritik") == sorted((text, 1 - label) for text, label in ROWS)
    assert read(table(("text", "review")), label_column="review") == sorted(ROWS)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"text_column": "txet"}, r"no header with a text column \('txet'\).*has 'text', 'label'"),
        (table(None), {"label_column": "label"}, r"no header .* label column \('label'\)"),
        (CLEAN, {"text_column": "text", "label_column": "Text"}, "are both 'text'"),
    ],
    ids=["typo", "no header", "same"],
)
def test_options_that_cannot_apply(read, content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, **options)


START = 'Title\ntext,label\n"two\nlines",1\n'
BAD = {
    "empty": ("", "has no rows"),
    "header only": ("text,label\n", "has a header but no rows"),
    "unknown header": ("Kritik;Note\ngut;1\n", "Line 1 has 'Kritik', 'Note'.*text_column"),
    "two texts": ("\ntext,review,label\n", "line 2: the columns 'text' and 'review' .*text_column"),
    "two labels": ("text,label,class\n", "line 1: the columns 'label' and 'class' .*label_column"),
    "data above header": ("good,1\ntext,label\nbad,0\n", "line 1: this looks like data.*line 2"),
    "two delimiters": ("1,good;0\n", "line 1: the delimiter could be ',' or ';'"),
    "third class": (START + "so so,neutral\n", "line 5: 'neutral' is not a label"),
    "stars": (START + "good,2\n", "line 5: '2' is not a label"),
    "thousand": (START + 'good,"1,000"\n', "line 5: '1,000' is not a label"),
    "three numbers": (START + "a,0\nb,-1\n", r"line 6: the label -1 \(line 6\) and the label 0 \(line 5\)"),
    "one class": (START + "good,1\n", "every train label is positive"),
    "no label": (START + "good\n", "line 5: the row has no label"),
    "no text": (START + ",0\n", "line 5: the row has a label but no text"),
    "bare comma": ("label,text,\n1,good, really\n", "line 2: the row has 3 fields but the table has 2"),
    "open quote": (START + '"good,1\nbad,0\n', "line 5: a quote is never closed"),
    "early quote": (START + '"good" film,1\n', "line 5: a quote closes before its field ends"),
    "tsv quote": ('text\tlabel\n"good\nfilm\t1\n', "line 2: a quote is never closed"),
    "mixed": ("text,label\né,1\n".encode() + b"\xe9,0\n", "line 3: the text is not UTF-8, though line 2"),
    "marked as utf-8": (b"\xef\xbb\xbftext,label\n\xe9,0\n", "line 2: the text is not UTF-8, though line 1"),
    "other encoding": (b"text,label\n\x81\x8d,1\n", "line 2: the text is neither UTF-8 nor Windows-1252"),
    "cut utf-16": (CLEAN.encode("utf-16")[:-1], "line 1: .*UTF-16 or UTF-32 text that is cut off"),
    "cut gzip": (FORMS["gzip"][:-10], "is cut off or damaged"),
    "binary": (START + "a\0b,1\n", "line 5: a zero byte"),
    "workbook": (b"PK\x03\x04" + bytes(30), "is a workbook or a zip file"),
    "long field": (START + "a" * 100_001 + ",0\n", "line 5: a field is over the limit of 100,000"),
    "longer field": (START + "a" * 200_000 + ",0\n", "line 5: a field is over the limit of 100,000"),
    "long row": (START + ('"' + "a" * 9999 + '\n",') * 101, "line 5: the row is over the limit of 1,000,000"),
}


@pytest.mark.parametrize(("content", "message"), BAD.values(), ids=BAD)
def test_a_problem_is_reported_with_its_line_and_cause(read, content, message):
    with pytest.raises(DataError, match=f"reviews.csv.*{message}"):
        read(content)


def test_a_huge_line_is_refused(read):
    content = gzip.compress((START + "a" * 3_000_000).encode())
    with pytest.raises(DataError, match="line 5: the line is over the limit of 1,000,000"):
        read(content)


def test_a_huge_file_is_refused_by_its_size(tmp_path):
    with (tmp_path / "reviews.csv").open("wb") as file:
        file.truncate(500_000_001)
    with pytest.raises(DataError, match=r"reviews\.csv holds more than the limit of 500,000,000 bytes"):
        imdb_reviews(tmp_path / "reviews.csv")


def test_the_total_limit_counts_unzipped_bytes_and_stops_the_reading(read, monkeypatch):
    monkeypatch.setattr(_text, "MAX_TOTAL_BYTES", len(CLEAN.encode()))
    assert read(FORMS["gzip"]) == sorted(ROWS)
    # Reading on would reach the damage and report that instead.
    for content in (gzip.compress(CLEAN.encode() + b"\n"), gzip.compress(CLEAN.encode() * 20_000)[:-10]):
        with pytest.raises(DataError, match="holds more than the limit"):
            read(content)


@pytest.mark.parametrize("limit", [131072, 10**9])
def test_the_field_limit_is_independent_of_the_csv_module(read, limit):
    before = csv.field_size_limit(limit)
    try:
        assert ("a" * 100_000, 0) in read(START + "a" * 100_000 + ",0\n")
        with pytest.raises(DataError, match="a field is over the limit of 100,000"):
            read(BAD["longer field"][0])
        assert csv.field_size_limit() == limit
    finally:
        csv.field_size_limit(before)
