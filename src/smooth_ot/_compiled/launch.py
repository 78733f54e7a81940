"""Compile a function on first use, keep it on disk, and run it on torch's own threads.

numba's `parallel=True` would change torch's thread count and kill forked workers. A second pool
would compete with torch's threads, which spin for a while after each operation.
"""

import ctypes
import dis
import pickle
import sys
import zlib
from array import array
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable, typeof_impl

from .arguments import WORD, numba_type, pack, unpack
from .compiler import InnerCompiler, compile_interruptibly

Arguments = ParamSpec("Arguments")
Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, but NaN and inf keep their meaning.
_INNER: dict[str, Any] = {
    "fastmath": {"contract", "reassoc"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
    "pipeline_class": InnerCompiler,
}
_OUTER: dict[str, Any] = {"no_cfunc_wrapper": True, "nogil": True}
# Waking the other threads costs about as much as this many simple operations.
THREADED_WORK = 20_000
# After about this many, a fraction of a second, compiled code returns so that Python sees Ctrl-C.
WORK_PER_LAUNCH = 2**32
_PACKAGE = __name__.split(".")[0]


def helper(function: Function) -> Function:
    """Make `function` callable from compiled code."""
    registered: Function = register_jitable(**_INNER)(function)
    return registered


class parallel(Generic[Arguments]):
    """Turn `body(task, *arguments)` into `launch(tasks, work, *arguments)`, which runs all tasks.

    `work` is the rough number of operations in all of them. A tensor, which must be contiguous,
    arrives as a pointer to its first number. Compiled code can launch too. Inside one of several
    tasks, that stays on the task's thread.
    """

    def __init__(self, body: Callable[Concatenate[int, Arguments], None]):
        self.body: Any = body
        self._entries: dict[Hashable, Callable[[int, int, int, int], bool]] = {}

    def __call__(self, tasks: int, work: int, *args: Arguments.args, **_: Arguments.kwargs) -> None:
        words: list[int] = []
        kinds = pack(args, words)
        if kinds not in self._entries:
            self._entries[kinds] = compile_interruptibly(partial(self._compile, kinds))
        row, entry, step = array("q", words), self._entries[kinds], tasks
        if work > WORK_PER_LAUNCH:
            threads = torch.get_num_threads()
            step = threads * max(1, tasks * WORK_PER_LAUNCH // (work * threads))
        for first in range(0, tasks, step or 1):
            if entry(first, min(first + step, tasks), work, row.buffer_info()[0]):
                raise MemoryError("A compiled loop of smooth_ot is out of memory.")

    @cached_property
    def _inner(self) -> Any:
        return numba.njit(**_INNER)(self.body)

    def _compile(self, kinds: Hashable) -> Any:
        _link_torch()
        given = numba_type(kinds)
        # numba cannot find a closure in its cache, so each body gets a copy of the template.
        scope = globals() | {"_body": self._inner, "_given": given}
        entry = FunctionType(_entry_template.__code__, scope)
        # It also misses edits to what a function calls or reads, so those are in the name.
        name = f"{self.body.__module__}.{self.body.__name__}"
        entry.__qualname__ = f"{name}_{digest(self.body)}_{zlib.crc32(str(given).encode()):08x}"
        dispatcher: Any = numba.njit(**_OUTER)(entry)
        with suppress(RuntimeError):  # no folder is writable: compile in each process
            dispatcher.enable_caching()
        with suppress(EOFError, pickle.UnpicklingError):
            return dispatcher.compile((types.int64,) * 4)
        dispatcher.recompile()  # forgets a cached file that was cut short, as by a full disk
        return dispatcher.compile((types.int64,) * 4)

    @cached_property
    def _from_compiled_code(self) -> Any:
        template = FunctionType(_nested_template.__code__, globals() | {"_body": self._inner})
        return numba.njit(**_INNER)(template)


@typeof_impl.register(parallel)
def _as_dispatcher(launch: parallel[...], context: Any) -> Any:
    return types.Dispatcher(launch._from_compiled_code)


def parts_for(problems: int, pieces: int) -> int:
    """Return the number of tasks for each problem that keeps all threads busy."""
    return min(pieces, -(-torch.get_num_threads() // problems))


@helper
def part_of(task: int, parts: int, pieces: int) -> tuple[int, int, int]:
    """Return a task's problem, its first piece, and the piece after its last."""
    problem, part = divmod(task, parts)
    return problem, pieces * part // parts, pieces * (part + 1) // parts


_body: Any = None
_given: Any = None


def _entry_template(first: int, stop: int, work: int, row: int) -> Any:
    return _run_tasks(first, stop, work > THREADED_WORK, _body, _arguments(row, _given))  # type: ignore[call-arg]


def _nested_template(tasks: int, work: int, *arguments: Any) -> None:
    if _run_tasks(0, tasks, work > THREADED_WORK, _body, arguments):  # type: ignore[call-arg]
        raise MemoryError


@intrinsic
def _arguments(typing: Any, row: Any, given: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        address = builder.inttoptr(values[0], WORD.as_pointer())
        return unpack(context, builder, signature.return_type, address, 0)

    return given.instance_type(row, given), emit


def globals_used(function: Any) -> dict[str, Any]:
    def names(code: CodeType) -> Iterator[str]:
        yield from (step.argval for step in dis.Bytecode(code) if step.opname == "LOAD_GLOBAL")
        for inner in code.co_consts:
            yield from names(inner) if isinstance(inner, CodeType) else ()

    scope = function.__globals__
    return {name: scope[name] for name in names(function.__code__) if name in scope}


def digest(body: Any) -> str:
    """Sum up all that is compiled into `body`: the files that it calls into, and its constants."""
    functions, constants = [body], []
    for function in functions:
        for value in globals_used(function).values():
            value = value.body if isinstance(value, parallel) else value
            if isinstance(value, int | float | tuple):
                constants.append(value)
            elif isinstance(value, FunctionType) and value not in functions:
                functions += [value] * value.__module__.startswith(_PACKAGE)
    files = {Path(function.__code__.co_filename) for function in functions}
    texts = sorted(map(Path.read_bytes, files | set(Path(__file__).parent.glob("*.py"))))
    return f"{zlib.crc32(b''.join(texts) + repr(constants).encode()):08x}"


@cache
def _link_torch() -> None:
    """torch_parallel_for is at::parallel_for in torch's stable C interface."""
    # By name, the loader finds the copy that torch has loaded, wherever it is installed.
    names = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
    library = ctypes.CDLL(names.get(sys.platform, "libtorch_cpu.so"))
    address = ctypes.cast(library.torch_parallel_for, ctypes.c_void_p)
    binding.add_symbol("torch_parallel_for", address.value)


@intrinsic
def _run_tasks(typing: Any, first: Any, stop: Any, threaded: Any, body: Any, arguments: Any) -> Any:
    """Call torch_parallel_for with a C callback around `body`, and tell whether a task raised."""
    signature = typing.resolve_function_type(
        body, (types.int64, *map(types.unliteral, arguments)), {}
    )
    compiled = body.dispatcher.overloads[signature.args]

    def emit(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
        index, flag = ir.IntType(64), ir.IntType(8)
        shared = ir.LiteralStructType([values[4].type, flag])
        callback_type = ir.FunctionType(ir.VoidType(), [index, index, shared.as_pointer()])
        callback = ir.Function(builder.module, callback_type, builder.module.get_unique_name("run"))
        callback.linkage = "internal"
        inner = ir.IRBuilder(callback.append_basic_block())
        start, stop, pointer = callback.args
        unpacked = cgutils.unpack_tuple(inner, inner.extract_value(inner.load(pointer), 0))
        context.add_linking_libs(compiled.library.with_callees())
        with cgutils.for_range(inner, stop, start=start) as loop:
            status, _ = context.call_internal_no_propagate(
                inner, compiled.fndesc, signature, [loop.index, *unpacked]
            )
            with inner.if_then(status.is_error):
                inner.store(flag(1), cgutils.gep_inbounds(inner, pointer, 0, 1))
        inner.ret_void()

        state = cgutils.alloca_once_value(builder, builder.insert_value(shared(None), values[4], 0))
        grain = builder.select(values[2], index(1), values[1])
        inputs = [values[0], values[1], grain, callback, state]
        function_type = ir.FunctionType(ir.IntType(32), [value.type for value in inputs])
        launch = cgutils.get_or_insert_function(builder.module, function_type, "torch_parallel_for")
        builder.call(launch, inputs)
        return builder.load(cgutils.gep_inbounds(builder, state, 0, 1))

    return types.int8(types.int64, types.int64, types.boolean, body, arguments), emit
