"""The source of the kernel for products of different sizes. Needs no CuPy."""

from importlib import resources

from hybridsched.backends.gpu import tables
from hybridsched.model import ragged
from hybridsched.model.dtypes import DType

_FIELDS = "A", "A_ROW", "A_COLUMN", "B", "B_ROW", "B_COLUMN", "C", "ROWS", "DEPTH", "COLUMNS"


def render(dtype: DType) -> str:
    fields = "".join(f"#define FIELD_{name} {getattr(ragged, name)}\n" for name in _FIELDS)
    body = resources.files(__package__).joinpath("ragged.cu").read_text(encoding="utf-8")
    return f"{tables.render(dtype)}\n{fields}{body}"
