"""Times a peer that a PyTorch user could pick, on one job. Runs in any Python that has torch."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from attnlab.timing import median_seconds
from attnlab.workers import serve
from benchmarks.peers.jobs import Case, Job

ON_GPU = torch.cuda.is_available()


def wait(result: Any) -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def compiled(function: Any) -> Any:
    return torch.compile(function, dynamic=False) if ON_GPU else function


def memory() -> dict[str, float]:
    return {"peak_mb": torch.cuda.max_memory_allocated() / 1e6} if ON_GPU else {}


def attention_of(job: Job) -> Callable:
    """The contestant's attention, as a function of q, k and v of shape [batch, heads, length, dim]."""
    case = job.case
    ids = torch.tensor(job.segment_ids or [])
    index = torch.arange(job.case.length)
    grouped = case.heads != case.key_heads
    if job.contestant == "flex":
        build = torch.compile(create_block_mask)  # else it makes the full mask
        blocks = build(lambda b, h, i, j: case.mask(i, j, ids), None, None, case.length, case.length, index.device)
        return lambda *qkv: flex_attention(*qkv, block_mask=blocks, enable_gqa=grouped)
    mask = None if case.is_dense else case.mask(index[:, None], index, ids)

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if job.contestant == "torch-cudnn" else contextlib.nullcontext():
            return functional.scaled_dot_product_attention(*qkv, mask, is_causal=mask is None, enable_gqa=grouped)

    return attend


def prepare_attention(job: Job) -> Callable[[], dict[str, Any]]:
    """Compiles and checks both passes, and gives a function that times them."""
    case = job.case
    attend = attention_of(job)
    attend = compiled(attend) if job.contestant == "flex" else attend
    q, k, v, d_out = (
        torch.randn(case.batch, case.length, heads, case.dim, dtype=getattr(torch, case.dtype)).transpose(1, 2)
        for heads in (case.heads, case.key_heads, case.key_heads, case.heads)
    )
    qkv = [x.requires_grad_() for x in (q, k, v)]

    def both_passes() -> Any:
        return torch.autograd.grad(attend(*qkv), qkv, d_out)

    both_passes()

    # The check is of the last queries of one head.
    last = torch.arange(case.length - 64, case.length)
    scores = q[0, 0, last].float() @ k[0, 0].float().T * case.dim**-0.5
    mask = case.mask(last[:, None], torch.arange(case.length), torch.tensor(job.segment_ids or []))
    expected = scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v[0, 0].float()
    if not (attend(*qkv)[0, 0, last] - expected).norm() <= 1e-2 * expected.norm():
        raise AssertionError("The output differs from plain attention's.")

    def measure() -> dict[str, Any]:
        forward = median_seconds(lambda: attend(*qkv), wait)
        both = median_seconds(both_passes, wait)
        return {"forward_ms": forward * 1e3, "both_ms": both * 1e3, **memory()}

    return measure


def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Layer(nn.Module):
    """One block of a Llama-shaped model."""

    def __init__(self, case: Case, attend: Callable) -> None:
        super().__init__()
        width = case.heads * case.dim
        self.heads = case.heads
        self.attend = attend
        self.to_qkv = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.to_hidden = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 2 * case.hidden, bias=False))
        self.to_output = nn.Linear(width, width, bias=False)
        self.from_hidden = nn.Linear(case.hidden, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).transpose(1, 3).unbind(2)
        q = rope(q, cos, sin)
        k = rope(k, cos, sin)
        x = x + self.to_output(self.attend(q, k, v).transpose(1, 2).flatten(2))
        gate, value = self.to_hidden(x).chunk(2, dim=-1)
        return x + self.from_hidden(functional.silu(gate) * value)


def prepare_training(job: Job) -> Callable[[], dict[str, Any]]:
    """The baseline of a PyTorch user: compiled layers on a GPU, fused AdamW, and the full logits."""
    case = job.case
    attend = attention_of(job)
    dtype = getattr(torch, case.dtype)
    width = case.heads * case.dim
    table = nn.Parameter(0.02 * torch.randn(case.vocabulary, width))
    norm = nn.RMSNorm(width)
    layers = [Layer(case, attend) for _ in range(case.layers)]
    weights = [table, *nn.ModuleList([norm, *layers]).parameters()]
    optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)
    layers = [compiled(layer) for layer in layers]
    head = compiled(lambda x, targets: functional.cross_entropy((norm(x) @ table.T).flatten(0, 1).float(), targets))
    angles = torch.outer(torch.arange(case.length), 1e4 ** -(torch.arange(0, case.dim, 2) / case.dim))
    cos, sin = angles.cos(), angles.sin()
    tokens = torch.randint(case.vocabulary, (case.batch, case.length + 1))

    def step(depth: int = case.layers) -> None:
        with torch.autocast(table.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            x = functional.embedding(tokens[:, :-1], table).to(dtype)
            for layer in layers[:depth]:
                x = layer(x, cos, sin)
            loss = head(x, tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    # One layer compiles all the code, and takes little of the memory that other workers need in the meantime.
    step(depth=1)
    if ON_GPU:
        torch.cuda.empty_cache()
    return lambda: {"step_ms": median_seconds(step, wait) * 1e3, **memory()}


def prepare(job: Job) -> Callable[[], dict[str, Any]]:
    return prepare_training(job) if job.case.layers else prepare_attention(job)


if __name__ == "__main__":
    torch.set_default_device("cuda" if ON_GPU else "cpu")
    serve(prepare)
