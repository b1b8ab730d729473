"""Every kernel on shapes that straddle its tiles, against einsum."""

import shutil
import subprocess

import numpy as np
import pytest
from block_strategies import DTYPES, assert_close, random_tensor

import hybridsched as hs
from hybridsched.backends.gpu import block_source
from hybridsched.cost import blocks as block_costs
from hybridsched.model.blocks.program import DIRECT, DOT, LARGE, MEDIUM, SMALL, THIN
from hybridsched.runtime import calls

TILES = {"small": SMALL, "medium": MEDIUM, "large": LARGE}
PRODUCTS = {
    "ab,bc->ac": {"a": [131, 1, 33], "b": [17, 2, 50], "c": [70, 9, 129]},
    "ba,cb->ca": {"a": [65, 30], "b": [3, 1, 97], "c": [16, 135]},
    "axby,ycxd->dabc": {"a": [7, 2], "b": [5, 19], "c": [3], "d": [14, 1], "x": [3, 18], "y": [5]},
    "axb,bcx->ac": {"a": [130], "x": [3, 1], "b": [290, 140], "c": [20]},
    "zab,bzc->azc": {"z": [3, 1], "a": [40], "b": [21, 4], "c": [10, 34]},
}
SPECIAL = [
    (
        "thin",
        "xsab,xyst->ytab",
        {"x": [3, 1], "y": [1, 2, 7], "s": [1, 2], "t": [1], "a": [70, 3], "b": [67]},
    ),
    ("thin", "axb,xy->bya", {"x": [3, 30], "y": [1, 4], "a": [70, 53], "b": [21]}),
    ("thin", "ab,a->ab", {"a": [5, 2], "b": [700]}),
    ("direct", "ab,b->ab", {"a": [5, 70], "b": [300, 2]}),
    ("direct", "zab,zbc->zac", {"z": [90, 2], "a": [3, 2], "b": [2, 4], "c": [3]}),
    ("dot|small|medium", "abc,bac->", {"a": [30, 7], "b": [20, 11], "c": [9, 1]}),
    ("dot|small|medium", "sab,tba->st", {"s": [2, 1], "t": [2], "a": [70, 7], "b": [61]}),
    ("dot", "sab,tab->st", {"s": [1, 3, 4], "t": [2, 1], "a": [300, 1, 7], "b": [61, 2]}),
    ("dot", "zasb,zbat->tzs", {"z": [2], "s": [1], "t": [1, 3], "a": [90, 33], "b": [101]}),
    ("large|medium|small", "ab,bc->ac", {"a": [35], "b": [1500, 900], "c": [20]}),
]


def checked_kernels(equation, sizes, dtype, device):
    rng, terms = np.random.default_rng(0), equation.split("->")[0].split(",")
    legs = {label: hs.Leg.plain(each) for label, each in sizes.items()}
    tensors, dense = zip(*(random_tensor(rng, [legs[x] for x in t], dtype, kept=1) for t in terms))
    expected = np.einsum(equation, *(x.astype(complex) for x in dense), optimize=True)
    plan = hs.plan(equation, *tensors, device=device)
    for _ in range(3):  # launched, recorded, replayed
        assert_close(plan(*tensors), expected)
    return plan.report().steps[0].kernels


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("equation", PRODUCTS)
def test_products(equation, dtype, device):
    checked_kernels(equation, PRODUCTS[equation], dtype, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kernel", "equation", "sizes"), SPECIAL)
def test_special_shapes_get_their_kernels(kernel, equation, sizes, dtype, device):
    used = checked_kernels(equation, sizes, dtype, device)
    assert any(each in used for each in kernel.split("|"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_cpu_products_beyond_one_panel(dtype):
    sizes = {"a": [1600, 5], "b": [790, 3], "c": [300]}
    assert "large" in checked_kernels("ab,cb->ac", sizes, dtype, "cpu")


@pytest.mark.parametrize(("side", "kernel"), [(3, "dot"), (4, "large")])
def test_the_cpu_packs_nothing_for_a_long_sum_into_a_spin_operator(side, kernel):
    sizes = {"s": [side], "t": [3], "a": [40, 7], "b": [61]}
    assert kernel in checked_kernels("asb,atb->st", sizes, "float64", "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile", "dtype"), [(x, y) for x in TILES for y in DTYPES if x != "large" or "float" in y]
)
@pytest.mark.parametrize("kernels", block_source.TENSOR_CORES)
def test_each_tile_for_each_kind_of_card(kernels, tile, dtype, monkeypatch):
    monkeypatch.setenv(block_source.SETTING, kernels)
    monkeypatch.setattr(block_costs, "GPU_TILES", (TILES[tile],))
    calls.recent.clear()
    for equation, sizes in (*PRODUCTS.items(), SPECIAL[-1][1:]):
        assert tile in checked_kernels(equation, sizes, dtype, "gpu")


def test_cards_get_the_kernels_that_they_can_run(monkeypatch):
    capabilities = (7, 5), (8, 0), (8, 9), (9, 0), (12, 0)
    assert [block_source.tensor_cores(each) for each in capabilities] == [0, 80, 0, 90, 0]
    monkeypatch.setenv(block_source.SETTING, "sm_80")
    assert [block_source.tensor_cores(each) for each in capabilities] == [0, 80, 0, 80, 0]
    monkeypatch.setenv(block_source.SETTING, "fast")
    with pytest.raises(hs.InputError, match="portable"):
        block_source.tensor_cores((9, 0))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [(THIN, "D"), (DIRECT, "f"), (DOT, "D"), (SMALL, "F"), (MEDIUM, "D"), (LARGE, "d")],
)
def test_portable_kernels_compile_for_turing(kernel, dtype, tmp_path):
    source = block_source.render(kernel, np.dtype(dtype), 0)
    (tmp_path / "k.cu").write_text(source.text)
    subprocess.run(["nvcc", "-arch=sm_75", "-cubin", "k.cu"], cwd=tmp_path, check=True)
    assert source.shared_bytes <= 48 * 1024
