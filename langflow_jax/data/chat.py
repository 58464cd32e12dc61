"""A conversation as the text that a tokenizer's chat template makes of it."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from langflow_jax.data.readers import text_of
from langflow_jax.data.tokenizer import Tokenizer
from langflow_jax.errors import UserError, require

KEY = "messages"
PLAIN = "{% for x in messages %}{{ x.role }}: {{ x.content }}\n{% endfor %}assistant:\n"
"""For a tokenizer without a template of its own."""

Messages = Sequence[dict[str, str]]


def messages_of(record: Any, where: str) -> Messages:
    """The checked `role` and `content` of a record's messages. A table holds them as JSON."""
    found: Any = record.get(KEY) if isinstance(record, dict) else None
    if not isinstance(found, list):
        try:
            found = json.loads(text_of(record, KEY, where))
        except (json.JSONDecodeError, RecursionError):
            found = None
    require(
        isinstance(found, list) and found,
        f'{where}: {KEY!r} must be a list like [{{"role": "user", "content": "..."}}].',
    )
    return [{key: text_of(x, key, where) for key in ("role", "content")} for x in found]


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@functools.cache
def _compiled(template: str) -> Any:
    """With the settings of `transformers`. The sandbox lets a template do nothing but write."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=template == PLAIN,
        extensions=["jinja2.ext.loopcontrols"],
    )
    unmarked = re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", template)
    return environment.from_string(unmarked, {"raise_exception": _refuse})


def prompt_text(messages: Messages, tokenizer: Tokenizer | None, where: str) -> str:
    """What the assistant's next turn follows, for `encode`, without a first BOS.

    The template's special tokens will be tokens. Their spellings in the messages stay text.
    """
    template, swap, spelt = PLAIN, str, {}
    if tokenizer and tokenizer.chat_template:
        template, swap = tokenizer.chat_template, tokenizer.swap_specials  # type: ignore[assignment]
        ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        spelt = {name: tokenizer.decode([token]) for name, token in ids.items()}
    hidden = [{key: swap(text) for key, text in message.items()} for message in messages]
    try:
        text = _compiled(template).render(messages=hidden, add_generation_prompt=True, **spelt)
    except Exception as error:  # A template may raise anything.
        raise UserError(f"{where}: the tokenizer's chat template fails on it: {error}") from error
    return swap(text.removeprefix(spelt.get("bos_token", "")))
