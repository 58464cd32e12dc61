"""Any model in EleutherAI's lm-evaluation-harness, under the name `langflow`.

python -m langflow_jax.harness --model langflow --model_args checkpoint=RUN --tasks lambada_openai
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from langflow_jax import api, plugins, schema
from langflow_jax.errors import UserError
from langflow_jax.evaluation.texts import split_pair
from langflow_jax.io import cache
from langflow_jax.model import Model
from langflow_jax.sampling import generate
from langflow_jax.sampling.prompts import Row, given_ids, ids_of, needed, until_end

try:
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
except ImportError as error:
    raise ImportError("This needs the harness: pip install 'langflow-jax[lm-eval]'") from error

log = logging.getLogger(__name__)

USUAL_TOKENS = 256
"""What the harness lets a model write, unless the task says otherwise."""


@register_model("langflow")
class HarnessModel(LM):
    """`estimator` and `draws` are `estimator` and `steps` of `Model.score`.

    The other options are those of `Model.sample`. Text is generated greedily, unless they or the
    task say otherwise, and by a masked model in the order of confidence.
    """

    def __init__(
        self,
        checkpoint: str | Model,
        plugin: str = "",
        estimator: str | None = None,
        draws: int | None = None,
        seed: int = 0,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **sampling: Any,
    ) -> None:
        super().__init__()
        plugins.load([plugin] if plugin else [])
        self.model = checkpoint if isinstance(checkpoint, Model) else api.load(checkpoint)
        self.tokenizer, spec = needed(self.model.tokenizer), self.model.spec
        self.length = spec.vocabulary.length
        # The harness passes a size of 1 where the user has given none.
        size = int(batch_size or 0) if str(batch_size).isdigit() else 0
        self.running: dict[str, Any] = {
            "seed": seed,
            "batch_size": size if size > 1 else max_batch_size,
        }
        self.scoring: dict[str, Any] = {"estimator": estimator, "steps": draws}
        ranked = {"sampler": "confidence"} if "confidence" in spec.samplers() else {}
        self.sampling: dict[str, Any] = ranked | sampling
        sampler = generate.choose(spec, **self.sampling).sampler
        self.greedy = {"temperature": 0} if "temperature" in schema.fields(type(sampler)) else {}

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        # The harness puts a space before an answer, which a response has not.
        space = " " if self.model.layout else ""
        texts = ((x.args[0], x.args[1].removeprefix(space)) for x in requests)
        pairs = [split_pair(*pair, self.model.checkpoint) for pair in texts]
        room = [self.length - len(own) - bool(self.model.layout) for _, own in pairs]
        if min(room, default=2) < 2:
            raise UserError(f"A continuation is too long for this model's rows of {self.length}.")
        given, owns = self._fitted([x for x, _ in pairs], room), [own for _, own in pairs]
        distinct = list(dict.fromkeys(map(tuple, given)))
        written = dict(
            zip(distinct, self._write(distinct, self.sampling | self.greedy), strict=True)
        )
        greedy = (
            np.array_equal(written[tuple(prompt)][len(prompt) :][: len(own)], own)
            for prompt, own in zip(given, owns, strict=True)
        )
        return list(zip(self._log_probabilities(given, owns).tolist(), greedy, strict=True))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """In windows that each follow BOS, as training rows do."""
        if self.model.layout:
            raise UserError("This model answers prompts, and has not learned plain text.")
        texts, size = [ids_of(x.args[0], self.tokenizer)[1:] for x in requests], self.length - 1
        windows = [
            (i, x[j : j + size]) for i, x in enumerate(texts) for j in range(0, len(x), size)
        ]
        given = [np.array([self.tokenizer.bos_id])] * len(windows)
        each = self._log_probabilities(given, [ids for _, ids in windows])
        return np.bincount(np.array([i for i, _ in windows], int), each, len(texts)).tolist()

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        texts, groups = [""] * len(requests), dict[str, list[int]]()
        for index, request in enumerate(requests):
            groups.setdefault(repr(request.args[1]), []).append(index)
        for indices in groups.values():
            contexts = [requests[index].args[0] for index in indices]
            for index, text in zip(
                indices, self._until(contexts, requests[indices[0]].args[1]), strict=True
            ):
                texts[index] = text
        return texts

    def _until(self, contexts: list[str], asked: dict[str, Any]) -> list[str]:
        most, layout = asked.get("max_gen_toks", USUAL_TOKENS), self.model.layout
        bare = [x if layout else x.rstrip(" ") for x in contexts]
        given = [given_ids(x, self.tokenizer, layout) for x in bare]
        usual = self.length - min(most, self.length // 2)
        # A model of pairs has seen long prompts with short responses.
        given = self._fitted(
            given, [len(x) if layout and len(x) < self.length else usual for x in given]
        )
        drawn = asked.get("do_sample", bool(asked.get("temperature")))
        names = {"temperature": "temperature", "top_p": "nucleus", "top_k": "top_k"}
        options = (
            {ours: asked[x] for x, ours in names.items() if x in asked} if drawn else self.greedy
        )
        stops = [asked["until"]] if isinstance(asked.get("until"), str) else asked.get("until", [])
        texts = []
        for context, start, prompt, row in zip(
            contexts, bare, given, self._write(given, options | self.sampling), strict=True
        ):
            row = until_end(row, len(prompt), self.tokenizer)[: len(prompt) + most]
            # Whether a token begins with a space shows only behind the others.
            before = generate.show(prompt, self.tokenizer)
            text = generate.show(row, self.tokenizer).removeprefix(before)
            text = text.removeprefix(context[len(start) :])
            for stop in filter(None, stops):
                text = text.partition(stop)[0]
            texts.append(text)
        return texts

    def _fitted(self, prompts: list[Row], room: list[int]) -> list[Row]:
        """As the harness's own models do, it drops the start of a context that is too long."""
        pairs = list(zip(prompts, room, strict=True))
        if cut := sum(len(ids) > size for ids, size in pairs):
            log.warning("%d of %d contexts lose their start, to fit a row.", cut, len(pairs))
        return [np.r_[ids[:1], ids[max(1, len(ids) - size + 1) :]] for ids, size in pairs]

    def _write(self, prompts: Sequence[Any], options: dict[str, Any]) -> list[Row]:
        samples = self.model.stream(prompts=prompts, **options, **self.running) if prompts else ()
        return [np.array(sample.tokens) for sample in samples]

    def _log_probabilities(self, prompts: list[Row], responses: list[Row]) -> np.ndarray:
        scored = [i for i, ids in enumerate(responses) if len(ids) or self.model.layout]
        found = np.zeros(len(responses))
        if scored:
            chosen: Any = [[each[i] for i in scored] for each in (responses, prompts)]
            result = self.model.score(chosen[0], prompts=chosen[1], **self.scoring, **self.running)
            if result.kind == "not_a_bound":
                log.warning("For this model these log probabilities are no bound.")
            found[scored] = -result.row_nats
        return found


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cache.keep_compiled_programs()
    cli_evaluate()
