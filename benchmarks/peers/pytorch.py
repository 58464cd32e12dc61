"""The peers' side of `compare.py`: their models, imported from the checkouts that the user names.

Neither repository has a training step that runs by itself, so `train` is an ordinary PyTorch one:
fused Adam, clipping, a foreach average, bfloat16 autocast on a GPU, and a DataLoader.
"""

import contextlib
import importlib
import json
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from timing import peak_resident_bytes, time_calls, wait_for_turn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def langflow(job: dict[str, Any]) -> tuple[Any, Callable]:
    """Their `eval-mode` model, and the loss of their paper."""
    sys.path.insert(0, job["checkout"])
    # Their evaluator's file imports its data pipeline and launcher too, which are not timed.
    for name in ("hydra", "lightning", "omegaconf", "duo"):
        sys.modules[name] = mock.MagicMock()
    config = importlib.import_module("langflow").LangFlowConfig(
        vocab_size=job["vocabulary"],
        model_length=job["length"],
        hidden_size=job["width"],
        n_blocks=job["blocks"],
        n_heads=job["heads"],
    )
    model = importlib.import_module("eval_ppl").LangFlowNLL(config)

    def loss(x: torch.Tensor, self_conditioned: bool) -> torch.Tensor:
        gumbel = model.proposal
        q = (torch.arange(len(x), device=DEVICE) + torch.rand(len(x), device=DEVICE)) / len(x)
        gamma = (gumbel.loc - gumbel.scale * torch.log(-q.clamp(1e-5, 1 - 1e-5).log())).detach()
        z, c = model._forward_diffusion(model._embed_tokens(x), gamma), None
        if self_conditioned:
            with torch.no_grad():
                first = model(noisy_embeds=z, timesteps=gamma, return_dict=False)
                c = model._embed_tokens(first.softmax(-1))
        logits = model(noisy_embeds=z, timesteps=gamma, x_self_cond=c, return_dict=False)
        terms = functional.cross_entropy(logits.flatten(0, 1), x.flatten(), reduction="none")
        rows = terms.view_as(x).mean(1)
        fitted = gumbel.entropy * torch.exp(-torch.exp((gumbel.loc - gamma) / gumbel.scale))
        return rows.mean() + (rows.detach() - fitted).square().mean()

    return model, loss


def mdlm(job: dict[str, Any]) -> tuple[Any, Callable]:
    """BD3-LM's class without its second stream, which is MDLM's network on PyTorch's attention."""
    sys.path.insert(0, f"{job['checkout']}/models")
    module, mask = importlib.import_module("hf.modeling_bd3lm"), job["vocabulary"]
    config = module.BD3LMConfig(
        vocab_size=mask + 1,
        model_length=job["length"],
        hidden_dim=job["width"],
        n_blocks=job["blocks"],
        n_heads=job["heads"],
        cond_dim=128,
        cross_attn=False,
        attn_backend="sdpa",
    )
    model = module.BD3LM(config)
    model.backbone.precision = torch.bfloat16

    def loss(x: torch.Tensor, self_conditioned: bool) -> torch.Tensor:
        q = (torch.arange(len(x), device=DEVICE) + torch.rand(len(x), device=DEVICE)) / len(x)
        t = 1e-3 + 0.999 * q
        masked = torch.rand(x.shape, device=DEVICE) < 0.999 * t[:, None]
        logits = model(torch.where(masked, mask, x), t, return_dict=False)[..., :mask]
        terms = functional.cross_entropy(logits.flatten(0, 1), x.flatten(), reduction="none")
        return (terms.view_as(x) * masked / t[:, None]).mean()

    return model, loss


def train(model: Any, loss: Callable, job: dict[str, Any]) -> Callable[[int], None]:
    rows = torch.from_numpy(np.load(job["data"])).long()
    loader = torch.utils.data.DataLoader(
        rows, job["rows"], shuffle=True, pin_memory=DEVICE == "cuda"
    )
    batches, params = iter(loader), list(model.train().parameters())
    average = [param.detach().clone() for param in params]
    optimizer = torch.optim.Adam(params, 3e-4, fused=True)
    loss = torch.compile(loss) if job.get("compile") else loss

    def step(number: int) -> None:
        fast = (
            torch.autocast("cuda", torch.bfloat16) if DEVICE == "cuda" else contextlib.nullcontext()
        )
        with fast:
            value = loss(next(batches).to(DEVICE, non_blocking=True), number % 4 == 0)
        value.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(average, params, 1e-4)

    return step


def main(job: dict[str, Any]) -> dict[str, Any]:
    model, loss = {"langflow": langflow, "mdlm": mdlm}[job["objective"]](job)
    # Their evaluator asks for TF32 on import. On a CPU both sides use full float32.
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
    if not job.get("compile"):
        wait_for_turn()
    model.to(DEVICE)
    step = train(model, loss, job) if job["work"] == "train" else None
    rows = torch.from_numpy(np.load(job["data"])[: job["rows"]]).long().to(DEVICE)

    if job["work"] == "product":
        shapes = (rows.numel(), job["width"]), (job["width"], 4 * job["width"])
        dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
        x, w = (torch.randn(shape, dtype=dtype, device=DEVICE) for shape in shapes)

    def call(number: int) -> None:
        if job["work"] == "product":
            torch.matmul(x, w)
        elif step:
            step(number)
        elif job["work"] == "sample":
            model.eval().generate_samples(job["rows"], num_steps=job["steps"])
        else:
            model.eval().compute_flow_nll(rows, job["steps"], "heun2", sc_chain_rule=True)
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    if job.get("compile"):
        time_calls(call, job | {"calls": 0})
        torch.cuda.empty_cache()
        wait_for_turn()
    times = time_calls(call, job)
    if DEVICE == "cuda":
        device, peak = torch.cuda.get_device_name(), torch.cuda.max_memory_allocated()
    else:
        device, peak = "cpu", peak_resident_bytes()
    return {"times": times, "peak_bytes": peak, "device": device}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
