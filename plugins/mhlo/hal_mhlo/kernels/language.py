"""A small embedded language: Python that emits LLVM IR.

A `Term` is a number or a vector that the kernel computes. Python's own numbers, `if` and `for` act while the kernel is
written, and so give constants and unrolled code; `when` and `loop` act when it runs.
"""

from __future__ import annotations

import operator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Iterator, Sequence, Union

from llvmlite import ir

FLOAT, BOOL = ir.FloatType(), ir.IntType(1)
INT8, INT16, INT32, INDEX = map(ir.IntType, (8, 16, 32, 64))
ADDRESS, NOTHING = INT8.as_pointer(), ir.VoidType()
CACHE_LINE = 64

_BUILDER: ContextVar[Any] = ContextVar("builder")
builder = _BUILDER.get


def _operator(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[[Term, Number], Term]:
    def apply(self: Term, other: Number) -> Term:
        a, b = alike(other, self) if reflected else alike(self, other)
        return Term(getattr(builder(), on_floats if a.element == FLOAT else on_integers)(a.value, b.value))

    return apply


def _comparison(symbol: str) -> Callable[[Term, Number], Term]:
    def apply(self: Term, other: Number) -> Term:
        a, b = alike(self, other)
        on_floats = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        return Term((on_floats if a.element == FLOAT else builder().icmp_signed)(symbol, a.value, b.value))

    return apply


class Term:
    """A scalar or a vector. Scalars broadcast over lanes. Integer division assumes operands of 0 or more."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.lanes: int | None = getattr(value.type, "count", None)
        self.element = value.type.element if self.lanes else value.type

    __add__, __radd__ = _operator("fadd", "add"), _operator("fadd", "add", True)
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", True)
    __mul__, __rmul__ = _operator("fmul", "mul"), _operator("fmul", "mul", True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __and__, __or__ = _operator("", "and_"), _operator("", "or_")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __lt__, __le__, __gt__, __ge__, equals, differs = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> Term:
        return Term(builder().fneg(self.value)) if self.element == FLOAT else 0 - self

    def __invert__(self) -> Term:
        return Term(builder().not_(self.value))

    def __bool__(self) -> bool:
        raise TypeError("a term has no value yet: use `when` or `where`")

    def to(self, element: Any) -> Term:
        """The same numbers in another type."""
        if element == self.element:
            return self
        if FLOAT in (element, self.element):
            cast = "sitofp" if element == FLOAT else "fptosi"
        else:
            cast = "sext" if element.width > self.element.width else "trunc"
        return Term(getattr(builder(), cast)(self.value, vector_of(element, self.lanes)))

    def bits_as(self, element: Any, lanes: int | None = None) -> Term:
        """The same bits in another type."""
        return Term(builder().bitcast(self.value, vector_of(element, lanes or self.lanes)))

    def any(self) -> Term:
        """Whether a mask has a lane that is set."""
        return Term(builder().bitcast(self.value, ir.IntType(self.lanes))).differs(0)

    def spread(self, lanes: int | None) -> Term:
        """Broadcast a scalar to every lane."""
        if lanes is None or self.lanes:
            return self
        empty = ir.Constant(vector_of(self.element, 1), ir.Undefined)
        return Term(builder().insert_element(empty, self.value, INT32(0))).shuffled([0] * lanes)

    def shuffled(self, picks: Sequence[int], other: Term | None = None) -> Term:
        """These lanes, of itself followed by `other`."""
        mask = ir.Constant(vector_of(INT32, len(picks)), list(picks))
        return Term(builder().shuffle_vector(self.value, (self if other is None else other).value, mask))

    def folded(self, combine: Callable[[Term, Term], Term]) -> Term:
        """Reduce all lanes to one scalar."""
        assert self.lanes
        if self.lanes == 1:
            return Term(builder().extract_element(self.value, INT32(0)))
        half = self.lanes // 2
        return combine(self.shuffled(range(half)), self.shuffled(range(half, self.lanes))).folded(combine)


Number = Union[Term, int, float]
Index = Union[Term, int]


def vector_of(element: Any, lanes: int | None) -> Any:
    """The type of a term."""
    return ir.VectorType(element, lanes) if lanes else element


def term(number: Number, element: Any = None) -> Term:
    """A Python number as a constant."""
    if isinstance(number, Term):
        return number
    return Term((element or (FLOAT if isinstance(number, float) else INDEX))(number))


def alike(*numbers: Number) -> list[Term]:
    """The operands as terms of one type."""
    terms = [number for number in numbers if isinstance(number, Term)] or [term(numbers[0])]
    lanes = next((each.lanes for each in terms if each.lanes), None)
    return [term(number, terms[0].element).spread(lanes) for number in numbers]


def where(condition: Term | bool, chosen: Number, other: Number) -> Any:
    """One of two numbers, lane by lane."""
    if not isinstance(condition, Term):
        return chosen if condition else other
    a, b = (each.spread(condition.lanes) for each in alike(chosen, other))
    return Term(builder().select(condition.value, a.value, b.value))


def sums_of_lanes(vectors: Sequence[Term]) -> list[Term]:
    """What `folded` would give for each by addition, to the last bit. Several vectors share each instruction."""
    lanes, count = vectors[0].lanes or 1, len(vectors)
    if count <= 2:
        return [vector.folded(operator.add) for vector in vectors]
    width = lanes  # The lanes that hold the parts of one sum.
    while width > 1:
        lower = [lane for lane in range(2 * lanes) if lane % width < width // 2]
        upper = [lane + width // 2 for lane in lower]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors, width = [a.shuffled(lower, b) + a.shuffled(upper, b) for a, b in pairs], width // 2
    stored = scratch(vectors[0].element, lanes * len(vectors))
    for number, vector in enumerate(vectors):
        (stored + number * lanes).store(vector)
    return [stored[index] for index in range(count)]


def least(a: Number, b: Number) -> Any:
    """The smaller; `b`, if either is NaN."""
    return where(a < b, a, b)


def greatest(a: Number, b: Number) -> Any:
    """The larger; `b`, if either is NaN."""
    return where(a > b, a, b)


def lanes_below(count: Index, lanes: int) -> Term:
    """A mask of the first `count` lanes."""
    return Term(ir.Constant(vector_of(INT32, lanes), list(range(lanes)))) < term(count).to(INT32)


def call(name: str, result: Any, *arguments: Term) -> Term:
    """Call a function of LLVM's own, or of the C library."""
    module, kind = builder().module, ir.FunctionType(result, [each.value.type for each in arguments])
    if name.startswith("llvm."):  # LLVM mends the suffix, which only has to differ from one type to the next.
        name += "." + str(kind).encode().hex()
    function = module.globals.get(name) or ir.Function(module, kind, name)
    return Term(builder().call(function, [each.value for each in arguments]))


def intrinsic(name: str, *numbers: Number) -> Term:
    """One of LLVM's functions whose operands and result are all of one type."""
    terms = alike(*numbers)
    return call(f"llvm.{name}", terms[0].value.type, *terms)


def multiply_add(a: Number, b: Number, c: Number) -> Term:
    """`a * b + c`, in one instruction where the CPU has that."""
    return intrinsic("fmuladd", a, b, c)


class Pointer:
    """An address, which counts in elements. With a `count`, only that many lanes are read or written."""

    def __init__(self, address: Term, element: Any) -> None:
        self.address, self.element = address, element

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(Term(builder().gep(self._to(self.element), [term(offset).value])), self.element)

    def __getitem__(self, offset: Index) -> Term:
        return (self + offset).load()

    def __setitem__(self, offset: Index, number: Number) -> None:
        (self + offset).store(term(number, self.element))

    def of(self, element: Any) -> Pointer:
        """The same address, for another type."""
        return Pointer(self.address, element)

    @property
    def size(self) -> int:
        """An element's bytes."""
        return 4 if self.element == FLOAT else int(self.element.width // 8)

    @property
    def untyped(self) -> Term:
        """As C's `void *`."""
        return Term(self._to(INT8))

    def load(self, lanes: int | None = None, count: Index | None = None) -> Term:
        """The lanes past `count` are 0."""
        kind = vector_of(self.element, lanes)
        if count is None or lanes is None:
            return Term(builder().load(self._to(kind), align=1))
        mask, zeros = lanes_below(count, lanes), Term(ir.Constant(kind, None))
        return call("llvm.masked.load", kind, self.untyped, term(1, INT32), mask, zeros)

    def store(self, value: Term, count: Index | None = None) -> None:
        """A scalar or a vector."""
        if count is None or value.lanes is None:
            builder().store(value.value, self._to(value.value.type), align=1)
        else:
            call("llvm.masked.store", NOTHING, value, self.untyped, term(1, INT32), lanes_below(count, value.lanes))

    def prefetch(self) -> None:
        """Prefetch the address's line into the L2 cache. The address need not be valid."""
        call("llvm.prefetch", NOTHING, self.untyped, *(term(setting, INT32) for setting in (0, 2, 1)))

    def _to(self, kind: Any) -> Any:
        return builder().bitcast(self.address.value, kind.as_pointer())


def atomic_load(place: Pointer) -> Term:
    """Read a word that other threads write."""
    return Term(builder().load_atomic(place.address.value, "acquire", 8))


def atomic(op: str, place: Pointer, value: Index) -> Term:
    """An atomic read-modify-write, which returns the old value."""
    return Term(builder().atomic_rmw(op, place.address.value, term(value).value, "acq_rel"))


def yield_thread() -> None:
    """Let another thread have the core."""
    call("sched_yield", INT32)


def scratch(element: Any, count: int) -> Pointer:
    """Memory on the stack."""
    with builder().goto_entry_block():
        memory = builder().alloca(element, count)
    memory.align = CACHE_LINE
    return Pointer(Term(memory), element)


class Variable:
    """A term that a loop or a branch changes. LLVM keeps it in a register."""

    def __init__(self, first: Number) -> None:
        with builder().goto_entry_block():
            self._slot = builder().alloca(term(first).value.type)
        self.set(first)

    def get(self) -> Term:
        """The variable's value at this point."""
        return Term(builder().load(self._slot))

    def set(self, number: Number) -> None:
        """Change the variable's value from this point on."""
        builder().store(term(number).value, self._slot)


@contextmanager
def function(module: Any, name: str, result: Any, *parameters: Any) -> Iterator[list[Term]]:
    """Define a function, whose body is what the block writes. It returns nothing, or a null pointer."""
    made = ir.Function(module, ir.FunctionType(result, parameters), name)
    made.attributes.add("nounwind")
    entry, body = made.append_basic_block(), made.append_basic_block()
    token = _BUILDER.set(ir.IRBuilder(entry))
    try:
        builder().branch(body)
        builder().position_at_end(body)
        yield [*map(Term, made.args)]
        builder().ret_void() if result == NOTHING else builder().ret(ir.Constant(result, None))
    finally:
        _BUILDER.reset(token)


@contextmanager
def when(condition: Term | bool) -> Iterator[None]:
    """What is written inside runs only if the condition holds."""
    with builder().if_then(term(condition, BOOL).value):
        yield


@contextmanager
def repeating(condition: Callable[[], Term]) -> Iterator[None]:
    """What is written inside runs for as long as the condition holds."""
    test = builder().append_basic_block()
    builder().branch(test)
    builder().position_at_end(test)
    with when(condition()):
        yield
        builder().branch(test)


def loop(start: Index, stop: Index, step: int = 1) -> Iterator[Any]:
    """As `range`, but Python runs the body once, and the kernel repeats the code that the body emitted."""
    if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
        yield from range(start, stop, step)
        return
    counter = Variable(start)
    with repeating(lambda: counter.get() < stop):
        yield counter.get()
        counter.set(counter.get() + step)


def chunks(size: Index, lanes: int, is_even: bool = False) -> Iterator[tuple[Any, Any]]:
    """A loop over `size` elements: the start of each whole vector, with None; then that of any rest, and its length."""
    whole = size // lanes * lanes
    for start in loop(0, whole, lanes):
        yield start, None
    if not is_even and (isinstance(size, Term) or whole < size):
        with when(whole < size):
            yield whole, size - whole
