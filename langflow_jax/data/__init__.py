"""From text to batches on the device.

listing, readers → sources, recipes → gathering, splitting → preparation → (a prepared
folder) → packing → rows → loader
"""

from langflow_jax.data.config import DataConfig
from langflow_jax.data.corpus import Corpus, open_corpus, open_evaluation, prepare
from langflow_jax.data.loader import train_batches
from langflow_jax.data.overlap import Sketch
from langflow_jax.data.recipes import ZERO_SHOT, scored_with_separator
from langflow_jax.data.rows import Rows, load_rows, rows_from_array
from langflow_jax.data.tokenizer import Tokenizer
from langflow_jax.data.tokenizer_names import get_tokenizer, load_tokenizer

__all__ = [
    "ZERO_SHOT",
    "Corpus",
    "DataConfig",
    "Rows",
    "Sketch",
    "Tokenizer",
    "get_tokenizer",
    "load_rows",
    "load_tokenizer",
    "open_corpus",
    "open_evaluation",
    "prepare",
    "rows_from_array",
    "scored_with_separator",
    "train_batches",
]
