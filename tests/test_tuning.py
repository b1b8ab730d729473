"""Generated kernels through the public interface: when they are tuned, stored and rebuilt."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import assert_close, random

import hybridsched as hs
from hybridsched.model.tilings import Share, Tiled
from hybridsched.runtime import calls
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.tuning import records
from hybridsched.scheduling.trials import Trials

CONTEST = "hybridsched.runtime.tuning.contest"
AWKWARD, SHAPES = "aged,cbfg->fedcba", [(13, 11, 8, 12), (9, 10, 7, 11)]


def forget():
    """What a new process would not know."""
    engine = this_machine().gpu("gpu0")
    calls.recent.clear()
    engine.prepare.cache_clear()
    engine.referee.contests.clear()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    this_machine().profile("gpu0"), this_machine().profile("cpu")
    monkeypatch.setenv("HYBRIDSCHED_CACHE", str(tmp_path))
    monkeypatch.setattr("hybridsched.cost.shortcuts._LEAST_GPU_S", 0.0)  # for steps this small
    monkeypatch.setattr("hybridsched.cost.shortcuts._GPU_MARGIN", 10.0)
    forget()
    yield tmp_path
    forget()


@pytest.fixture
def launches(monkeypatch):
    """Grows with each launch of a generated kernel."""
    from hybridsched.backends.gpu.generated import GeneratedKernel

    seen, launch = [], GeneratedKernel.__call__
    monkeypatch.setattr(GeneratedKernel, "__call__", lambda *x: (seen.append(x), launch(*x))[1])
    return seen


@pytest.fixture
def compiles(monkeypatch):
    """Grows with each compilation, which waits until `gate` is set."""
    from hybridsched.backends.gpu.generated import Compiler

    class Seen(list):
        gate, ended = threading.Event(), False

    seen, build = Seen(), Compiler.compile
    seen.gate.set()

    def gated(*arguments):
        seen.append(arguments)
        seen.gate.wait(30)
        seen.ended = True
        return build(*arguments)

    monkeypatch.setattr(Compiler, "compile", gated)
    yield seen
    seen.gate.set()


@pytest.fixture
def slow_libraries(monkeypatch):
    """So that a generated kernel wins at sizes that a test can afford."""
    observe = Trials.observe
    monkeypatch.setattr(Trials, "observe", lambda x, i, s: observe(x, i, s + 1e3 * (i == 0)))


def resident(shapes, dtype="float64"):
    hosts = [random(*shape).astype(dtype) for shape in shapes]
    if np.dtype(dtype).kind == "c":
        hosts = [(x + 1j * random(*x.shape)).astype(dtype) for x in hosts]
    return hosts, [hs.put(each, device="gpu") for each in hosts]


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["sm_90", "portable"])
@pytest.mark.parametrize(
    ("equation", "shapes", "dtype", "limit"),
    [
        (AWKWARD, SHAPES, "float64", None),
        (AWKWARD, SHAPES, "complex64", None),
        ("dac,bcd->ba", [(131, 37, 90), (41, 90, 131)], "complex128", None),
        ("zab,zbc->zac", [(30_011, 5, 7), (30_011, 7, 3)], "float32", None),
        ("eijk,ai,bj,ck->eabc", [(3001, 4, 5, 3), (5, 4), (6, 5), (4, 3)], "float64", None),
        ("adb,cd,ebf->cfae", [(90, 70, 81), (75, 70), (3, 81, 23)], "float64", None),
        ("dac,bcd->ba", [(262, 74, 180), (82, 180, 262)], "float64", "24MiB"),
    ],
)
def test_every_turn_is_right(equation, shapes, dtype, limit, variant, cache, launches, monkeypatch):
    monkeypatch.setenv("HYBRIDSCHED_TUNE", "always")
    monkeypatch.setenv("HYBRIDSCHED_GPU_KERNELS", variant)
    hosts, operands = resident(shapes, dtype)
    expected = np.einsum(equation, *(x.astype(complex) for x in hosts), optimize=True)
    tolerance = 1e-12 if np.dtype(dtype).char in "dD" else 1e-5
    for _ in range(8):
        result = hs.contract(
            equation, *(hosts if limit else operands), device="gpu", memory_limit=limit
        )
        assert_close(np.asarray(result), expected, tolerance)
    assert launches


@pytest.mark.gpu
@pytest.mark.parametrize("is_resident", [False, True])
def test_terms_are_summed_by_one_kernel(is_resident, cache, launches, monkeypatch):
    monkeypatch.setenv("HYBRIDSCHED_TUNE", "always")
    sizes = dict(zip("abcdefg", (11, 8, 9, 10, 7, 8, 13)))
    terms = {"aged,cbfg": 1, "bgfd,caeg": -1, "cbdg,agfe": 0.5}
    total, expected = None, 0
    for inputs, factor in terms.items():
        hosts, there = resident([[sizes[x] for x in term] for term in inputs.split(",")])
        first, second = there if is_resident else hosts
        term = factor * hs.contract(f"{inputs}->fedcba", hs.lazy(first), second)
        total = term if total is None else total + term
        expected = expected + factor * np.einsum(f"{inputs}->fedcba", *hosts, optimize=True)
    for _ in range(5):
        assert_close(np.asarray(total.compute(device="gpu")), expected)
    assert max(len(addresses) for _, _, addresses, _ in launches) >= 7


@pytest.mark.gpu
def test_no_call_waits_for_the_compiler(cache, compiles, launches, slow_libraries, monkeypatch):
    monkeypatch.setattr(f"{CONTEST}._WORTH_A_START_S", 0.0)
    compiles.gate.clear()
    hosts, operands = resident(SHAPES)
    expected = np.einsum(AWKWARD, *hosts, optimize=True)
    hs.contract(AWKWARD, *operands, device="gpu")
    assert not compiles
    contests = this_machine().gpu("gpu0").referee.contests.values()
    assert contests
    while not compiles:
        assert_close(np.asarray(hs.contract(AWKWARD, *operands, device="gpu")), expected)
    assert_close(np.asarray(hs.contract(AWKWARD, *operands, device="gpu")), expected)
    assert not launches
    compiles.gate.set()
    while not all(each.is_over for each in contests):
        assert_close(np.asarray(hs.contract(AWKWARD, *operands, device="gpu")), expected)
    assert "generated" in hs.plan(AWKWARD, *operands, device="gpu").report().steps[0].kernels


@pytest.mark.gpu
def test_a_long_program_pauses_between_trials(cache, launches, slow_libraries, monkeypatch):
    from hybridsched.backends.gpu import forks, programs

    monkeypatch.setenv("HYBRIDSCHED_TUNE", "always")
    monkeypatch.setattr(programs, "perf_counter", lambda: now_s)
    timed, time_it = [], forks.Stopwatch
    monkeypatch.setattr(forks, "Stopwatch", lambda *x: (timed.append(x), time_it(*x))[1])
    queued, queue = [], programs.LoadedProgram._queue
    monkeypatch.setattr(programs.LoadedProgram, "_queue", lambda *x: (queued.append(x), queue(*x)))
    hosts, operands = resident([(150, 150)] * 14)
    arguments = [x for i, each in enumerate(operands) for x in (each, [i, i + 1])]
    plan = hs.plan(*arguments, [0, 14], device="gpu", optimize="none")
    contests, expected = this_machine().gpu("gpu0").referee.contests, np.linalg.multi_dot(hosts)
    for now_s in range(300):  # noqa: B007
        counts = []
        for _ in range(4):  # the last replays a graph
            assert_close(np.asarray(plan(*operands)), expected)
            counts.append(len(timed))
        assert 0 < counts[0] == counts[-1]
        if all(each.is_over for each in contests.values()):
            break
    assert launches and all(each.is_over for each in contests.values())
    assert len(queued) < 4 * (now_s + 1)


@pytest.mark.gpu
def test_choices_serve_later_processes_and_feed_predictions(
    cache, compiles, launches, slow_libraries
):
    hosts, operands = resident(SHAPES)
    plan = hs.plan(AWKWARD, *operands, device="gpu")
    (step,) = plan.tune(*operands)
    assert step.contraction == AWKWARD
    assert plan.report().steps[0].predicted_s == pytest.approx(step.seconds)
    assert plan.report().steps[0].kernels == step.kernel
    forget(), compiles.clear(), launches.clear()
    result = hs.contract(AWKWARD, *operands, device="gpu")
    assert_close(np.asarray(result), np.einsum(AWKWARD, *hosts, optimize=True))
    assert (len(launches), len(compiles)) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("folder", ["tuning", "kernels"])
@pytest.mark.parametrize("damage", ["empty", "changed"])
def test_damaged_entries_are_rebuilt(folder, damage, cache, launches, slow_libraries, monkeypatch):
    monkeypatch.setenv("HYBRIDSCHED_TUNE", "always")
    monkeypatch.setattr(f"{CONTEST}.ROUNDS", (1,))
    hosts, operands = resident(SHAPES)
    for _ in range(16):
        hs.contract(AWKWARD, *operands, device="gpu")
    (path,) = (cache / folder).iterdir()
    data = path.read_bytes()
    broken = b"" if damage == "empty" else data[:-900] + data[-900:].replace(b"1", b"2") + b" "
    path.write_bytes(broken)
    forget(), launches.clear()
    for _ in range(16):
        result = hs.contract(AWKWARD, *operands, device="gpu")
    assert_close(np.asarray(result), np.einsum(AWKWARD, *hosts, optimize=True))
    assert launches
    assert path.read_bytes() != broken


@pytest.mark.gpu
def test_unaligned_arrays_and_changing_addresses(cache, launches, slow_libraries):
    import cupy

    shapes = [(12, 10, 8, 12), (10, 10, 8, 10)]
    hs.plan(AWKWARD, *shapes, device="gpu").tune()
    launches.clear()
    for shift in (0, 1, 0, 0, 1, 0):
        hosts = [random(*shape) * (1 + len(launches)) for shape in shapes]
        flat = [cupy.asarray(np.append(np.zeros(shift), x)) for x in hosts]
        operands = [x[shift:].reshape(shape) for x, shape in zip(flat, shapes)]
        result = hs.contract(AWKWARD, *operands, device="gpu")
        assert_close(result.get(), np.einsum(AWKWARD, *hosts, optimize=True))
    assert len(launches) == 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("equation", "shapes"), [(AWKWARD, SHAPES), ("dac,bcd->ba", [(131, 37, 90), (41, 90, 131)])]
)
def test_tuned_calls_on_streams_and_threads(equation, shapes, cache, launches, slow_libraries):
    import cupy

    hosts, residents = resident(shapes)
    expected = np.einsum(equation, *hosts, optimize=True)
    hs.plan(equation, *residents, device="gpu").tune()
    launches.clear()

    def work(scale):
        with cupy.cuda.Stream(non_blocking=True):
            a, b = map(cupy.asarray, hosts)
            for _ in range(20):
                a = a * scale
            found = hs.contract(equation, a, b, device="gpu")
            assert_close(found.get(), scale**20 * expected)
            assert hs.contract(equation, a, b, out=found, device="gpu") is found
            assert_close(found.get(), scale**20 * expected)
        assert_close(np.asarray(hs.contract(equation, *residents, device="gpu")), expected)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, np.linspace(0.9, 1.1, 9)))
    assert len(launches) == 27


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("equation", "shapes"), [("ab,cb->ca", (47_001, 9)), ("za,zb->zab", (2**25 + 3, 9))]
)
def test_more_than_2_to_the_31_elements(equation, shapes, cache, launches, monkeypatch):
    import cupy

    if cupy.cuda.runtime.memGetInfo()[0] < 40e9:
        pytest.skip("needs 40 GB on the GPU")
    monkeypatch.setenv("HYBRIDSCHED_TUNE", "always")
    a, b = (cupy.random.random(shapes, "float32") for _ in range(2))
    result = hs.contract(equation, a, b, device="gpu")
    assert launches
    assert result.size > 2**31
    for rows in (slice(5), slice(-5, None)):
        left = a[rows] if equation[0] == "z" else a
        assert_close(result[rows].get(), np.einsum(equation, left.get(), b[rows].get()), 1e-5)


@pytest.mark.gpu
def test_tuning_ahead_holds_up_no_other_call(cache, compiles, monkeypatch):
    monkeypatch.setattr(f"{CONTEST}.THOROUGH_ROUNDS", (2,))
    hosts, operands = resident(SHAPES)
    compiles.gate.clear()
    with ThreadPoolExecutor(1) as pool:
        tuning = pool.submit(hs.plan(AWKWARD, *operands, device="gpu").tune)
        while not (compiles or tuning.done()):
            time.sleep(0.01)
        for _ in range(3):
            result = hs.contract(AWKWARD, *operands, device="gpu")
        assert not compiles.ended
        compiles.gate.set()
        assert [each.is_stored for each in tuning.result()] == [True]
    assert_close(np.asarray(result), np.einsum(AWKWARD, *hosts, optimize=True))


@pytest.mark.gpu
def test_a_short_contest_is_taken_up_and_replaces_no_longer_one(cache, slow_libraries, monkeypatch):
    monkeypatch.setattr(f"{CONTEST}._WORTH_A_START_S", 0.0)
    _, operands = resident(SHAPES)
    contests = this_machine().gpu("gpu0").referee.contests.values()

    def stored_after(rounds, meanwhile=lambda: None):
        monkeypatch.setattr(f"{CONTEST}.ROUNDS", rounds)
        forget()
        hs.contract(AWKWARD, *operands, device="gpu")
        meanwhile()
        while not all(each.is_over for each in contests):
            hs.contract(AWKWARD, *operands, device="gpu")
        (path,) = (cache / "tuning").iterdir()
        return path, path.read_bytes()

    assert b'"tried": 1}' in stored_after((1,))[1]
    path, longer = stored_after((2,))
    assert b'"tried": 2}' in longer
    path.unlink()
    assert stored_after((1,), lambda: path.write_bytes(longer))[1] == longer


@pytest.mark.gpu
def test_tuning_ahead_says_what_went_wrong(cache, monkeypatch):
    monkeypatch.setattr(f"{CONTEST}.THOROUGH_ROUNDS", (1,))
    _, operands = resident(SHAPES)
    (cache / "tuning").touch()
    assert [x.is_stored for x in hs.plan(AWKWARD, *operands, device="gpu").tune()] == [False]
    forget()
    monkeypatch.setattr("hybridsched.backends.gpu.generator.tiled.text_of", lambda _: "nonsense")
    monkeypatch.setattr("hybridsched.backends.gpu.generator.source.text_of", lambda _: "nonsense")
    with pytest.raises(hs.DeviceError, match=f"no kernel for {AWKWARD}"):
        hs.plan(AWKWARD, *operands, device="gpu").tune()
    assert hs.contract(AWKWARD, *operands, device="gpu").ndim == 6


@pytest.mark.gpu
def test_tuning_ahead_keeps_to_the_memory_limit(cache, monkeypatch):
    monkeypatch.setattr(f"{CONTEST}.THOROUGH_ROUNDS", (1,))
    engine, sizes = this_machine().gpu("gpu0"), []
    empty = engine.empty
    monkeypatch.setattr(engine, "empty", lambda *x: (y := empty(*x), sizes.append(y.nbytes))[0])
    assert hs.plan(AWKWARD, *SHAPES, device="gpu", memory_limit="2MiB").tune()
    assert 0 < max(sizes) <= 2 * 2**20


@pytest.mark.gpu
def test_a_process_that_ends_starts_no_more_compilations():
    code = """
import threading, hybridsched as hs
from hybridsched.runtime.machine import this_machine
workshop = this_machine().gpu("gpu0").referee.workshop
for _ in range(40):
    workshop.start(lambda: (print("started"), threading.Event().wait(0.5)), False)
"""
    assert subprocess.check_output([sys.executable, "-c", code]).count(b"started") < 20


@pytest.mark.gpu
def test_tuning_can_be_switched_off(cache, compiles, monkeypatch):
    monkeypatch.setenv("HYBRIDSCHED_TUNE", "off")
    assert hs.plan(AWKWARD, *SHAPES, device="gpu").tune() == ()
    assert not compiles
    monkeypatch.setenv("HYBRIDSCHED_TUNE", "never")
    with pytest.raises(hs.InputError, match="auto, always, off"):
        hs.plan(AWKWARD, *SHAPES, device="gpu")


def test_the_command_in_two_processes_at_once(tmp_path, gpu_problem):
    sizes = dict(zip("abcdefg", (13, 12, 11, 16, 14, 15, 9)))
    (tmp_path / "t.json").write_text(json.dumps({"equation": AWKWARD, "sizes": sizes}))
    command = [sys.executable, "-m", "hybridsched", "tune", str(tmp_path / "t.json")]
    runs = [subprocess.Popen([*command, *x], stdout=subprocess.PIPE) for x in (["--json"], [])]
    record, text = json.loads(runs[0].communicate()[0]), runs[1].communicate()[0].decode()
    assert [each.returncode for each in runs] == [0, 0]
    assert record["gpu_problem"] == (gpu_problem and gpu_problem.removeprefix("no GPU is usable: "))
    assert {each["contraction"] for each in record["steps"]} == (
        set() if gpu_problem else {AWKWARD}
    )
    assert (record["gpu_problem"] or AWKWARD) in text


def test_a_stored_choice_opens():
    record = json.loads((Path(__file__).parent / "data" / "tuning_v1.json").read_text())
    choice = records.choice_from_record(record)
    assert choice.tiling == Tiled((2, 6, 24, 24, 24), (Share(True, 1),), 4, 3, True, 1, 128, 1)
    assert choice.best == ("generated: tiles 2x6x24x24x24", 0.000105)
    assert records.choice_to_record(choice) == record
    record["choice"]["tiling"]["stages"] = 2
    for damaged in (record, None, [], {"choice": 1}, {**record, "format_version": 2}):
        assert records.choice_from_record(damaged) is None


def test_a_damaged_binary_counts_as_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRIDSCHED_CACHE", str(tmp_path))
    records.write_binary("source", b"machine code")
    assert (records.read_binary("source"), records.read_binary("other")) == (b"machine code", None)
    (path,) = (tmp_path / "kernels").iterdir()
    data = path.read_bytes()
    assert data.startswith(b"hybridsched kernel 1\n")
    for damaged in (b"", data[:-1], data[:30], data + b"0", data.replace(b"code", b"mode")):
        path.write_bytes(damaged)
        assert records.read_binary("source") is None


@given(st.lists(st.floats(1, 3), min_size=1, max_size=12, unique=True))
def test_trials_find_the_quickest_despite_slow_first_runs(seconds):
    trials, runs = Trials(1), [0] * len(seconds)
    while (entrant := trials.next()) is not None or len(trials.seconds) < len(seconds):
        if entrant is None:
            trials.enter()
            continue
        trials.observe(entrant, seconds[entrant] * (1 if runs[entrant] else 100))
        runs[entrant] += 1
    assert seconds[trials.leader] == min(seconds)
    assert max(runs) <= 6
