"""The training states that are saved."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

MODEL = "distilbert/distilgpt2"
TRAINABLE_SHARE = 0.01
PATH = Path(__file__).resolve().parents[2] / "build" / "bench" / "distilgpt2-adam.pt"


def make() -> Path:
    """The stored state, which is kept for later runs."""
    if PATH.exists():
        return PATH
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    optimizer = torch.optim.Adam(model.parameters())
    # Every position is used, so that no part of Adam's state is left at zero.
    tokens = torch.randint(model.config.vocab_size, (1, model.config.n_positions))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    PATH.parent.mkdir(parents=True, exist_ok=True)
    unfinished = PATH.with_suffix(".part")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, unfinished)
    os.sync()
    return unfinished.rename(PATH)


def stored(copies: int = 1) -> dict:
    """Views of the file, which `scaled` and `blank` turn into private memory."""
    if copies == 1:
        return torch.load(PATH, mmap=True)
    return {f"copy{index}": stored() for index in range(copies)}


def factors(copies: int) -> float | dict[str, float]:
    """What makes the copies differ."""
    return 1 if copies == 1 else {f"copy{index}": index + 1 for index in range(copies)}


def scaled(state: dict, factor: float | dict[str, float]) -> dict:
    if isinstance(factor, dict):
        return {name: scaled(state[name], factor[name]) for name in state}
    return _rebuilt(state, lambda tensor: tensor * factor, {})


def blank(state: dict) -> dict:
    """Something to load into: touched, and equal to nothing."""
    return _rebuilt(state, lambda tensor: torch.full_like(tensor, math.nan), {})


def tensors(state: Any) -> list[torch.Tensor]:
    """Tied ones count once."""
    return list({tensor.data_ptr(): tensor for tensor in _leaves(state)}.values())


def flat(state: dict) -> dict[str, torch.Tensor]:
    """For a library that knows no tied tensors, and would store them twice."""
    return {str(index): tensor for index, tensor in enumerate(tensors(state))}


def nested(found: dict[str, torch.Tensor], like: dict) -> dict:
    """Undoes `flat`."""
    by_address = {tensor.data_ptr(): found[name] for name, tensor in flat(like).items()}
    return _rebuilt(like, lambda tensor: by_address[tensor.data_ptr()], {})


def size(state: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors(state))


def is_same(found: Any, expected: Any, factor: Any = 1) -> bool:
    """Whether `found` is `expected`, with its tensors scaled."""
    if isinstance(expected, torch.Tensor):
        is_alike = isinstance(found, torch.Tensor) and found.dtype == expected.dtype
        return is_alike and found.equal(expected if factor == 1 else expected * factor)
    if isinstance(expected, dict):
        each = factor if isinstance(factor, dict) else dict.fromkeys(expected, factor)
        return found.keys() == expected.keys() and all(
            is_same(found[key], expected[key], each[key]) for key in expected
        )
    return found == expected


def fine_tuning() -> Iterator[dict]:
    """The state after each step of Adam, on random gradients for biases, layer norms and adapters."""
    torch.manual_seed(0)
    base = scaled(stored()["model"], 1)
    matrices = {name: tensor for name, tensor in base.items() if ".h." in name and tensor.dim() == 2}
    trainable = [tensor for tensor in base.values() if tensor.dim() == 1]
    frozen = size(base) - size(trainable)
    missing = frozen * TRAINABLE_SHARE / (1 - TRAINABLE_SHARE) - size(trainable)
    rank = math.ceil(missing / sum(sum(matrix.shape) * matrix.itemsize for matrix in matrices.values()))
    weights = {}
    for name, tensor in base.items():
        weights[name] = tensor
        if name in matrices:
            rows, columns = tensor.shape
            adapter = {f"{name}_down": torch.randn(rows, rank), f"{name}_up": torch.zeros(rank, columns)}
            weights |= adapter
            trainable += adapter.values()
    optimizer = torch.optim.Adam(trainable)
    while True:
        for tensor in trainable:
            tensor.grad = torch.randn_like(tensor)
        optimizer.step()
        optimizer.zero_grad()
        yield {"model": weights, "optimizer": optimizer.state_dict()}


def _rebuilt(value: Any, change: Callable, made: dict[int, torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        if value.data_ptr() not in made:
            made[value.data_ptr()] = change(value)
        return made[value.data_ptr()].detach()  # As in a state_dict: tied tensors share memory, not identity.
    if isinstance(value, dict):
        return type(value)((key, _rebuilt(item, change, made)) for key, item in value.items())
    return [_rebuilt(item, change, made) for item in value] if isinstance(value, list) else value


def _leaves(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
