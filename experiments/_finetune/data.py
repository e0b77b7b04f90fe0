"""From --data and --validation to the rows that are trained and scored, with a word on what became of them."""

import argparse
from itertools import groupby, islice

from experiments._data.corpus import Corpus
from experiments._data.records import Passage
from experiments._finetune.encoder import Encoder
from experiments._finetune.options import HELD_OUT_ROWS
from experiments._finetune.rows import Collected, Records, Rows, RunningText

_MARKS = "«", "»"


def preview(corpus: Corpus, encoder: Encoder, count: int, length: int) -> dict[str, object]:
    shown = list(encoder.encode(islice(corpus.whole(), count)))
    if not shown:
        raise ValueError("--data has no texts. Give a file that has some.")
    print(f"Trained tokens are between {' and '.join(_MARKS)}.")
    for number, (example, ids, trained) in enumerate(shown, 1):
        is_long = len(ids) > length + 1 and not isinstance(example, Passage)
        print(
            f"\n--- {number}: {len(ids):,} tokens, {trained.sum():,} trained"
            + f", cut or split at --seq-len {length}" * is_long
        )
        text, done, end = "", "", 0
        for is_trained, run in groupby(trained):
            # Decoded from the start, as a token's text can depend on the one before.
            whole = encoder.tokenizer.decode(ids[: (end := end + len(list(run)))], clean_up_tokenization_spaces=False)
            text, done = text + (whole[len(done) :].join(_MARKS) if is_trained else whole[len(done) :]), whole
        print(text)
    return {"preview": [{"ids": each.ids.tolist(), "trained": each.trained.tolist()} for each in shown]}


def lay_out(option: str, tokens: Collected, length: int, batch_size: int, packs: bool, whole: bool) -> Rows:
    """The end of running text, which fills no row, is dropped unless the `whole` is wanted."""
    if not tokens.has_records:
        rows: Rows = RunningText(tokens.ids, length, batch_size, whole)
        if whole and not rows:
            raise ValueError(f"{option} has no texts. Give a file that has some.")
        return rows
    rows = records = Records(tokens, length, batch_size, packs)
    cut, split, empty = (records.tally[name] for name in ("cut_short", "split", "nothing_to_train"))
    print(
        f"{option}: {len(tokens):,} records {'packed' if packs else 'padded'} into {len(rows):,} rows. {cut:,} cut "
        f"short, {split:,} split over rows, {empty:,} with nothing to train."
        + " Raise --seq-len to keep them whole." * bool(cut or split)
        + " This architecture cannot keep the records of one row apart." * (not packs)
    )
    if not rows:
        cause = (
            f"its first {length} tokens. Raise --seq-len" if cut else "it. Each needs a text, or an assistant's turn"
        )
        raise ValueError(f"No record of {option} has anything to train in {cause}.")
    return rows


def training_and_held_out(
    args: argparse.Namespace, data: Collected, validation: Collected | None, length: int, packs: bool
) -> tuple[Rows, Rows]:
    batch_size = args.rows * args.micro_batches
    rows = lay_out("--data", data, length, batch_size, packs, whole=False)
    held_out = 0 if validation is not None else args.held_out_rows
    if held_out is None:  # of a few records, each is too precious
        held_out = min(max(len(rows) // 5, not data.has_records), HELD_OUT_ROWS)
    if len(rows) <= held_out:
        options = "--seq-len or --held-out-rows" if args.held_out_rows else "--seq-len"
        if data.has_records:
            raise ValueError(
                f"--data fills {len(rows):,} row(s), which leaves none to train on. Lower --held-out-rows."
            )
        raise ValueError(
            f"--data has {len(data.ids):,} tokens, but one row of {length} to train on and {held_out:,} to hold out "
            f"need {(held_out + 1) * length + 1:,}. Give more text, or lower {options}."
        )
    if validation is None:
        rows, scored = rows[: len(rows) - held_out], rows[len(rows) - held_out :]
    else:
        scored = lay_out("--validation", validation, length, batch_size, packs, whole=True)
    print(f"{len(rows):,} rows of {length} tokens for training, {batch_size} in an update; {len(scored):,} held out")
    return rows, scored
