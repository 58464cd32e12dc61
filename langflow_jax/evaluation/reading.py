"""A file of users' texts, samples or prompts, held in memory."""

import logging
from typing import Any

from langflow_jax.data import DataConfig, chat, pairs, readers, sources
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


def read_prompts(source: str, usual_key: str = "", **options: Any) -> list[pairs.Prompt]:
    """Each record's `prompt`, or else its `usual_key` or its `messages`; or each line of a text.

    A conversation that ends with the assistant's answer is taken without it.
    """
    opened = sources.open_source(source, config := _Texts(source, **options), "test")
    if opened.generated:
        return [pair.prompt for pair in opened.generated()]
    if not opened.records:
        return list(read_texts(source, **options))

    def prompt(record: Any, key: str, where: str) -> pairs.Prompt:
        if key != chat.KEY:
            return pairs.prompt_of(record, key, where)
        messages = chat.messages_of(record, where)
        return messages[:-1] if messages[1:] and messages[-1]["role"] == "assistant" else messages

    errors = []
    for key in (
        [config.field] if "field" in options else ["prompt", usual_key or "prompt", chat.KEY]
    ):
        found: list[pairs.Prompt] = []
        try:
            found.extend(
                prompt(record, key, where) for record, where in opened.records(*key.split("+"))
            )
        except readers.MissingField as error:
            if found:
                raise
            errors.append(error)
        else:
            require(found, f"{source} holds no prompt. Check the file.")
            return found
    raise errors[0]
