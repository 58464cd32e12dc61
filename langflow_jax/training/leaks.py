"""What a run knows of its training text, and whether its held-out text is among it."""

import functools

import numpy as np

from langflow_jax.data import Corpus, Sketch, open_corpus
from langflow_jax.data.gathering import is_local
from langflow_jax.errors import UserError, require
from langflow_jax.io.workdir import Workdir

TOLERATED = 0.02
"""How much more a held-out source may overlap the training text than that does itself."""


class TrainingText:
    """Only the first host uses it, since a new sketch takes a pass over the corpus."""

    def __init__(self, corpus: Corpus, workdir: Workdir, init_from: str, resumed: bool) -> None:
        self.corpus, self.workdir = corpus, workdir
        self.init_from, self.resumed = init_from, resumed

    @functools.cached_property
    def sketch(self) -> Sketch:
        """Of this corpus, and of whatever the starting weights were trained on."""
        if self.resumed and (saved := self.workdir.read_sketch()):
            return saved
        own = _sketch(self.corpus)
        if self.corpus.given_heldout and not self.resumed:
            _require_clean(own, self.corpus)
        return own.joined(_recalled(Workdir(self.init_from))) if self.init_from else own

    def overlap(self) -> float | None:
        return self.sketch.overlap(self.corpus.heldout, self.corpus.tokenizer)


def _sketch(corpus: Corpus) -> Sketch:
    return Sketch.of(corpus.train, corpus.tokenizer, corpus.vocab_size)


def _require_clean(sketch: Sketch, corpus: Corpus) -> None:
    shares = np.nan_to_num(sketch.shares(corpus.heldout, corpus.tokenizer))
    protocol = corpus.heldout.protocol
    name = protocol["data" if protocol["split"] == "all" else "split"]
    noise = np.sqrt(sketch.chance * np.abs(1 - sketch.chance) / len(corpus.heldout))
    require(
        (shares <= sketch.chance + 3 * noise + TOLERATED).all(),
        f"The held-out text ({name}) and the training text overlap: {shares.max():.0%} of it is in "
        "both. Remove that from one of them, or train on the training files alone, of which a "
        "share is then held out.",
    )


def _recalled(source: Workdir) -> Sketch | None:
    """A run of format 1 has no sketch, but its own files may still give the rows that it had."""
    if not source.is_run():
        return None
    data = source.config().data
    at_hand = is_local(data.path) or data.path == "python-docs"
    if (saved := source.read_sketch()) or not at_hand:
        return saved
    try:
        corpus = open_corpus(data, asked=())
    except UserError:
        return None
    return _sketch(corpus) if corpus.fingerprint == source.read()["corpus"] else None
