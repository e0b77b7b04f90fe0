"""A module from `transformers`, trained by ipujax as it is."""

import ipujax
from benchmarks._rivals.with_ipujax import Training
from benchmarks._rivals.with_transformers import pretrained_llama
from benchmarks._work import Step, Work


def start(ipus: int) -> None:
    ipujax.configure(ipus=ipus)


def pretrained(work: Work, **layout: object) -> Step:
    return Training(pretrained_llama(), lambda model, batch: model(batch[0], labels=batch[1]).loss, work, layout)
