"""Lists of prompts, and given text that is tokenised as it is within the finished text."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats
from support import every_objective, full, module, random_model, tokens_of

from langflow_jax.data import get_tokenizer
from langflow_jax.data.subwords import train_sentencepiece
from langflow_jax.errors import UserError
from langflow_jax.model import Model
from langflow_jax.models.base import Batch
from langflow_jax.parallel import randomness
from langflow_jax.sampling import generate, healing, prompts

XLMR = "FacebookAI/xlm-roberta-base"
TOKENIZERS = [
    "trained",
    "openai-community/gpt2",
    pytest.param("FacebookAI/roberta-base", marks=pytest.mark.slow),
    "google-bert/bert-base-uncased",
    pytest.param("google-t5/t5-small", marks=pytest.mark.slow),
]


@functools.cache
def tokenizer_of(name):
    if name != "trained":
        return get_tokenizer(name)
    words = ["the", "cat", "saw", "a", "dog.", "catch", "cats", "cattle", "elephant", "walking"]
    return train_sentencepiece(map(" ".join, np.random.default_rng(0).choice(words, (300, 8))), 320)


def speaking(name, **options):
    tokenizer = tokenizer_of("trained")
    model = random_model(name, tokenizer.vocab_size, 12, **options)
    return Model(dataclasses.replace(model.checkpoint, tokenizer=tokenizer))


def allows(template, ids, order):
    """Whether a row with these ids can come from the template."""
    for start, spellings in template.openings:
        fits = (
            tuple(ids[start : start + len(x)]) == x
            and low <= order.ranks[ids[start + len(x)]] < high
            for x, (low, high) in spellings.items()
        )
        if not any(fits):
            return False
    return all(x in (-1, y) for x, y in zip(template.ids, ids, strict=False))


def prompted(name):
    """A tokenizer, a model's settings and a length."""
    tokenizer, spec = tokenizer_of(name), random_model("mdlm").spec
    vocabulary = dataclasses.replace(spec.vocabulary, size=tokenizer.vocab_size)
    return tokenizer, dataclasses.replace(spec, vocabulary=vocabulary), 32


@pytest.mark.parametrize("name", [*TOKENIZERS, pytest.param(XLMR, marks=pytest.mark.slow)])
def test_the_finished_texts_own_tokens_are_possible_wherever_it_is_cut(name):
    model, text = prompted(name), "the cat saw a dog. the elephant"
    whole, order = prompts.ids_of(text, model[0]).tolist(), healing.alphabetical(model[0])
    for end in range(1, len(text)):
        assert allows(prompts.for_prompt(text[:end], *model, None), whole, order), text[:end]


@pytest.mark.parametrize("name", [*TOKENIZERS, pytest.param(XLMR, marks=pytest.mark.slow)])
def test_text_around_a_gap_has_the_finished_texts_own_tokens(name):
    tokenizer, *_ = model = prompted(name)
    whole = prompts.ids_of("the cat saw a dog.", tokenizer).tolist()
    gaps = {"the cat saw a {1}.": len(whole) - 2, "the cat{1} a dog.": 3, "the {1} saw a dog.": 2}
    for pattern, gap in gaps.items():
        template = prompts.for_infill(pattern, *model)
        assert template.ids.tolist() == [*whole[:gap], -1, *whole[gap + 1 :]]
        assert allows(template, whole, healing.alphabetical(tokenizer))
    ending = prompts.for_infill("the{1}ing", *model).ids[3:]
    assert tokenizer.decode([*whole[:3], *ending]).endswith("cating")


@pytest.mark.slow
def test_a_last_word_is_spelt_by_the_models_own_probabilities():
    model = speaking("ar", spread=0.3)
    tokenizer, pieces = model.tokenizer, model.tokenizer.pieces()
    typed = prompts.ids_of("the catt", tokenizer)
    assert [pieces[x] for x in typed[1:]] == ["the", " cat", "t"]
    p = np.float64(jax.nn.softmax(full(module(model).next_tokens(np.pad(typed, (0, 8))[None]))[0]))
    exact = {(x,): p[1, x] for x, piece in enumerate(pieces) if piece.startswith(" catt")}
    ends = (x for x, piece in enumerate(pieces) if piece.startswith("t"))
    exact |= {(typed[2], x): p[1, typed[2]] * p[2, x] for x in ends}

    rows = tokens_of(model.sample(4096, prompt="the catt"))
    counts = np.array([(rows[:, 2 : 2 + len(x)] == x).all(1).sum() for x in exact])
    expected = 4096 * np.array(list(exact.values())) / sum(exact.values())
    assert counts.sum() == 4096 and {len(x) for x in exact} == {1, 2}
    pooled = ([x[0], x[1:].sum()] for x in (counts, expected))
    assert stats.chisquare(*pooled).pvalue > 1e-4


@pytest.mark.parametrize("name", every_objective())
def test_samples_begin_with_their_prompts_whatever_the_batch(name):
    model, given = speaking(name), ["the ca", "the cat saw ", "", "a eleph", "dog.", "a<", "aé"]
    samples = model.sample(2, prompts=given, steps=4)
    assert all(x.text.startswith(given[i // 2]) for i, x in enumerate(samples))
    assert samples == model.sample(2, prompts=given, steps=4, batch_size=4)
    if not model.spec.objective.left_to_right:
        for sample in model.sample(8, infill="the {1} saw a {1}.", steps=4):
            words = [model.tokenizer.pieces()[x] for x in sample.tokens[1:7]]
            assert words[2:4] == [" saw", " a"] and words[1][0] == words[4][0] == " "


def test_a_words_spelling_does_not_depend_on_how_many_another_prompt_has():
    model, given = speaking("ar"), ["the ", "the catt"]
    order = healing.alphabetical(model.tokenizer)
    assert len(order.last_word(prompts.ids_of(given[1], model.tokenizer).tolist()).spellings) > 1
    apart, together = (model.sample(8, prompts=given, batch_size=size) for size in (8, 16))
    assert apart == together


def test_a_fallback_bytes_name_is_not_taken_for_text():
    tokenizer = tokenizer_of("trained")
    ids = prompts.ids_of("the <", tokenizer).tolist()
    assert healing.alphabetical(tokenizer).last_word(ids) is None


def test_prompts_of_unequal_lengths_share_one_program():
    model = random_model("mdlm", 7)
    before = generate.sample_batch._cache_size()
    rows = tokens_of(model.sample(prompts=[[1], [2, 3, 4], [], [5, 6]] * 2, batch_size=2, steps=3))
    assert generate.sample_batch._cache_size() == before + 1
    assert [rows[0, :1].tolist(), rows[5, :3].tolist()] == [[1], [2, 3, 4]]
    assert_array_equal(rows[1], model.sample(2, prompt=[2, 3, 4], batch_size=2, steps=3)[1].tokens)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mdlm", "langflow_plus"])
def test_a_model_of_padded_rows_writes_their_lengths_and_sees_no_padding(name):
    checkpoint = random_model(name, 5, 8).checkpoint
    vocabulary = dataclasses.replace(checkpoint.spec.vocabulary, lengths=(3, 5, 5, 8), end_id=4)
    spec = dataclasses.replace(checkpoint.spec, vocabulary=vocabulary)
    spec = type(spec).from_dict(json.loads(json.dumps(spec.to_dict())))
    runner, how = (
        Model(dataclasses.replace(checkpoint, spec=spec)).runner(),
        generate.choose(spec, steps=4),
    )
    (rows,) = generate.samples(dataclasses.replace(runner, batch_size=256), 256, how)
    batch = Batch(rows, None, randomness.sample_keys(0, np.arange(256)))
    sizes = np.array(prompts.draw_lengths(batch, how.lengths)).sum(1)
    assert stats.chisquare(np.bincount(sizes)[[3, 5, 8]], [64, 128, 64]).pvalue > 1e-4
    assert (rows[np.arange(8) >= sizes[:, None] - 1] == 4).all()
    prompted = batch._replace(given=np.tile(np.arange(8) < 5, (256, 1)))
    assert prompts.draw_lengths(prompted, how.lengths).all()

    real = np.arange(8) < sizes[:, None]
    network, level = spec.bind(runner.weights, real=real), np.zeros(256)
    masked = module(Model(checkpoint)).features(batch._replace(mask=real), level)
    np.testing.assert_allclose(network.features(batch, level), masked, atol=1e-5)


def test_a_text_ends_at_berts_separator():
    tokenizer = tokenizer_of("google-bert/bert-base-uncased")
    row = np.array([tokenizer.bos_id, 1996, 4937, tokenizer.sep_id, 1996])
    assert prompts.until_end(row, 1, tokenizer).tolist() == row[:3].tolist()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompts": [[1], [1] * 6]}, "Prompt 2: The prompt takes 6"),
        ({"prompts": [[1], [9]]}, "Prompt 2: The id 9"),
        ({"prompts": []}, "empty"),
        ({"prompts": "abc"}, "list of prompts"),
        ({"prompts": [[1]], "prompt": [1]}, "not both"),
        ({"prompt": ["a", "b"]}, "Several texts go in `prompts`"),
        ({"prompts": [[1]], "top_k": -1}, "top_k"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(UserError, match=cause):
        random_model("mdlm").sample(**options)
