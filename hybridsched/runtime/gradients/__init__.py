"""The gradients of a contraction with respect to its operands."""

from hybridsched.runtime.gradients.adjoints import adjoint_of, gradients, lazy_gradients

__all__ = ["adjoint_of", "gradients", "lazy_gradients"]
