"""Arithmetic on tiles: small blocks of floats that a numba kernel keeps in vector registers.

A tile has `rows` rows of `vectors` vectors of `LANES` floats, fixed at compile time. Operators broadcast over rows,
vectors and plain numbers, as numpy's do. Every lane gets the same IEEE operations in the order written, so a result
does not depend on its place in a tile. A comparison gives a tile of masks, for `where`.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.extending import lower_builtin, models, register_model, type_callable

from bigkge.kernels.cpu.numba_internals import cast, cpu_features, declare_function, llvm_type, pack_array, unpack_tuple

FEATURES = cpu_features()
LANES = 16 if "+avx512f" in FEATURES else 8  # on Arm, LLVM makes each vector of two of its 32 registers
SIGN_SCALE = 1.0 if LANES == 16 else 2.0  # the size of `scaled_sign`: whichever takes a single instruction
TINY = 1e-30  # added to a square, it keeps the inverse of a zero length finite
HAS_PAIR_PRODUCTS = "+avx512bf16" in FEATURES

intrinsic: Any = extending.intrinsic  # its own annotation mistakes the typing context for an argument of each call

Tile = Any  # a tile, as a kernel sees it
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Emitter = Callable[..., Value]

INT = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(INT, LANES)


class TileType(types.Type):
    """numba's type for a tile."""

    def __init__(self, rows: int, vectors: int) -> None:
        self.rows, self.vectors = rows, vectors
        super().__init__(f"Tile({rows}, {vectors})")

    def cells(self) -> list[tuple[int, int]]:
        """The (row, vector) of each of the tile's vectors, in the order that they are stored."""
        return [(row, vector) for row in range(self.rows) for vector in range(self.vectors)]


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(FLOATS, tile.rows * tile.vectors))


def splat(builder: Builder, scalar: Value) -> Value:
    """Emit a vector with `scalar` in every lane."""
    vector = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(vector, scalar, INT(0)), vector, INTS([0] * LANES))


def call(builder: Builder, name: str, result: ir.Type, *operands: Value) -> Value:
    """Emit a call of an LLVM intrinsic."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(declare_function(builder.module, signature, name), operands)


def _lanewise(emit: Emitter, *names: Any) -> Any:
    """A function of tiles that applies `emit(builder, *vectors)` to each vector. So do the operators in `names`."""

    def function(*operands: Tile) -> Tile:
        raise TypeError("tiles exist only inside kernels")

    def result_type(*operands: types.Type) -> TileType | None:
        tiles = [operand for operand in operands if isinstance(operand, TileType)]
        return TileType(max(t.rows for t in tiles), max(t.vectors for t in tiles)) if tiles else None

    def lower(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        def pick(kind: Any, value: Value, row: int, vector: int) -> Value:
            if isinstance(kind, TileType):
                return builder.extract_value(value, row % kind.rows * kind.vectors + vector % kind.vectors)
            return splat(builder, cast(context, builder, value, kind, types.float32))

        operands = list(zip(signature.args, values, strict=True))
        cells = signature.return_type.cells()
        return pack_array(builder, [emit(builder, *[pick(*o, *cell) for o in operands]) for cell in cells])

    arity = emit.__code__.co_argcount - 1
    typers: list[Any] = [lambda a: result_type(a), lambda a, b: result_type(a, b), lambda a, b, c: result_type(a, b, c)]
    lower_builtin(function, *[types.Any] * arity)(lower)
    for name in (function, *names):
        type_callable(name)(lambda context: typers[arity - 1])
    for name in names:
        mixes = [(TileType, TileType), (TileType, types.Number), (types.Number, TileType)]
        for mix in mixes if arity == 2 else [(TileType,)]:
            lower_builtin(name, *mix)(lower)
    return function


def _bits(builder: Builder, x: Value) -> Value:
    return builder.bitcast(x, INTS)


def _compare(relation: str) -> Emitter:
    return lambda b, x, y: b.bitcast(b.sext(b.fcmp_ordered(relation, x, y), INTS), FLOATS)


def _sqrt(builder: Builder, x: Value) -> Value:
    return call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, x)


def _fma(builder: Builder, x: Value, y: Value, z: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, z)


def _scaled_sign(builder: Builder, x: Value) -> Value:
    size, zero = FLOATS([SIGN_SCALE] * LANES), FLOATS(None)
    if LANES == 16:
        # A digit for each class of input, from the right: two NaNs and zero give 0; one, +inf and the other positive
        # numbers give 1 (A); -inf and the other negative numbers give -1 (9).
        table = INTS([0xA9A9A888 - (1 << 32)] * LANES)
        options = INT(0), ir.IntType(16)(-1), INT(4)  # no exceptions, all lanes, the current rounding
        return call(builder, "llvm.x86.avx512.mask.fixupimm.ps.512", FLOATS, x, x, table, *options)
    if "+avx2" in FEATURES:
        # 2.0 is the float whose bits, negated as an integer, are those of its negative.
        signed = call(builder, "llvm.x86.avx2.psign.d", INTS, _bits(builder, size), _bits(builder, x))
        return builder.bitcast(signed, FLOATS)
    signed = call(builder, f"llvm.copysign.v{LANES}f32", FLOATS, size, x)
    return builder.select(builder.fcmp_ordered("==", x, zero), zero, signed)


class _BFloat16(ir.Type):
    """LLVM's type, which llvmlite has no class for."""

    def _to_string(self) -> str:
        return "bfloat"


_HALVES = ir.VectorType(_BFloat16(), 2 * LANES)  # made once, since such types are equal only to themselves


def _high_half(builder: Builder, bits: Value) -> Value:
    return builder.and_(bits, INTS([-1 << 16] * LANES))


def _as_pair(builder: Builder, x: Value, y: Value) -> Value:
    low, high = (builder.add(_bits(builder, each), INTS([1 << 15] * LANES)) for each in (x, y))
    return builder.bitcast(builder.or_(builder.lshr(low, INTS([16] * LANES)), _high_half(builder, high)), FLOATS)


def _add_pair_products(builder: Builder, x: Value, y: Value, total: Value) -> Value:
    if HAS_PAIR_PRODUCTS:
        factors = (builder.bitcast(each, _HALVES) for each in (x, y))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *factors)
    highs = (builder.bitcast(_high_half(builder, _bits(builder, each)), FLOATS) for each in (x, y))
    lows = (builder.bitcast(builder.shl(_bits(builder, each), INTS([16] * LANES)), FLOATS) for each in (x, y))
    return _fma(builder, *lows, _fma(builder, *highs, total))  # type: ignore[call-arg]


def _twice_rsqrt(builder: Builder, x: Value) -> Value:
    if LANES == 16:
        guess = call(builder, "llvm.x86.avx512.rsqrt14.ps.512", FLOATS, x, FLOATS(None), ir.IntType(16)(-1))
    elif "+avx" in FEATURES:
        guess = call(builder, "llvm.x86.avx.rsqrt.ps.256", FLOATS, x)
    else:
        return builder.fdiv(FLOATS([2.0] * LANES), _sqrt(builder, x))
    newton = _fma(builder, builder.fneg(builder.fmul(x, guess)), guess, FLOATS([3.0] * LANES))
    return builder.fmul(guess, newton)


_lanewise(lambda b, x, y: b.fadd(x, y), operator.add, operator.iadd)
_lanewise(lambda b, x, y: b.fsub(x, y), operator.sub, operator.isub)
_lanewise(lambda b, x, y: b.fmul(x, y), operator.mul, operator.imul)
_lanewise(lambda b, x, y: b.fdiv(x, y), operator.truediv)
_lanewise(lambda b, x: b.fneg(x), operator.neg)
_lanewise(lambda b, x: call(b, f"llvm.fabs.v{LANES}f32", FLOATS, x), abs)
_lanewise(_compare("<"), operator.lt)
_lanewise(_compare(">"), operator.gt)

sqrt = _lanewise(_sqrt)
fma = _lanewise(_fma)  # x * y + z
where = _lanewise(lambda b, mask, x, y: b.select(b.icmp_signed("<", _bits(b, mask), INTS(None)), x, y))
at_least = _lanewise(lambda b, x, floor: b.select(b.fcmp_ordered(">", floor, x), floor, x))  # a NaN in x stays
scaled_sign = _lanewise(_scaled_sign)  # ±SIGN_SCALE or 0; x must not be -0.0
as_pair = _lanewise(_as_pair)  # x and y rounded to bfloat16, side by side in the bits of one float
add_pair_products = _lanewise(_add_pair_products)  # x[0] * y[0] + x[1] * y[1] + z, for two such pairs
twice_rsqrt = _lanewise(_twice_rsqrt)  # 2 / sqrt(x) to 22 bits, for a finite, normal x
# The float whose exponent field is the low bits of x's mantissa.
exponent_from = _lanewise(lambda b, x: b.bitcast(b.shl(_bits(b, x), INTS([23] * LANES)), FLOATS))


@intrinsic(prefer_literal=True)
def zeros(typing: Any, rows: Any, vectors: Any) -> Any:
    """A tile of zeros, whose size must be constant."""
    tile = TileType(rows.literal_value, vectors.literal_value)
    return tile(rows, vectors), lambda *_: ir.Constant(llvm_type(tile), None)


@intrinsic
def lane_numbers(typing: Any) -> Any:
    """The vector 0, 1, 2 and so on."""
    return TileType(1, 1)(), lambda context, builder, *_: pack_array(builder, [FLOATS(list(map(float, range(LANES))))])


@intrinsic
def add_products(typing: Any, total: Any, x: Any, y: Any) -> Any:
    """One vector, `total`, plus the products of the rows of `x` and `y`."""

    def lower(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        vector = builder.extract_value(values[0], 0)
        for row in range(x.rows):
            vector = _fma(builder, builder.extract_value(values[1], row), builder.extract_value(values[2], row), vector)
        return pack_array(builder, [vector])

    return total(total, x, y), lower


def _reduction(combine: Emitter) -> Any:
    """A function that combines all of a tile's numbers into one, always in the same order."""

    @intrinsic
    def reduce(typing: Any, tile: Any) -> Any:
        def lower(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
            vector, *others = unpack_tuple(builder, values[0])
            for other in others:
                vector = combine(builder, vector, other)
            for level in range(1, LANES.bit_length()):
                partners = INTS([lane ^ (LANES >> level) for lane in range(LANES)])
                vector = combine(builder, vector, builder.shuffle_vector(vector, vector, partners))
            return builder.extract_element(vector, INT(0))

        return types.float32(tile), lower

    return reduce


sum_of = _reduction(lambda b, x, y: b.fadd(x, y))
max_of = _reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def transpose(typing: Any, tile: Any) -> Any:
    """The transpose of a tile of `LANES` rows of one vector."""

    def lower(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        rows = unpack_tuple(builder, values[0])
        for level in range(1, LANES.bit_length()):
            bit = LANES >> level  # swap this bit of the row number with the same bit of the lane number
            low = INTS([LANES + lane - bit if lane & bit else lane for lane in range(LANES)])
            high = INTS([LANES + lane if lane & bit else lane + bit for lane in range(LANES)])
            rows = [
                builder.shuffle_vector(rows[r & ~bit], rows[r | bit], high if r & bit else low) for r in range(LANES)
            ]
        return pack_array(builder, rows)

    return tile(tile), lower
