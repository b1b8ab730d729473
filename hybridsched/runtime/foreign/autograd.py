"""A contraction as a node of PyTorch's autograd graph."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from hybridsched.errors import InputError
from hybridsched.model.subscripts import Subscripts
from hybridsched.runtime.arrays import Blocked, Resident
from hybridsched.runtime.binding import Progress
from hybridsched.runtime.call import Call
from hybridsched.runtime.calls import Bind, bind
from hybridsched.runtime.foreign.dlpack import exported, imported, is_tracked
from hybridsched.runtime.gradients import gradients
from hybridsched.runtime.gradients.stepwise import Steps
from hybridsched.runtime.request import Options

_SHORT_S = 2e-4


class Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """Only the operands are saved: the backward pass makes the intermediates again."""

    @staticmethod
    def forward(context: Any, bound: Bind, progress: Progress, *values: Any) -> Any:
        if any(isinstance(each, Resident | Blocked) for each in values):
            raise InputError(
                "autograd cannot follow a contraction with a resident or a block tensor; "
                "detach the other operands, or use plan.vjp"
            )
        call, arrays = bound(imported(values), None)
        context.call = _steady(call, arrays)
        context.save_for_backward(*[x if isinstance(x, torch.Tensor) else None for x in values])
        context.others = [
            None if isinstance(x, torch.Tensor) else y for x, y in zip(values, arrays)
        ]
        return exported(call(arrays, None, progress), "torch")

    @staticmethod
    def backward(context: Any, cotangent: Any) -> tuple[Any, ...]:
        values = [y if x is None else x for x, y in zip(context.saved_tensors, context.others)]
        wanted = tuple([i for i, needed in enumerate(context.needs_input_grad[2:]) if needed])
        if is_tracked([cotangent, *values]):
            made = _tracked(context.call, values, cotangent, wanted)
        else:
            *arrays, weights = imported([*values, cotangent])
            made = [exported(x, "torch") for x in gradients(context.call, arrays, weights, wanted)]
        found = {i: each.to(values[i].device) for i, each in zip(wanted, made)}
        return None, None, *map(found.get, range(len(values)))


def _steady(call: Call, arrays: Sequence[Any]) -> Call:
    """Short work keeps to one kind of device: `gradcheck` wants the same bits from every pass."""
    if call.options.device != "auto" or not call.rivals or call.rivals[0].predicted_s > _SHORT_S:
        return call
    if (steady := call.adjoints.get("steady")) is None:
        options = replace(call.options, device=call.rivals[0].routes[0].device.kind)
        steady = call.adjoints["steady"] = Call(call.expression, arrays, None, options, call.tree)
    return steady


def _tracked(
    call: Any, values: Sequence[Any], cotangent: Any, wanted: tuple[int, ...]
) -> list[Any]:
    """For higher derivatives, each step is a node of the graph in its turn."""

    def contract(subscripts: Subscripts, operands: Sequence[Any], options: Options) -> Any:
        return Differentiable.apply(functools.partial(bind, subscripts, options), None, *operands)

    made = Steps(call, call.dtype, wanted, math.inf).run(contract, values, cotangent.conj())
    return [
        (each.conj() if values[i].is_complex() else each.real).to(values[i].dtype)
        for i, each in zip(wanted, made)
    ]
