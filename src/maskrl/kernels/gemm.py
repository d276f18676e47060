"""Matrix products that kernels can call.

A policy's matrices are so small that a BLAS spends as long on the call and on repacking them as on
the arithmetic. Here a tile of the result stays in vector registers while its sums run. Numba does
not find that form by itself, so the tile is spelt out in LLVM's portable vector types.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from maskrl.kernels.jit import inlined, inner, kernel


def _has_avx512() -> bool:
    features = getattr(numba.config, "CPU_FEATURES", None)
    try:
        features = binding.get_host_cpu_features().flatten() if features is None else features
    except RuntimeError:  # LLVM cannot ask every kind of processor.
        return False
    return "+avx512f" in features


# A tile fills most of the registers: 24 of AVX-512's 32, 12 of AVX2's 16, 24 of NEON's 32.
_ROWS = 6
_LANES, _VECTORS = (16, 4) if _has_avx512() else (8, 2)
_COLUMNS = _LANES * _VECTORS
_DEPTH = 128
"""How many terms of the sums one pass takes, so that its panel of `b` stays in the cache."""


@inlined
def add_product(a: ndarray, b: ndarray, out: ndarray) -> None:
    """out += a @ b in float32.

    `a` may have any strides, and spare rows and columns. The others are in C order.
    """
    _add_panels(a[::1, ::1], b, np.bool_(False), out)  # Plain types, so one compilation serves all.


@inlined
def add_product_transposed(a: ndarray, b: ndarray, out: ndarray) -> None:
    """out += a @ b.T."""
    _add_panels(a[::1, ::1], b, np.bool_(True), out)


@inner
def add_dots(a: ndarray, b: ndarray, out: ndarray) -> None:
    """out += a @ b.T by dot products. With few rows, that is quicker than to transpose `b`."""
    for column in range(0, len(b), _LANES):
        for row in range(len(out)):
            _dots_tile(a, b, out, row, column)


def check() -> None:
    """Raise unless one tile compiles and is right. A whole product would take longer."""
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    b = np.arange(9, dtype=np.float32).reshape(3, 3)
    out = np.zeros((2, 3), np.float32)
    _add_one_tile(a, b, out)
    if out.tolist() != [[15, 18, 21], [42, 54, 66]]:
        raise ArithmeticError(f"a trial product came out as {out.tolist()}")


@kernel
def _add_one_tile(a: ndarray, b: ndarray, out: ndarray) -> None:
    _edge_tile(a, b, out, 0, 0)


@inner
def _add_panels(a: ndarray, b: ndarray, is_transposed: np.bool_, out: ndarray) -> None:
    """Add the product to `out`, one panel of `b` at a time."""
    rows, columns = out.shape
    terms = b.shape[1] if is_transposed else len(b)
    # Copying a panel pays if many rows read it, and its own rows are far apart.
    copies = is_transposed or (rows > 8 * _ROWS and columns > 4 * _COLUMNS)
    room = np.empty((_DEPTH if copies else 0, _COLUMNS), np.float32)
    for first in range(0, terms, _DEPTH):
        depth = min(_DEPTH, terms - first)
        for column in range(0, columns, _COLUMNS):
            width = min(_COLUMNS, columns - column)
            if is_transposed:
                block = b[column : column + width, first : first + depth]
                for j in range(0, width - _LANES + 1, _LANES):
                    for k in range(0, depth - _LANES + 1, _LANES):
                        _transpose_tile(block, block, room, j, k)
                for j in range(width):
                    for k in range(depth & -_LANES if j < width & -_LANES else 0, depth):
                        room[k, j] = block[j, k]
            elif copies:
                for k in range(depth):
                    line = b[first + k, column:]
                    for j in range(width):
                        room[k, j] = line[j]
            panel = room[:depth, :width] if copies else b[first : first + depth, column:]
            left = a[:, first:]
            target = out[:, column:]
            for row in range(0, rows, _ROWS):
                if width < _COLUMNS:
                    for part in range(0, width, _COLUMNS // 2):
                        _edge_tile(left, panel, target, row, part)
                elif rows == 1:
                    _row_tile(left, panel, target, row, 0)
                else:
                    _whole_tile(left, panel, target, row, 0)


def _tile(rows: int, vectors: int, is_edge: bool) -> Any:
    """Make a function that adds `a @ b` to the tile at `out[row, column]`.

    Rows past the last repeat it. At an edge, lanes past the last column are left alone.
    """

    def generate(builder: Any, a: Any, b: Any, out: Any, row: Any, column: Any) -> None:
        height, width = cgutils.unpack_tuple(builder, out.shape)
        lanes = _Lanes(builder)
        index = row.type
        down = [builder.add(row, index(i)) for i in range(rows)]
        last = builder.sub(height, index(1))
        down = [builder.select(builder.icmp_signed("<", i, last), i, last) for i in down]
        across = [builder.add(column, index(_LANES * j)) for j in range(vectors)]
        masks = [lanes.below(builder.sub(width, j)) if is_edge else None for j in across]
        pairs = list(zip(across, masks, strict=True))
        sums = [
            [cgutils.alloca_once_value(builder, lanes.load(out, i, j, mask)) for j, mask in pairs]
            for i in down
        ]
        with cgutils.for_range(builder, builder.extract_value(b.shape, 0)) as term:
            right = [lanes.load(b, term.index, j, mask) for j, mask in pairs]
            for i, row_sums in zip(down, sums, strict=True):
                left = lanes.broadcast(builder.load(lanes.address(a, i, term.index)))
                for vector, total in zip(right, row_sums, strict=True):
                    builder.store(lanes.multiply_add(left, vector, builder.load(total)), total)
        for i, row_sums in zip(down, sums, strict=True):
            for (j, mask), total in zip(pairs, row_sums, strict=True):
                lanes.store(builder.load(total), out, i, j, mask)

    return _as_intrinsic(generate)


def _generate_dots(builder: Any, a: Any, b: Any, out: Any, row: Any, column: Any) -> None:
    """Add the dot products of `a[row]` with a vector's worth of rows from `b[column]` on."""
    count, terms = cgutils.unpack_tuple(builder, b.shape)
    lanes = _Lanes(builder)
    index = row.type
    last = builder.sub(count, index(1))
    others = [builder.add(column, index(j)) for j in range(_LANES)]
    others = [builder.select(builder.icmp_signed("<", j, last), j, last) for j in others]
    sums = [cgutils.alloca_once_value(builder, lanes.ZEROS) for _ in others]

    def add_terms(first: Any, mask: Any) -> None:
        left = lanes.load(a, row, first, mask)
        for j, total in zip(others, sums, strict=True):
            right = lanes.load(b, j, first, mask)
            builder.store(lanes.multiply_add(left, right, builder.load(total)), total)

    whole = builder.and_(terms, index(-_LANES))
    with cgutils.for_range_slice(builder, index(0), whole, index(_LANES)) as (first, _):
        add_terms(first, None)
    with builder.if_then(builder.icmp_signed("<", whole, terms)):
        add_terms(whole, lanes.below(builder.sub(terms, whole)))

    dots = lanes.totals([builder.load(total) for total in sums])
    mask = lanes.below(builder.sub(count, column))
    lanes.store(builder.fadd(lanes.load(out, row, column, mask), dots), out, row, column, mask)


def _generate_transpose(builder: Any, a: Any, _: Any, out: Any, row: Any, column: Any) -> None:
    """Copy a square of `a`, a vector wide, from (row, column) to (column, row) in `out`."""
    lanes = _Lanes(builder)
    offsets = [row.type(i) for i in range(_LANES)]
    vectors = [lanes.load(a, builder.add(row, i), column, None) for i in offsets]
    for _ in range(_LANES.bit_length() - 1):
        evens, odds = zip(*lanes.unzipped(vectors), strict=True)
        vectors = [*evens, *odds]
    for i, vector in zip(offsets, vectors, strict=True):
        lanes.store(vector, out, builder.add(column, i), row, None)


def _as_intrinsic(generate: Callable[..., None]) -> Any:
    """Make a function of three float32 matrices, a row and a column, out of what emits its code."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        matrices = [
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], arguments, strict=False)
        ]
        generate(builder, *matrices, *arguments[3:])

    def typed(_: Any, a: Any, b: Any, out: Any, row: Any, column: Any) -> Any:
        if {a.dtype, b.dtype, out.dtype} != {numba.float32}:
            return None
        return numba.void(a, b, out, numba.intp, numba.intp), lower

    return intrinsic(typed)


class _Lanes:
    """An emitter of LLVM instructions on vectors of floats."""

    _FLOATS = ir.VectorType(ir.FloatType(), _LANES)
    _ALIGNMENT = ir.IntType(32)(4)
    ZEROS = _FLOATS(None)

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def address(self, matrix: Any, row: Any, column: Any) -> Any:
        builder = self._builder
        down, across = cgutils.unpack_tuple(builder, matrix.strides)
        offset = builder.add(builder.mul(row, down), builder.mul(column, across))
        first = builder.bitcast(matrix.data, ir.IntType(8).as_pointer())
        return builder.bitcast(builder.gep(first, [offset]), matrix.data.type)

    def load(self, matrix: Any, row: Any, column: Any, mask: Any) -> Any:
        place = self._builder.bitcast(self.address(matrix, row, column), self._FLOATS.as_pointer())
        if mask is None:
            return self._builder.load(place, align=4)
        return self._call("masked.load", self._FLOATS, place, self._ALIGNMENT, mask, self.ZEROS)

    def store(self, vector: Any, matrix: Any, row: Any, column: Any, mask: Any) -> None:
        place = self._builder.bitcast(self.address(matrix, row, column), self._FLOATS.as_pointer())
        if mask is None:
            self._builder.store(vector, place, align=4)
        else:
            self._call("masked.store", ir.VoidType(), vector, place, self._ALIGNMENT, mask)

    def broadcast(self, value: Any) -> Any:
        """Put the value in every lane."""
        blank = ir.VectorType(value.type, _LANES)(None)
        lane = ir.IntType(32)
        first = self._builder.insert_element(blank, value, lane(0))
        return self._builder.shuffle_vector(first, blank, ir.VectorType(lane, _LANES)(None))

    def below(self, count: Any) -> Any:
        """Select the first `count` lanes."""
        numbers = ir.VectorType(count.type, _LANES)(list(range(_LANES)))
        return self._builder.icmp_signed("<", numbers, self.broadcast(count))

    def multiply_add(self, left: Any, right: Any, total: Any) -> Any:
        return self._call("fmuladd", self._FLOATS, left, right, total)

    def unzipped(self, vectors: list[Any]) -> list[tuple[Any, Any]]:
        """Return for each two neighbouring vectors their even lanes, and their odd ones."""
        selector = ir.VectorType(ir.IntType(32), _LANES)
        even, odd = (selector(list(range(first, 2 * _LANES, 2))) for first in (0, 1))
        shuffle = self._builder.shuffle_vector
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        return [(shuffle(*pair, even), shuffle(*pair, odd)) for pair in pairs]

    def totals(self, vectors: list[Any]) -> Any:
        """Sum each of as many vectors as there are lanes, into its own lane of one vector."""
        while len(vectors) > 1:
            vectors = [self._builder.fadd(*halves) for halves in self.unzipped(vectors)]
        return vectors[0]

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        suffix = f"v{_LANES}f32.p0" if name.startswith("masked") else f"v{_LANES}f32"
        kind = ir.FunctionType(result, [x.type for x in arguments])
        function = cgutils.get_or_insert_function(
            self._builder.module, kind, f"llvm.{name}.{suffix}"
        )
        return self._builder.call(function, arguments)


_whole_tile = _tile(_ROWS, _VECTORS, is_edge=False)
_row_tile = _tile(1, _VECTORS, is_edge=False)
_edge_tile = _tile(_ROWS, _VECTORS // 2, is_edge=True)
_dots_tile = _as_intrinsic(_generate_dots)
_transpose_tile = _as_intrinsic(_generate_transpose)
