"""A training loop of your own, with any optax optimiser: python examples/own_loop.py"""

import jax
import optax

import langflow_jax


def train(config="quickstart:mdlm", overrides=None, steps=500):
    model, optimizer = langflow_jax.create(config, overrides), optax.lion(1e-3)
    params, buffers = model.variables()
    opt_state = optimizer.init(params)

    @jax.jit
    def update(params, buffers, opt_state, step, batch):
        gradient = jax.grad(model.loss, has_aux=True)
        grads, (buffers, metrics) = gradient(params, buffers, step, **batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), buffers, opt_state, metrics

    batches = langflow_jax.batches(config, overrides)
    for step, batch in zip(range(1, steps + 1), batches, strict=False):
        params, buffers, opt_state, metrics = update(params, buffers, opt_state, step, batch)
        if step % 100 == 0:
            print(f"step {step}: loss {metrics['loss']:.3f}")
    return model.with_variables(params, buffers)


if __name__ == "__main__":
    trained = train()
    print(trained.score(rows=64).nll, trained.sample(1)[0].text)
