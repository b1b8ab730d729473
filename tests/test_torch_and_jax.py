"""PyTorch's and JAX's arrays in and out, and autograd."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from references import assert_close, random
from strategies import small_cases

import hybridsched as hs
from hybridsched.runtime.binding import Binding

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of a GPU
WHY = "it is in the extra `interop`"


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch", reason=WHY)


@pytest.fixture(scope="module")
def jax():
    return pytest.importorskip("jax", reason=WHY)


@pytest.fixture(scope="module")
def place(torch, device):
    if device == "gpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return "cuda" if device == "gpu" else "cpu"


@pytest.fixture
def addresses(monkeypatch):
    """Of the operands and the result of each run."""
    seen, run = [], Binding.__call__

    def spy(self, operands, *rest):
        arrays = [*operands, run(self, operands, *rest)]
        seen.append([x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr for x in arrays])
        return arrays[-1]

    monkeypatch.setattr(Binding, "__call__", spy)
    return seen


@settings(max_examples=30)
@given(small_cases())
def test_tensors_give_tensors(torch, place, case):
    native = [np.array(each, each.dtype.newbyteorder("=")) for each in case.operands]
    found = hs.contract(case.equation, *[torch.from_numpy(each).to(place) for each in native])
    assert found.device.type == place
    case.check(found.cpu().numpy())


def test_no_tensor_is_copied(torch, place, addresses):
    a = torch.asarray(random(600, 500), device=place)
    left, right = a[1:].T, a[1:, ::2]
    plan = hs.plan("ab,bc->ac", left, right)
    for found in (hs.contract("ab,bc->ac", left, right), plan(left, right)):
        assert [each.data_ptr() for each in (left, right, found)] in addresses
        assert_close(found.cpu().numpy(), (left @ right).cpu().numpy())
    out = torch.zeros_like(found)
    assert (
        hs.contract("ab,bc->ac", left, right, out=out) is out
        and addresses[-1][-1] == out.data_ptr()
    )
    assert_close(out.cpu().numpy(), found.cpu().numpy())


def test_no_array_of_jax_is_copied(jax, device, addresses):
    try:
        where = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip("this JAX has no CUDA")
    a = jax.device_put(random(600, 600).astype("float32"), where)
    found = hs.contract("ab,cb->ac", a, a)
    assert isinstance(found, jax.Array) and found.devices() == {where}
    assert addresses == [[each.unsafe_buffer_pointer() for each in (a, a, found)]]
    assert_close(found, np.asarray(a) @ np.asarray(a).T, 1e-5)
    assert_close(hs.einsum("aa->a", a), np.diag(a))
    gradients = hs.plan("ab,ab->", a, a).vjp(2.0, a, a)
    assert all(isinstance(each, jax.Array) for each in gradients)
    assert_close(gradients[1], 2 * np.asarray(a), 1e-6)
    with pytest.raises(hs.InputError, match="operand 0 is being traced"):
        jax.jit(lambda x: hs.contract("ab->", x))(a)


@pytest.mark.gpu
def test_work_on_a_stream_of_pytorch_is_waited_for(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        a = torch.zeros(500, 500, device="cuda")
        hs.contract("ab,bc->", a, a)
        torch.cuda._sleep(200_000_000)
        a += 1
        assert hs.contract("ab,bc->", a, a).item() == pytest.approx(500**3, rel=1e-5)


def test_conjugated_views_other_functions_and_refusals(torch, place):
    a = random(4, 4) + 1j
    t = torch.asarray(a, device=place)
    assert_close(hs.tensordot(t.conj(), a, 1).cpu().numpy(), a.conj() @ a)
    assert_close(hs.ncon([t, t], [[1, 2], [2, 1]]).cpu().numpy(), np.trace(a @ a))
    assert_close(hs.contract_many([("ab->ba", t)])[0].cpu().numpy(), a.T)
    assert_close(hs.put(t), a)
    with pytest.raises(hs.InputError, match=r"operand 1.*bfloat16"):
        hs.contract("ab,ab", t, t.real.bfloat16())
    with pytest.raises(hs.InputError, match="requires a gradient"):
        hs.put(t.requires_grad_())
    with pytest.raises(hs.InputError, match="written to out"):
        hs.contract("ab->ba", t, out=torch.empty_like(t))


def test_a_dtype_of_pytorch_and_an_out_that_autograd_had_saved(torch):
    x, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    found = hs.einsum("a,a", saved, saved, dtype=torch.float64)
    assert (found.dtype, found.item()) == (torch.float64, 3)
    loss = x @ saved
    hs.contract("ab->a", torch.ones(3, 2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(hs.InputError, match="expanded view"):
        hs.contract("a->a", saved, out=torch.zeros(1).expand(3))


def test_a_tangent_is_refused_and_not_dropped(torch, monkeypatch):
    monkeypatch.setenv("PYTORCH_JIT", "0")  # or the first dual tensor takes seconds
    with torch.autograd.forward_ad.dual_level():
        x = torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3))
        assert hs.contract("a->", torch.ones(3)) == 3
        with pytest.raises(hs.InputError, match="operand 0 has a tangent"):
            hs.contract("a->", x)


@pytest.mark.parametrize("dtypes", ["dddd", "DDDD", "dDdD"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ab,bc,cd,de->ea", [(2, 3), (3, 2), (2, 2), (2, 3)]),
        ("aab,bc,d,bc->", [(2, 2, 3), (1, 2), (2,), (3, 2)]),
        ("...a,a->...", [(2, 2, 3), (3,)]),
        ("aa->a", [(3, 3)]),
    ],
)
def test_gradcheck(torch, place, equation, shapes, dtypes):
    torch.manual_seed(0)
    kinds = {"d": torch.float64, "D": torch.complex128}
    tensors = [
        torch.randn(shape, dtype=kinds[letter], device=place, requires_grad=True)
        for shape, letter in zip(shapes, dtypes)
    ]

    def contract(*operands):
        return hs.contract(equation, *operands)

    assert torch.autograd.gradcheck(contract, tensors)
    assert torch.autograd.gradgradcheck(contract, tensors, fast_mode=True)


def test_autograd_with_constants_a_plan_and_a_repeated_tensor(torch, place):
    x, fixed = torch.asarray(random(30, 30), device=place).requires_grad_(), random(30, 30) + 1
    near = torch.asarray(random(30, 30) - 1).requires_grad_()  # on the CPU in any case
    plan = hs.plan("ab,bc,cd,de->ae", x, *[(30, 30)] * 3, memory_limit="32kB")
    found = torch.autograd.grad(plan(x, fixed, x, near).sum(), [x, near])
    product = x @ torch.asarray(fixed, device=place) @ x @ near.to(place)
    for one, other in zip(found, torch.autograd.grad(product.sum(), [x, near])):
        assert one.device == other.device
        assert_close(one.cpu().numpy(), other.cpu().numpy())


@pytest.mark.parametrize("limit", [None, 300])
def test_the_gradient_of_a_logarithm_beyond_the_range(torch, place, limit):
    beta, spins = torch.tensor(100.0, dtype=float, device=place).requires_grad_(), 40
    bond = torch.exp(beta * torch.tensor([[1.0, -1.0], [-1.0, 1.0]]).to(beta))
    arguments = [x for i in range(spins) for x in (bond, [i, (i + 1) % spins])]
    if limit:  # with a label to cut
        arguments = [bond[None].expand(64, 2, 2) / 64, ["copy", 0, 1], *arguments[2:8]]
        arguments, spins = [*arguments[:-1], [3, 0], torch.ones(64).to(bond), ["copy"]], 4
    options = {"memory_limit": limit and 10 * limit, "optimize": "none"}
    mantissa, exponent = hs.contract(*arguments, [], strip_exponent=True, **options)
    log_z = torch.log(mantissa) + exponent * np.log(10)
    assert log_z.item() == pytest.approx(100 * spins + np.log(2), rel=1e-14)
    assert torch.autograd.grad(log_z, beta)[0].item() == pytest.approx(spins, rel=1e-12)


@pytest.mark.parametrize("kept", [slice(0, 1), slice(23, 24), slice(0, 0)])
@pytest.mark.parametrize("limit", [None, "1MiB"])
def test_zeros_beside_an_exponent_have_their_gradients(torch, place, kept, limit):
    equation, arrays = "abc,ade,bdf,cef->", [1e3 * (random(24, 24, 24) + i) for i in range(4)]
    mask = np.zeros_like(arrays[0])
    mask[kept, kept, kept] = 1
    tensors = [torch.asarray(x, device=place) for x in (mask * arrays[0], *arrays[1:])]
    tensors = [each.requires_grad_() for each in tensors]
    mantissa, exponent = hs.contract(equation, *tensors, strip_exponent=True, memory_limit=limit)
    found = torch.autograd.grad(mantissa * 10.0**exponent, tensors)
    for one, other in zip(found, torch.autograd.grad(torch.einsum(equation, *tensors), tensors)):
        np.testing.assert_allclose(one.cpu(), other.cpu(), atol=1e-12 * other.abs().max().item())


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e-15), ("complex128", 1e-200)])
def test_zeros_far_from_the_scale_give_no_nans(torch, place, dtype, size):
    x = torch.zeros(12, 12, 12, dtype=getattr(torch, dtype), device=place)
    x[0, 0, 0] = size
    beta = torch.ones((), device=place, requires_grad=True)
    options = {"strip_exponent": True, "memory_limit": "64KiB"}
    mantissa, _ = hs.contract("abc,ade,bdf,cef->", *[x * beta] * 4, **options)
    assert torch.autograd.grad(mantissa.abs().log(), beta)[0].item() == pytest.approx(4, rel=1e-5)
    large = torch.full_like(x[0], 1 / size, requires_grad=True)
    mantissa, _ = hs.contract("ab,bc,cd,da->", x[1], large, large, large, strip_exponent=True)
    assert not torch.autograd.grad(mantissa.real, large)[0].any()


def test_the_transforms_of_torch_func_are_refused_by_name(torch):
    for transform in (torch.func.grad, torch.func.vmap):
        with pytest.raises(hs.InputError, match=r"torch\.func"):
            transform(lambda x: hs.contract("...->", x))(torch.ones(3))


def test_traced_arrays_stay_with_jax_in_einsum_and_tensordot(jax):
    x = jax.numpy.arange(4.0)
    for square in (lambda y: hs.einsum("a,a", y, y), lambda y: hs.tensordot(y, y, 1)):
        np.testing.assert_array_equal(jax.grad(square)(x), [0, 2, 4, 6])
