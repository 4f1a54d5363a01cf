"""Products with a Matrix."""

from torch import Tensor

from llama_serve.backends.matrix import Matrix


def multiply(x: Tensor, matrix: Matrix) -> Tensor:
    return matrix.multiply(x)
