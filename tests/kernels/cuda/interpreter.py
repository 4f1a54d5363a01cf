"""Importing this spares Triton's interpreter work that changes no result.

Most of the interpreter's time goes on working out the same few types for every operation. Here
Triton works out each once, and the answer is remembered. The arithmetic stays Triton's own.

Run as a module, it is `llama-serve` with that interpreter, which forked ranks inherit.
"""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
from triton import knobs
from triton.language import core
from triton.runtime import interpreter

from llama_serve import cli

builder, semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
block_fields, numpy_dtypes = {}, {}


@cache
def patch_for_good(function, patch=interpreter._patch_lang):
    """It patches all of triton.language for every call of a helper, so that others may compile."""
    patch(function)
    return SimpleNamespace(restore=lambda: None)


def find_numpy_dtype(type, find=interpreter._get_np_dtype):
    if type.name not in numpy_dtypes:
        numpy_dtypes[type.name] = find(type)
    return numpy_dtypes[type.name]


def init_block_type(self, element, shape, init=core.block_type.__init__):
    key = element.name, *[getattr(size, "value", size) for size in shape]
    if key not in block_fields:
        init(self, element, shape)
        block_fields[key] = vars(self)
    self.__dict__ = block_fields[key]


def init_tensor(self, handle, type, init=core.tensor.__init__):
    if not hasattr(type, "tensor_fields"):
        init(self, None, type)
        type.tensor_fields = vars(self)
    self.__dict__ = {**type.tensor_fields, "handle": handle}


def remember_conversions(convert):
    """`convert` casts and broadcasts two operands, by rules that do not read a tensor's values."""
    examples = {}

    def convert_alike(lhs, rhs, *flags, **options):
        key = describe(lhs), describe(rhs), flags, *options.items()
        if key not in examples:
            examples[key] = convert(lhs, rhs, *flags, **options)
        left, right = examples[key]
        return make_like(left, lhs), make_like(right, rhs)

    return convert_alike


def describe(operand):
    return operand.type.name if isinstance(operand, core.tensor) else repr(operand)


def make_like(example, operand):
    if not isinstance(operand, core.tensor):
        return example  # It was made from the same number.
    if operand.dtype.name != example.dtype.name:
        operand = semantic.cast(operand, example.dtype)
    if operand.type.name == example.type.name:
        return operand
    data = np.empty(example.handle.data.shape, example.handle.data.dtype)
    data[...] = operand.handle.data
    return core.tensor(interpreter.TensorHandle(data, example.handle.dtype), example.type)


if knobs.runtime.interpret:
    # It checks for overflows, and ignores what it finds.
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang = patch_for_good
    interpreter._get_np_dtype = find_numpy_dtype
    core.block_type.__init__, core.tensor.__init__ = init_block_type, init_tensor
    for name in ("binary_op_type_checking_impl", "broadcast_impl_value"):
        setattr(semantic, name, remember_conversions(getattr(semantic, name)))

if __name__ == "__main__":
    cli.main()
