"""Decision trees, on the tables of `portable/c/trees.c`. A split takes 14 to 18 cycles.

A feature that is a positive number is compared by its bits as they are; a negative one or NaN
leaves the loop for a few instructions. Leaves that are votes are counted. Others are added by a
float addition of our own, which is quick because it needs no case for infinity, NaN or subnormals.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from smidgen.cortex_m.assembler import LR, R1, R3, R4, Assembler, Reg, Routine
from smidgen.cortex_m.kernels.armv6m.access import assembler_for
from smidgen.cortex_m.kernels.kernel import Argument, Call, Declined, Kernel, Layer, Loop, Offer
from smidgen.cortex_m.kernels.portable.trees import pair_calls, row_buffers
from smidgen.cortex_m.kernels.tree_tables import TEST_FLAG_BITS, Walks, tree_tables
from smidgen.cortex_m.targets import Target
from smidgen.ir import ops

FEATURES, TREE = Reg(0, "features"), Reg(2, "tree")
SPLIT, THRESHOLD, WORD = Reg(1, "split"), Reg(3, "threshold"), Reg(4, "test and link")
VALUE, INFINITY, TERM = Reg(5, "feature"), Reg(6, "infinity"), Reg(7, "term's offset")
OUTPUT, SPLITS, TERMS = Reg(8, "output"), Reg(9, "splits"), Reg(10, "terms")
WEIGHTS, LAST = Reg(11, "weights"), Reg(12, "end of the trees")

_INFINITY_BITS = 0x7F800000
_FRACTION_BITS = 23
_SMALLEST_WEIGHT = 2.0**-100
"""Sums of weights from here up are multiples of 2**-123, and so are never subnormal."""

_TREE_BYTES = 8
_PAST_ABOVE_IS_LEAF, _PAST_NAN_IS_BELOW = 14, 16
"""Shifting a split's second word left by so much moves that flag into the carry."""


def tree_ensemble(layer: Layer, op: ops.TreeEnsemble) -> Iterator[Offer]:
    tables, outputs = tree_tables(op), layer.output.shape[-1]
    if not tables.votes and layer.target.fpu:
        yield Declined("C adds its leaves on the FPU")
        return
    if not tables.votes and (tables.weights[tables.weights != 0].abs() < _SMALLEST_WEIGHT).any():
        yield Declined("its sums could be subnormal")
        return
    trees = len(tables.trees)

    def counts(walks: Walks, above: float, negative: float, doublings: int) -> dict[str, float]:
        return {
            "goes on above": (walks.splits - trees) * above,
            "goes on below": (walks.splits - trees) * (1 - above),
            "negative": negative,
            "terms": walks.terms / trees,
            "doublings": doublings,
        }

    usual = counts(tables.usual, above=0.5, negative=0.25, doublings=2)
    # One more split for each term stands for the way out above, which is not priced by itself.
    longest = tables.longest._replace(splits=tables.longest.splits + tables.longest.terms)
    worst = counts(longest, above=1, negative=1, doublings=_FRACTION_BITS + 1)
    routine = _routine(
        layer.target, trees, outputs, votes=tables.votes, paired=op.pair_total is not None
    )
    arguments: tuple[Argument, ...] = *row_buffers(layer), *tables.arrays.values()
    walk = Call(routine, arguments, counts=usual, worst_counts=worst)
    rows = layer.output.numel // outputs
    yield Kernel("armv6m trees", (Loop(rows, (walk, *pair_calls(layer, op))),))


@cache
def _routine(target: Target, trees: int, outputs: int, *, votes: bool, paired: bool) -> Routine:
    asm = assembler_for(
        target,
        "count_votes" if votes else "sum_leaves",
        f"Walks {trees} trees. Arguments: features, output, trees, splits, terms, weights.",
    )
    asm.mov(OUTPUT, R1)
    asm.mov(SPLITS, R3)
    for register, index in ((TERMS, 4), (WEIGHTS, 5)):
        asm.ldr(R3, asm.argument(index))
        asm.mov(register, R3)
    asm.add_constant(R3, TREE, trees * _TREE_BYTES)
    asm.mov(LAST, R3)
    asm.movs(R3, 0)
    with asm.loop(R4, outputs):
        asm.stm(R1.updated, [R3])
    if votes:  # the addition needs its register
        asm.constant(INFINITY, _INFINITY_BITS)

    next_tree = asm.place("tree")
    if not votes:
        asm.constant(INFINITY, _INFINITY_BITS)
    _find_leaf(asm, votes=votes)
    if votes:
        _count_vote(asm)
    else:
        _add_leaf(asm)
    asm.cmp(TREE, LAST)
    asm.branch(next_tree, "ne", turns=trees)
    if votes:
        _votes_to_sums(asm, trees, outputs, paired=paired)
    return asm.finish()


def _find_leaf(asm: Assembler, *, votes: bool) -> None:
    """Walk the next tree, and leave the offset of its leaf in `TERM`."""
    names = "split", "compare", "below", "above", "above_leaf", "unusual", "leaf"
    split, compare, below, above, above_leaf, unusual, leaf = map(asm.label, names)
    asm.ldm(TREE.updated, [SPLIT, TERM])
    asm.add(SPLIT, SPLIT, SPLITS)
    asm.branch(split)

    asm.place(above)
    asm.lsls(VALUE, WORD, _PAST_ABOVE_IS_LEAF)  # and BELOW_IS_LEAF becomes the sign
    asm.branch(above_leaf, "hs", taken=0)  # the way out is priced on the other side
    asm.branch(split, "mi", taken=0)
    asm.uxth(WORD, WORD)
    asm.lsls(WORD, WORD, 3)
    asm.adds(SPLIT, SPLIT, WORD)

    asm.place(split)
    asm.ldm(SPLIT.updated, [THRESHOLD, WORD])
    asm.lsrs(VALUE, WORD, 16 + TEST_FLAG_BITS)
    asm.lsls(VALUE, VALUE, 2)
    asm.ldr(VALUE, FEATURES[VALUE])
    asm.cmp(VALUE, INFINITY)
    asm.branch(unusual, "hi", taken="negative")
    asm.place(compare)
    asm.cmp(VALUE, THRESHOLD)
    asm.branch(above, "gt", times="goes on above")
    asm.place(below)
    asm.lsls(VALUE, WORD, _PAST_ABOVE_IS_LEAF)
    asm.branch(split, "pl", times="goes on below")

    asm.place(leaf)
    asm.uxth(WORD, WORD)
    asm.adds(TERM, TERM, WORD)
    asm.lsls(TERM, TERM, 1)

    with asm.subroutine(unusual, returns=False):
        asm.lsls(VALUE, VALUE, 1)
        asm.lsrs(VALUE, VALUE, 1)
        asm.cmp(VALUE, INFINITY)
        with asm.skip_if("hi", taken=0):
            asm.emit("mvns", VALUE, VALUE)  # the larger a negative number's size, the lower it is
            asm.branch(compare)
        asm.lsls(VALUE, WORD, _PAST_NAN_IS_BELOW)
        asm.branch(below, "hs")
        asm.branch(above)

    with asm.subroutine(above_leaf, returns=False):
        asm.branch(leaf, "pl")
        asm.comment("Both children are leaves, and this one follows the other's terms.")
        if votes:
            asm.adds(TERM, TERM, 1)
        else:
            asm.uxth(SPLIT, WORD)
            skip = asm.place("skip_term")
            asm.adds(VALUE, TERM, SPLIT)
            asm.lsls(VALUE, VALUE, 1)
            asm.add(VALUE, VALUE, TERMS)
            asm.ldrh(VALUE, VALUE[0])
            asm.adds(TERM, TERM, 1)
            asm.lsrs(VALUE, VALUE, 1)
            asm.branch(skip, "hs")
        asm.branch(leaf)


def _count_vote(asm: Assembler) -> None:
    address, count = TERM, Reg(3, "count")
    asm.add(TERM, TERM, TERMS)
    asm.ldrh(address, TERM[0])
    asm.lsls(address, address, 1)
    asm.add(address, address, OUTPUT)
    asm.ldr(count, address[0])
    asm.adds(count, count, 1)
    asm.str_(count, address[0])


def _votes_to_sums(asm: Assembler, trees: int, outputs: int, *, paired: bool) -> None:
    output, table, count = Reg(1, "next output"), Reg(0, "sums of votes"), Reg(3, "count")
    asm.mov(output, OUTPUT)
    asm.mov(table, WEIGHTS)
    if paired:
        asm.comment("The second half of the table is for the first output.")
        asm.ldr(count, output[4])
        asm.add_constant(count, count, trees + 1, spare=R4)
        asm.str_(count, output[0])
    with asm.loop(R4, outputs):
        asm.ldr(count, output[0])
        asm.lsls(count, count, 2)
        asm.ldr(count, table[count])
        asm.stm(output.updated, [count])


def _add_leaf(asm: Assembler) -> None:
    spare, total, weight, address = R1, Reg(3, "sum"), Reg(4, "weight"), LR.named("sum's place")
    next_term = asm.place("term")
    asm.mov(spare, TERMS)
    asm.ldrh(spare, spare[TERM])
    asm.lsrs(spare, spare, 1)
    asm.lsls(spare, spare, 2)
    asm.add(spare, spare, OUTPUT)
    asm.mov(address, spare)
    asm.ldr(total, spare[0])
    asm.lsls(spare, TERM, 1)
    asm.add(spare, spare, WEIGHTS)
    asm.ldr(weight, spare[0])
    _add_floats(asm)
    asm.mov(spare, address)
    asm.str_(total, spare[0])
    asm.mov(spare, TERMS)
    asm.ldrh(spare, spare[TERM])
    asm.adds(TERM, TERM, 2)
    asm.lsrs(spare, spare, 1)
    asm.branch(next_term, "hs", turns="terms")


def _add_floats(asm: Assembler) -> None:
    """r3 += r4, for normal numbers and zero. It also uses r1, r5 and r6.

    The smaller one's significand is shifted to the larger one's exponent and added to its bits.
    That is the result unless it changes the exponent. `rest` holds what was shifted out.
    """
    spare, large, small, gap, rest = R1, R3, R4, Reg(5, "gap of exponents"), Reg(6, "rest")
    rounding, normalize, done = map(asm.label, ("round", "normalize", "added"))
    asm.lsls(spare, large, 1)
    asm.lsls(gap, small, 1)
    asm.cmp(spare, gap)
    with asm.skip_if("hs", typically=0.8):
        asm.mov(rest, large)
        asm.mov(large, small)
        asm.mov(small, rest)
        asm.lsls(spare, large, 1)
        asm.lsls(gap, small, 1)
    asm.lsrs(gap, gap, _FRACTION_BITS + 1)
    asm.branch(done, "eq", typically=0.1)
    asm.lsrs(spare, spare, _FRACTION_BITS + 1)
    asm.subs(gap, spare, gap)
    asm.cmp(gap, _FRACTION_BITS + 2)
    asm.branch(done, "hi", taken=0)
    asm.movs(spare, large)
    asm.eors(spare, spare, small)
    asm.lsls(small, small, 32 - _FRACTION_BITS)
    asm.adds(small, small, 1)  # the leading one, which the rotation takes to the top
    asm.movs(rest, 1)
    asm.emit("rors", small, small, rest)
    asm.lsrs(small, small, 31 - _FRACTION_BITS)
    asm.movs(rest, small)
    asm.lsrs(small, small, gap)
    asm.rsbs(gap, gap, 0)
    asm.adds(gap, gap, 32)
    asm.lsls(rest, rest, gap)
    asm.cmp(spare, 0)
    with asm.skip_if("pl", typically=0.5):
        asm.comment("The signs differ: negate both words.")
        asm.movs(gap, 0)
        asm.rsbs(rest, rest, 0)
        asm.emit("sbcs", gap, gap, small)
        asm.movs(small, gap)
    result = small
    asm.adds(result, small, large)
    asm.movs(spare, large)
    asm.eors(spare, spare, result)
    asm.lsrs(spare, spare, _FRACTION_BITS)
    asm.branch(normalize, "ne", typically=0.3)
    asm.place(rounding)
    asm.comment("Up if the rest is more than a half, or a half of an odd result.")
    asm.constant(gap, 2**31 - 1)
    asm.movs(large, 0)
    asm.lsrs(spare, result, 1)
    asm.adcs(gap, gap, rest)
    asm.adcs(large, large, result)
    asm.place(done)

    with asm.subroutine(normalize, returns=False):
        exponent, significand, packing = large, result, asm.label("pack")
        asm.lsrs(exponent, large, _FRACTION_BITS)
        asm.subs(exponent, exponent, 1)  # the leading one adds that back
        asm.lsls(spare, exponent, _FRACTION_BITS)
        asm.subs(significand, result, spare)
        asm.lsrs(spare, significand, _FRACTION_BITS + 1)
        with asm.skip_if("eq", typically=0.5):
            asm.lsrs(rest, rest, 1)
            asm.lsls(spare, significand, 31)
            asm.adds(rest, rest, spare)
            asm.lsrs(significand, significand, 1)
            asm.adds(exponent, exponent, 1)
            asm.branch(packing)
        asm.movs(spare, significand)
        asm.emit("orrs", spare, spare, rest)
        with asm.skip_if("ne", taken=1):
            asm.movs(large, 0)
            asm.branch(done)
        doubling = asm.place("double")
        asm.subs(exponent, exponent, 1)
        asm.adds(rest, rest, rest)
        asm.adcs(significand, significand, significand)
        asm.lsrs(spare, significand, _FRACTION_BITS)
        asm.branch(doubling, "eq", turns="doublings")
        asm.place(packing)
        asm.lsls(exponent, exponent, _FRACTION_BITS)
        asm.adds(result, significand, exponent)
        asm.branch(rounding)
