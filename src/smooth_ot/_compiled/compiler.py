"""Running numba's compiler: in less time than it would take, and so that Ctrl-C can stop it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from typing import Any, TypeVar

import numba
from numba.core import event
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock

Result = TypeVar("Result")


class _UnoptimisedLibrary(JITCodeLibrary):
    """The code of a function that only other compiled code calls.

    numba would optimise it and make machine code of it, and do both again in each caller up the
    chain. This leaves that to the outermost caller, which does it once.
    """

    def __init__(self, codegen: Any):
        codegen = copy(codegen)
        # Without machine code, there is no place for the Python objects that ours never uses.
        codegen.set_env = lambda name, environment: None
        super().__init__(codegen, "inner")  # type: ignore[no-untyped-call]

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def with_callees(self) -> list[Any]:
        found = [self]
        for library in found:
            callees = library._linking_libraries if isinstance(library, type(self)) else ()
            found += [callee for callee in dict.fromkeys(callees) if callee not in found]
        return found


class InnerCompiler(Compiler):
    def __init__(self, typing: Any, target: Any, library: Any, *others: Any):
        super().__init__(typing, target, _UnoptimisedLibrary(target.codegen()), *others)  # type: ignore[no-untyped-call]


class _Canceller(event.Listener):
    """numba reports each of its passes, and between two of them it can stop safely."""

    thread: threading.Thread | None = None

    def on_start(self, _: Any) -> None:
        if threading.current_thread() is self.thread:
            raise KeyboardInterrupt

    def on_end(self, _: Any) -> None:
        pass


def compile_interruptibly(task: Callable[[], Result]) -> Result:
    """Compile in another thread. Within LLVM, Ctrl-C would be answered late, or be lost."""
    result: Future[Result] = Future()
    canceller, settings = _Canceller(), vars(numba.config)

    def run() -> None:
        with global_compiler_lock, event.install_listener("numba:run_pass", canceller):
            # NUMBA_DISABLE_JIT is for debugging the caller's code. Ours cannot run uncompiled.
            disabled, settings["DISABLE_JIT"] = settings["DISABLE_JIT"], False
            try:
                result.set_result(task())
            except BaseException as error:
                result.set_exception(error)
            finally:
                settings["DISABLE_JIT"] = disabled

    thread = threading.Thread(target=run, name="smooth_ot compiler")
    try:
        thread.start()
        return result.result()
    finally:
        canceller.thread = thread
