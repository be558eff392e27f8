"""For each instruction of a function: which kind of use it makes of which slots of its frame."""

import dis
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple


class Use(enum.Enum):
    # C code gets the operands, and may look into them as deep as it can.
    CONTENTS = enum.auto()
    # It only counts or lists the items of its operand.
    ITEMS = enum.auto()
    OPERATOR = enum.auto()
    # The rest have one of these as their first operand.
    ATTRIBUTE = enum.auto()
    SUPER_ATTRIBUTE = enum.auto()
    SUBSCRIPT = enum.auto()
    MEMBERSHIP = enum.auto()
    CELL = enum.auto()
    CALL = enum.auto()
    UNPACKING_CALL = enum.auto()
    # These have no operands.
    GLOBAL = enum.auto()
    UNKNOWN = enum.auto()


class Action(NamedTuple):
    use: Use
    first_slot: int
    slots: int
    # A name, or the names of a call's keyword arguments. None if those are its last operand.
    detail: Any
    writes: bool


class Layout(NamedTuple):
    # By offset. Instructions that only move references have none.
    actions: dict[int, Action]
    # The slots of the cells that each call makes, and of its `*args` and `**kwargs`.
    new_cells: tuple[int, ...]
    packed_arguments: range


def _each(names: str, use: Use, count: int | Callable[[int], int]) -> dict[str, Any]:
    return dict.fromkeys(names.split(), (use, count))


_USES: dict[str, tuple[Use, Any]] = {
    **_each("LOAD_ATTR LOAD_METHOD STORE_ATTR DELETE_ATTR IMPORT_FROM", Use.ATTRIBUTE, 1),
    **_each("LOAD_SUPER_ATTR", Use.SUPER_ATTRIBUTE, 1),
    **_each("BINARY_SUBSCR DELETE_SUBSCR", Use.SUBSCRIPT, 2),
    **_each("STORE_SUBSCR", Use.SUBSCRIPT, 3),
    **_each("CONTAINS_OP", Use.MEMBERSHIP, 2),
    **_each("LOAD_DEREF STORE_DEREF DELETE_DEREF", Use.CELL, 1),
    **_each("LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF", Use.CELL, 1),
    **_each("LOAD_GLOBAL STORE_GLOBAL DELETE_GLOBAL LOAD_NAME", Use.GLOBAL, 0),
    **_each("PRECALL" if sys.version_info < (3, 12) else "CALL", Use.CALL, lambda n: n + 2),
    **_each("CALL_KW", Use.CALL, lambda n: n + 3),
    **_each("CALL_FUNCTION_EX", Use.UNPACKING_CALL, lambda n: 3 + (n & 1)),
    **_each("BINARY_OP COMPARE_OP", Use.OPERATOR, 2),
    **_each("GET_ITER GET_YIELD_FROM_ITER GET_LEN UNPACK_SEQUENCE UNPACK_EX", Use.ITEMS, 1),
    **_each("UNARY_NOT TO_BOOL JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP", Use.ITEMS, 1),
    **{
        f"POP_JUMP_{direction}IF_{truth}": (Use.ITEMS, 1)
        for direction in ("", "FORWARD_", "BACKWARD_")
        for truth in ("TRUE", "FALSE")
    },
    **_each("RETURN_VALUE YIELD_VALUE BEFORE_WITH LOAD_SPECIAL CALL_INTRINSIC_1", Use.CONTENTS, 1),
    **_each("UNARY_INVERT UNARY_NEGATIVE UNARY_POSITIVE", Use.CONTENTS, 1),
    **_each("LIST_APPEND LIST_EXTEND SET_ADD SET_UPDATE DICT_MERGE DICT_UPDATE", Use.CONTENTS, 1),
    **_each("MAP_ADD MATCH_KEYS", Use.CONTENTS, 2),
    **_each("BINARY_SLICE", Use.CONTENTS, 3),
    **_each("STORE_SLICE", Use.CONTENTS, 4),
    **_each("BUILD_TUPLE BUILD_LIST BUILD_SET BUILD_SLICE", Use.CONTENTS, lambda n: n),
    **_each("BUILD_MAP", Use.CONTENTS, lambda n: 2 * n),
    **_each("BUILD_CONST_KEY_MAP", Use.CONTENTS, lambda n: n + 1),
    **_each("FORMAT_SIMPLE CONVERT_VALUE", Use.OPERATOR, 1),
    **_each("FORMAT_WITH_SPEC", Use.OPERATOR, 2),
    **_each("FORMAT_VALUE", Use.OPERATOR, lambda n: 2 if n & 4 else 1),
}
# An instruction that is in neither table keeps its step from being replayed.
_ONLY_MOVES = frozenset(
    """BUILD_STRING CALL CHECK_EXC_MATCH CLEANUP_THROW COPY COPY_FREE_VARS DELETE_FAST DELETE_NAME
    END_FOR END_SEND EXTENDED_ARG FOR_ITER IMPORT_NAME IS_OP JUMP_BACKWARD
    JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD KW_NAMES LIST_TO_TUPLE LOAD_ASSERTION_ERROR
    LOAD_BUILD_CLASS LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_LOCALS LOAD_SMALL_INT
    MAKE_CELL MAKE_FUNCTION MATCH_MAPPING MATCH_SEQUENCE NOP NOT_TAKEN POP_EXCEPT POP_ITER POP_TOP
    PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS RERAISE RESUME RETURN_CONST RETURN_GENERATOR SEND
    SETUP_ANNOTATIONS SET_FUNCTION_ATTRIBUTE STORE_NAME SWAP WITH_EXCEPT_START""".split()  # noqa: SIM905
)
_ENDS_PATH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")


@functools.lru_cache(maxsize=4096)
def layout_of(code: types.CodeType) -> Layout:
    variables = [*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars]
    bytecode = dis.Bytecode(code)
    instructions = [*bytecode]
    depths = _stack_depths(instructions, bytecode.exception_entries)  # type: ignore[attr-defined]
    actions, keywords, start = {}, (), None
    for instruction in instructions:
        name, offset = instruction.opname, instruction.offset
        # Python 3.11 reports an instruction with a long argument at its prefix.
        start = offset if start is None or sys.version_info >= (3, 12) else start
        if name == "KW_NAMES":
            keywords = code.co_consts[instruction.arg or 0]
        elif offset in depths and (use := _use_of(instruction)):
            top = len(variables) + depths[offset]
            actions[start] = _action(instruction, *use, top, keywords)
            keywords = ()
        start = start if name == "EXTENDED_ARG" else None
    first_packed = code.co_argcount + code.co_kwonlyargcount
    packed = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    cells = (*map(variables.index, code.co_cellvars),)
    return Layout(actions, cells, range(first_packed, first_packed + packed))


def is_resumed(frame: types.FrameType) -> bool:
    """For a frame that is being entered: whether it is a generator's that has run before."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_GENERATOR:
        return False
    operation, argument = code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return dis.opname[operation] != "RESUME" or argument & 3 != 0


def is_in_call(frame: types.FrameType) -> bool:
    """Whether the call whose action has been seen is yet to be made, as after 3.11's PRECALL."""
    return sys.version_info < (3, 12) and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "CALL"


def _use_of(instruction: dis.Instruction) -> tuple[Use, int] | None:
    name = instruction.opname
    if name == "BINARY_OP" and instruction.argrepr == "[]":
        name = "BINARY_SUBSCR"
    if name == "CALL_FUNCTION_EX" and instruction.arg is None:
        return Use.UNPACKING_CALL, 4
    if name in _USES:
        use, count = _USES[name]
        return use, count(instruction.arg) if callable(count) else count
    is_harmless = name in _ONLY_MOVES or "_FAST" in name or name.endswith("_NONE")
    return None if is_harmless else (Use.UNKNOWN, 0)


def _action(instruction: dis.Instruction, use: Use, count: int, top: int, keywords: Any) -> Action:
    name = instruction.opname
    first = instruction.arg or 0 if use is Use.CELL else top - count
    detail = {Use.CALL: None if name == "CALL_KW" else keywords, Use.UNKNOWN: name}
    writes = name.startswith(("STORE", "DELETE"))
    return Action(use, first, count, detail.get(use, instruction.argval), writes)


def _stack_depths(instructions: list[dis.Instruction], handlers: Any) -> dict[int, int]:
    """Before each instruction that can be reached."""
    positions = {instruction.offset: at for at, instruction in enumerate(instructions)}
    pending = [(0, 0), *((each.target, each.depth + 1 + each.lasti) for each in handlers)]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for instruction in instructions[positions[offset] :]:
            if instruction.offset in depths:
                break
            depths[instruction.offset] = depth
            name, operation = instruction.opname, (instruction.opcode, instruction.arg)
            if instruction.opcode in dis.hasjrel:
                pending.append(
                    (instruction.argval, depth + dis.stack_effect(*operation, jump=True))
                )
            if name in _ENDS_PATH or (name.startswith("JUMP_") and "_IF_" not in name):
                break
            # A generator is sent a value when it starts, which not every release counts.
            depth += 1 if name == "RETURN_GENERATOR" else dis.stack_effect(*operation, jump=False)
    return depths
