"""Turns a tree into a device's program: a kernel for each step and a layout for each result."""

from collections.abc import Sequence, Set
from dataclasses import replace

from hybridsched.cost.predict import kernel_s
from hybridsched.cost.profile import Profile
from hybridsched.model.dtypes import BLAS_DTYPES, DType
from hybridsched.model.network import Shape, volume
from hybridsched.model.program import as_thin
from hybridsched.planning.assembly import Drafted
from hybridsched.planning.drafts import Draft, Tensor, direct_kernel
from hybridsched.planning.layouts import (
    Form,
    Layout,
    Side,
    dense,
    gemm_forms,
    outermost_first,
    suits_next_step,
)
from hybridsched.planning.tree import Tree

# Steps of at most this many multiply-adds are not worth a search for a BLAS form.
_TINY_STEP = {"cpu": 128, "gpu": 2**16}
# Up to this many elements, a result is written straight in the layout that its reader wants.
_SMALL_RESULT = 2**14
# A GPU sum with fewer outputs than this is split, so that every multiprocessor has work.
_BUSY_THREADS = 2**17
_LEAST_TERMS_PER_SPLIT = 2**13
_MANY_STEPS = 8
# With a factor of up to this many elements, the thin kernel waits for memory alone.
_SURELY_THIN = 256
# The routes of a step this long that are predicted within this of the best are left to the clock.
_RIVALLED_S, _CLOSE, _MOST_ROUTES = 1e-4, 1.6, 4


class Lowering:
    """`strides` are those of the operands and the output; `accumulates` if runs add to it."""

    def __init__(
        self,
        tree: Tree,
        sizes: Shape,
        dtype: DType,
        strides: Sequence[Shape],
        profile: Profile,
        accumulates: bool,
    ) -> None:
        self._tree, self._sizes, self._dtype, self._profile = tree, sizes, dtype, profile
        self._on_gpu = profile.kind == "gpu"
        self._accumulates = accumulates
        self._arrays = []
        for buffer, (term, steps) in enumerate(zip(tree.array_terms, strides)):
            layout = {x: stride for x, stride in zip(term, steps) if sizes[x] > 1}
            self._arrays.append(Tensor(tuple(layout), layout, buffer))
        self._drafts: list[Draft] = []
        self._copied: set[int] = set()
        self._step = 0
        self._forms: dict[tuple[bool, ...], tuple[float, Form]] = {}
        """The quickest of the last step's forms for each choice of the arrays to permute."""
        self._chosen: Form | None = None

    def run(self) -> Drafted:
        output = self._arrays[-1]
        # NumPy's kernels cannot add to their output, so a last copy does.
        result = self._contract(None if self._accumulates and not self._on_gpu else output)
        drafted = self._drafted(result)
        if not self._has_rivals or self._chosen is None:
            return drafted
        ranked = sorted(self._forms.values(), key=lambda each: each[0])
        rivals = []
        for seconds, form in ranked[:_MOST_ROUTES]:
            if form is not self._chosen and _RIVALLED_S <= seconds <= _CLOSE * ranked[0][0]:
                self._drafts = []
                left, right = (self._arrays[node] for node in self._tree.steps[0])
                rivals.append(self._drafted(self._gemm(left, right, form, output)))
        return replace(drafted, rivals=tuple(rivals))

    @property
    def _has_rivals(self) -> bool:
        """In a longer tree, the layouts of the steps' results would suit only one route."""
        terms = self._tree.array_terms
        if not self._on_gpu or len(terms) != 3:
            return False
        return all(sum(x in term for term in terms) > 1 for x in terms[0] + terms[1])

    def _drafted(self, result: Tensor) -> Drafted:
        if result is not self._arrays[-1]:
            self._copy(result, self._arrays[-1])
        operands, copied = self._tree.leaves, frozenset(self._copied)
        return Drafted(self._drafts, self._sizes, self._dtype, operands, self._profile, copied)

    def free_layout(self) -> Layout | None:
        """Instead of `run`: the layout that the result takes when none is asked for."""
        return self._contract(None).layout

    def _contract(self, target: Tensor | None) -> Tensor:
        tree = self._tree
        nodes = dict(enumerate(self._arrays[:-1]))
        reader = {node: step for step, pair in enumerate(tree.steps) for node in pair}
        result = nodes[0]
        for step in tree.execution_order(self._sizes):
            self._step, node = step, tree.leaves + step
            left, right = (nodes.pop(child) for child in tree.steps[step])
            if node in reader:
                nodes[node] = self._for_reader(left, right, node, reader[node])
            else:
                result = self._pair(left, right, self._kept(node), target, frozenset())
        kept = self._arrays[-1].labels
        return (
            self._direct(result, None, kept, target) if len(result.labels) > len(kept) else result
        )

    def _kept(self, node: int) -> tuple[int, ...]:
        return tuple(x for x in self._tree.terms[node] if self._sizes[x] > 1)

    def _for_reader(self, left: Tensor, right: Tensor, node: int, step: int) -> Tensor:
        """A node in a layout that suits the step that reads it."""
        kept, read = self._kept(node), self._tree.terms[self._tree.leaves + step]
        summed_next = set() if self._takes_any_layout(step, node) else set(kept).difference(read)
        return self._pair(left, right, kept, None, summed_next)

    def _takes_any_layout(self, step: int, node: int) -> bool:
        """Whether the GPU's thin kernel, which follows any strides, will suit a node's reader."""
        if not self._on_gpu:
            return False
        terms, other = self._tree.terms, sum(self._tree.steps[step]) - node
        if volume(terms[other], self._sizes) > _SURELY_THIN:
            return False
        a, b, c = (
            dense([x for x in terms[each] if self._sizes[x] > 1], self._sizes)
            for each in (node, other, self._tree.leaves + step)
        )
        return as_thin(direct_kernel(a, b, c, self._sizes)) is not None

    def _pair(
        self,
        left: Tensor,
        right: Tensor,
        kept: tuple[int, ...],
        target: Tensor | None,
        summed_next: Set[int],
    ) -> Tensor:
        involved = {*left.labels, *right.labels}
        if volume(list(involved), self._sizes) <= _TINY_STEP[self._profile.kind]:
            return self._direct(left, right, kept, target)
        left = self._sum_lone_labels(left, {*right.labels, *kept})
        right = self._sum_lone_labels(right, {*left.labels, *kept})
        if self._dtype not in BLAS_DTYPES:
            return self._direct(left, right, kept, target)
        wanted = target.layout if target else None
        self._chosen = self._quickest(left, right, kept, wanted, summed_next)[1]
        if self._chosen is None:
            return self._direct(left, right, kept, target)
        return self._gemm(left, right, self._chosen, target)

    def _quickest(
        self,
        left: Tensor,
        right: Tensor,
        kept: tuple[int, ...],
        wanted: Layout | None,
        summed_next: Set[int],
    ) -> tuple[float, Form | None]:
        """A step's time and its form, or None for a direct loop."""
        sides = self._side(left), self._side(right)
        if volume(kept, self._sizes) <= _SMALL_RESULT // 16:
            summed_next = frozenset()
        forms = self._forms = {}
        best, best_s = None, self._direct_s(left, right, kept, wanted, summed_next)
        for form in gemm_forms(*sides, set(kept), self._sizes, wanted, summed_next):
            copies_s = self._result_s(form.result, wanted, summed_next)
            for tensor, layout in ((left, form.left), (right, form.right)):
                if tensor.layout is not None and tensor.layout is not layout:
                    copies_s += self._copy_s(tensor.labels)
            if copies_s >= best_s:
                continue
            seconds = copies_s + kernel_s(form.gemm, self._dtype, self._profile)
            permuted = form.left is left.layout, form.right is right.layout, form.result is wanted
            if permuted not in forms or seconds < forms[permuted][0]:
                forms[permuted] = seconds, form
            if seconds < 0.97 * best_s:  # within the model's noise, the order of the forms decides
                best, best_s = form, seconds
            if not copies_s and not form.gemm.batch:
                break
        return best_s, best

    def _side(self, tensor: Tensor) -> Side:
        # A CUDA graph fixes the addresses that cuBLAS reads. Small operands of a long program
        # therefore reach it through the arena, so that one graph serves all operands and slices.
        gathered = (
            self._on_gpu
            and tensor.buffer is not None
            and len(self._tree.steps) >= _MANY_STEPS
            and volume(tensor.labels, self._sizes) <= _SMALL_RESULT
        )
        return Side(tensor.labels, None if gathered else tensor.layout)

    def _sum_lone_labels(self, tensor: Tensor, needed: Set[int]) -> Tensor:
        kept = tuple(x for x in tensor.labels if x in needed)
        if len(kept) == len(tensor.labels):
            return tensor
        self._note_copy(tensor)
        return self._direct(tensor, None, kept, None)

    def _copy_s(self, labels: Sequence[int]) -> float:
        return self._profile.permute(2 * volume(labels, self._sizes) * self._dtype.itemsize)

    def _result_s(self, layout: Layout, wanted: Layout | None, summed_next: Set[int]) -> float:
        """The permutation that a result in this layout will need later."""
        if wanted is None:
            suits = not summed_next or suits_next_step(layout, summed_next, self._sizes)
        else:
            suits = layout is wanted
        return 0.0 if suits else self._copy_s(list(layout))

    def _direct_s(
        self,
        a: Tensor,
        b: Tensor,
        kept: tuple[int, ...],
        wanted: Layout | None,
        summed_next: Set[int],
    ) -> float:
        layout = self._natural_layout(a, b, kept) if wanted is None else wanted
        first, second = (each.layout or dense(each.labels, self._sizes) for each in (a, b))
        kernel = direct_kernel(first, second, layout, self._sizes)
        seconds = kernel_s(kernel, self._dtype, self._profile)
        if volume(kept, self._sizes) <= _SMALL_RESULT:
            return seconds
        return seconds + self._result_s(layout, wanted, summed_next)

    def _natural_layout(self, a: Tensor, b: Tensor | None, kept: tuple[int, ...]) -> Layout:
        """The larger operand's order, so that neighbours in the result read neighbours in it."""
        if b is not None and volume(b.labels, self._sizes) > volume(a.labels, self._sizes):
            a = b
        inner = outermost_first([x for x in a.labels if x in kept], a.layout)
        return dense([x for x in kept if x not in a.labels] + inner, self._sizes)

    def _direct(
        self, a: Tensor, b: Tensor | None, kept: tuple[int, ...], target: Tensor | None
    ) -> Tensor:
        outputs = volume(kept, self._sizes)
        terms = volume(list({*a.labels, *(b.labels if b else ())}), self._sizes) // outputs
        splits = min(terms // _LEAST_TERMS_PER_SPLIT, _BUSY_THREADS // outputs, 1024)
        natural = self._natural_layout(a, b, kept)
        result = target or Tensor(kept, natural if outputs > _SMALL_RESULT else None)
        if self._on_gpu and splits > 1:
            parts = Tensor(kept, natural, splits=splits)
            self._drafts.append(Draft(None, a, b, parts, self._step))
            a, b = parts, None
        self._drafts.append(Draft(None, a, b, result, self._step))
        return result

    def _gemm(self, left: Tensor, right: Tensor, form: Form, target: Tensor | None) -> Tensor:
        a, b = self._in_layout(left, form.left), self._in_layout(right, form.right)
        if target is None or form.result is not target.layout:
            target = Tensor(tuple(form.result), form.result)
        a, b = (b, a) if form.swapped else (a, b)
        self._drafts.append(Draft(form.gemm, a, b, target, self._step))
        return target

    def _in_layout(self, tensor: Tensor, layout: Layout) -> Tensor:
        if tensor.layout is None:
            tensor.layout = layout
        if tensor.layout is layout:
            return tensor
        copy = Tensor(tensor.labels, layout)
        self._copy(tensor, copy)
        return copy

    def _copy(self, source: Tensor, copy: Tensor) -> None:
        if source.buffer is None:
            self._note_copy(copy)
        elif copy.buffer is None:
            self._note_copy(source)
        # The GPU's tiled permutation cannot add to its output, and cannot share a launch.
        adds = self._accumulates and copy.buffer is not None
        small = volume(source.labels, self._sizes) <= _SMALL_RESULT
        permutes = not (self._on_gpu and (adds or small))
        self._drafts.append(Draft(None, source, None, copy, self._step, permutes))

    def _note_copy(self, tensor: Tensor) -> None:
        if tensor.buffer is not None:
            self._copied.add(tensor.buffer)
