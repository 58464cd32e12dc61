"""Solvers, given tokens, guidance and editing, on the reference model of a Markov chain."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from chain import transition_divergence
from numpy.testing import assert_array_equal
from support import CHAIN, random_model, reference, tokens_of

import langflow_jax
from langflow_jax.config import OptimizerConfig
from langflow_jax.errors import UserError
from langflow_jax.models.base import Vocabulary
from langflow_jax.parallel import randomness
from langflow_jax.parallel.sharding import MeshConfig, make_mesh
from langflow_jax.training.state import initial_state

TRANSITION = reference("langflow_tiny/io")["transition"]
ROWS = np.load(CHAIN / "rows.npy")


@pytest.fixture(scope="module")
def model():
    return langflow_jax.load(CHAIN)


@pytest.mark.parametrize("calls", [8, 16])
@pytest.mark.slow
def test_the_default_sampler_needs_half_the_published_calls(model, calls):
    ours = transition_divergence(tokens_of(model.sample(2048, steps=calls)))
    published = transition_divergence(
        tokens_of(model.sample(2048, steps=2 * calls, sampler="euler"))
    )
    assert ours < published + 0.01


def test_a_sample_depends_only_on_the_seed_and_its_number(model):
    many = model.sample(7, steps=4, sampler="ancestral", seed=3)
    assert model.sample(5, steps=4, sampler="ancestral", seed=3, batch_size=2) == many[:5]
    assert model.sample(7, steps=4, sampler="ancestral", seed=4) != many


def test_no_sample_shares_its_noise_with_the_first_weights(model):
    mesh, seed = make_mesh(MeshConfig()), 0
    table = initial_state(model.spec, OptimizerConfig(), mesh, seed, {}).params["embedding"]
    start_keys, _ = randomness.split(randomness.sample_keys(seed, jnp.arange(4)), 2)
    noise = randomness.normal(start_keys, *table.shape).reshape(4, -1)
    assert abs(np.corrcoef(table.ravel(), noise)[0, 1:]).max() < 0.2


def test_infilling_follows_the_chain_on_both_sides(model):
    """Total variation from the true conditional, beside that of heeding one neighbour only."""
    distances = []
    for row in ROWS[:4]:
        template = np.where(np.isin(np.arange(16), (3, 9)), -1, row)
        samples = tokens_of(model.sample(256, steps=32, infill=template))
        assert (samples == row)[:, template >= 0].all()
        for gap in (3, 9):
            left, right = TRANSITION[row[gap - 1]], TRANSITION[:, row[gap + 1]]
            rivals = np.stack([np.bincount(samples[:, gap], minlength=16), left, right])
            truth = left * right / (left @ right)
            distances.append(abs(rivals / rivals.sum(1, keepdims=True) - truth).sum(1) / 2)
    ours, left_only, right_only = np.mean(distances, 0)
    assert ours < 0.2 < 0.35 < min(left_only, right_only)


def test_a_guide_steers_by_its_gradient(model):
    wanted = (np.arange(16) < 4)[:, None]

    def guide(prediction):
        return 2 * prediction.expect(wanted).sum((1, 2))

    plain, guided = (tokens_of(model.sample(128, steps=16, guide=g)) for g in (None, guide))
    assert (guided < 4).mean() > (plain < 4).mean() + 0.2


def test_temperature_and_warmth_change_the_statistics(model):
    def likelihood(**options):
        rows = tokens_of(model.sample(256, steps=16, **options))
        return np.log(TRANSITION[rows[:, :-1], rows[:, 1:]]).mean()

    plain = likelihood()
    assert likelihood(temperature=0.7) > plain + 0.05
    assert abs(likelihood(warmth=3.0) - plain) > 0.01


def test_encoding_gives_noise_that_decodes_to_the_text(model):
    latents = np.stack([model.encode(row) for row in ROWS[:16]])
    assert abs(latents.mean()) < 0.05
    assert latents.std() == pytest.approx(1, abs=0.05)
    assert (tokens_of(map(model.decode, latents)) == ROWS[:16]).mean() >= 0.99


def test_interpolation_runs_from_one_text_to_the_other(model):
    path = tokens_of(model.interpolate(ROWS[0], ROWS[1], 5))
    assert_array_equal(path[[0, -1]], ROWS[:2])
    assert (path[1] == ROWS[0]).mean() > (path[3] == ROWS[0]).mean()


def test_rewriting_changes_more_as_it_gets_stronger(model):
    kept = [(tokens_of(model.rewrite(ROWS[0], x, 64)) == ROWS[0]).mean() for x in (0, 0.1, 0.5, 1)]
    assert kept[0] == 1 > kept[1] > kept[2] + 0.2 > kept[3] + 0.4


@pytest.mark.parametrize("name", ["mdlm", "sedd_absorb", "duo", "d3pm_absorb", "langflow_plus"])
def test_given_tokens_come_back_unchanged(name):
    samples = tokens_of(random_model(name).sample(32, steps=3, infill=[4, -1, -1, 0, -1, 2]))
    assert (samples[:, [0, 3, 5]] == [4, 0, 2]).all()
    assert samples.max() < 5
    assert all(len(set(column)) > 1 for column in samples[:, [1, 2, 4]].T)


@pytest.mark.parametrize("name", ["ar", "bd3lm"])
def test_left_to_right_models_continue_a_prompt_to_any_length(name):
    model = random_model(name)
    samples = tokens_of(model.sample(8, prompt=[4, 0, 2, 2, 1], length=21))
    assert samples.shape == (8, 21)
    assert (samples[:, :5] == [4, 0, 2, 2, 1]).all()
    assert samples.max() < 5
    with pytest.raises(UserError, match="cannot infill"):
        model.sample(infill=[1, -1, 2])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sampler": "beam"}, "choose dpm"),
        ({"steps": 0}, "positive"),
        ({"length": 17}, "longer than the 16"),
        ({"nucleus": 0.9}, "no sampling option 'nucleus'"),
        ({"sampler": "euler", "noise": 0.5}, "ancestral"),
        ({"prompt": "text"}, "no tokenizer"),
        ({"prompt": [16]}, "outside the vocabulary"),
        ({"prompt": [1] * 16}, "leaves none"),
        ({"infill": [1, 2]}, "no gap"),
        ({"label": "a"}, "without labels"),
        ({"guidance": 2.0}, "needs a label"),
    ],
)
def test_a_bad_request_names_its_cause(model, options, cause):
    with pytest.raises(UserError, match=cause):
        model.sample(**options)


def test_a_uniform_state_model_may_draw_the_tokenizers_mask_token():
    checkpoint = random_model("duo").checkpoint
    spec = dataclasses.replace(checkpoint.spec, vocabulary=Vocabulary(5, 6, mask_id=2))
    model = langflow_jax.Model(dataclasses.replace(checkpoint, spec=spec))
    assert (tokens_of(model.sample(32, steps=1)) == 2).any()


def test_only_a_flow_can_be_edited():
    with pytest.raises(UserError, match="mdlm has none"):
        random_model("mdlm").encode(jnp.arange(4))
