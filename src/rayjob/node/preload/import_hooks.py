"""Reports each import, including that of a module which is already in `sys.modules`."""

from __future__ import annotations

import builtins
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

BOOTSTRAP: Any = importlib._bootstrap


def observe_imports(observer: Callable[[list[str]], None]) -> Callable[[], None]:
    """Call `observer` with the modules that each import names. Return a function that stops that.

    `from a import b` names `a` and `a.b`, since `b` may be a submodule.
    """

    def observe_statement(
        name: str,
        globals: Mapping[str, Any] | None = None,  # These are the parameters of `__import__`.
        locals: object = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> None:
        name = _resolve_name(name, globals and globals.get("__package__"), level)
        observer([name, *(f"{name}.{item}" for item in fromlist)] if fromlist else [name])

    def observe_call(name: str, package: str | None = None, level: int = 0) -> None:
        observer([_resolve_name(name, package, level)])

    import_statement = builtins.__import__
    import_function = BOOTSTRAP._gcd_import  # `importlib.import_module` calls this.
    builtins.__import__ = wrap_import_function(import_statement, observe_statement)
    BOOTSTRAP._gcd_import = wrap_import_function(import_function, observe_call)
    wrapper = builtins.__import__

    def stop_observing() -> None:
        nonlocal observer
        observer = lambda _names: None  # noqa: E731  # A module may have wrapped the wrapper.
        if builtins.__import__ is wrapper:
            builtins.__import__ = import_statement
        BOOTSTRAP._gcd_import = import_function

    return stop_observing


def wrap_import_function(
    function: Callable[..., Any],
    before: Callable[..., object],
    after: Callable[[], object] | None = None,
) -> Callable[..., Any]:
    """Wrap `function` in a frame that tracebacks and the `stacklevel` of warnings skip."""

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        before(*arguments, **keywords)
        try:
            return function(*arguments, **keywords)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            if after:
                after()

    wrapper.__code__ = wrapper.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return functools.update_wrapper(wrapper, function)


def _resolve_name(name: str, package: object, level: int) -> str:
    """Return the absolute name. Errors in the arguments are left for the import to raise."""
    if level > 0 and isinstance(package, str):
        return f"{package.rsplit('.', level - 1)[0]}.{name}".rstrip(".")
    return str(name)
