"""A file of users' texts or samples, held in memory."""

import logging
from typing import Any

from langflow_jax.data import DataConfig, sources
from langflow_jax.errors import require
from langflow_jax.options import idle_if, refuse_idle

log = logging.getLogger(__name__)


class _Texts(DataConfig):
    spelt = True


def read_texts(
    source: str, count: int | None = None, usual_field: str = "text", **options: Any
) -> list[str]:
    """The first `count` texts, by default one a line. The options are those of `DataConfig`."""
    usual: dict[str, Any] = {"document": "file" if "delimiter" in options else "line"}
    usual["field"] = usual_field
    config = _Texts(source, **usual | options)
    opened, texts, parts, blank = sources.open_source(source, config, "test"), [], [], 0
    refuse_idle(options, idle_if(True, options.keys() - opened.follows, f"with {source}"), "--")
    for part, last in opened.read():
        parts.append(part)
        if last:
            text, parts = "".join(parts), []
            texts += [text] if text.strip() else []
            blank += not text.strip()
            if len(texts) == count:
                break
    require(texts, f"{source} holds no text. Check the file.")
    if blank:
        log.warning("Passing over %d blank record(s) of %s.", blank, source)
    return texts
