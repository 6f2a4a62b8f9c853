"""Reports calls of C library functions, whether Python or a compiled library makes them.

This is what an LD_PRELOAD library does, but nodes have no compiler. Each function's address is
replaced by that of a trampoline, which jumps to a ctypes callback while calls are observed.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

Observer = Callable[..., None]
"""Receives six arguments of a call, as machine words, before the function runs."""

_TRAMPOLINE_CODE = {
    # cmp rsp, [stack_limit]; jb +6; jmp [callback]; jmp [function]; padding
    "x86_64": bytes.fromhex("483b2511000000 7206 ff2511000000 ff2513000000 909090"),
    # ldr x16, stack_limit; cmp sp, x16; ldr x16, callback; ldr x17, function;
    # csel x16, x16, x17, hs; br x16
    "aarch64": bytes.fromhex("d0000058 ff6330eb d0000058 f1000058 1022919a 00021fd6"),
}
"""The `code` of a `_Trampoline`."""
_STACK_GUARD_BYTES = 2**26
"""Linux maps nothing within this distance below the main thread's stack."""
_WORD = ctypes.c_size_t
_MAX_ADDRESS = 2**64 - 1
# Both architectures pass six integer arguments in registers, so one prototype fits every function.
_FUNCTION_TYPE = ctypes.CFUNCTYPE(_WORD, *[_WORD] * 6, use_errno=True)
_RTLD_DL_SYMENT = 1
_SYMBOL_VALUE_OFFSET = 8
"""The offset of `st_value` in an `Elf64_Sym`."""
_MAX_STACK_DEPTH = 64


class _Trampoline(ctypes.Structure):
    """Jumps to `callback` if the stack pointer is above `stack_limit`, and else to `function`.

    That selects the main thread. Another would deadlock if the GIL's holder were waiting for it.
    """

    _fields_ = (
        ("code", ctypes.c_ubyte * 24),
        ("stack_limit", _WORD),
        ("callback", _WORD),
        ("function", _WORD),
    )


class _AddressInfo(ctypes.Structure):
    """`Dl_info`."""

    _fields_ = (
        ("library_path", ctypes.c_char_p),
        ("base_address", _WORD),
        ("symbol_name", ctypes.c_char_p),
        ("symbol_address", _WORD),
    )


class _Segment(NamedTuple):
    """A line of /proc/self/maps."""

    start: int
    end: int
    permissions: str
    path: str


class LibcHooks:
    """The hooks of this process. The constructor raises OSError if the platform allows none."""

    def __init__(self) -> None:
        if os.uname().machine not in _TRAMPOLINE_CODE:
            raise OSError("the node is neither x86-64 nor ARM64")
        self._libc = ctypes.CDLL("libc.so.6", use_errno=True)
        # Before glibc 2.34, these have `dladdr`, and a second `open`.
        self._libdl = ctypes.CDLL("libdl.so.2")
        self._libpthread = ctypes.CDLL("libpthread.so.0")
        self._list_stack_addresses()  # The first call loads libgcc, which a callback must not do.
        self._segments = _list_segments()

    @contextmanager
    def observe_calls(self, observers: Mapping[str, Observer]) -> Iterator[None]:
        """Call each observer before the function that it is named for."""
        # Aliases such as `open` and `open64` have one address.
        observers_by_address = {
            _get_address(getattr(library, name)): observer
            for library in (self._libc, self._libpthread)
            for name, observer in observers.items()
            if hasattr(library, name)
        }
        callbacks = {
            address: _create_callback(observer, _FUNCTION_TYPE(address))
            for address, observer in observers_by_address.items()
        }
        trampolines = self._create_trampolines(callbacks)
        redirects = {each.function: ctypes.addressof(each) for each in trampolines}
        self._redirect_linked_calls(redirects)
        self._redirect_symbols(redirects)

        stack = next(segment for segment in self._segments if segment.path == "[stack]")
        for trampoline in trampolines:
            trampoline.stack_limit = stack.start - _STACK_GUARD_BYTES
        try:
            yield
        finally:
            for trampoline in trampolines:
                trampoline.stack_limit = _MAX_ADDRESS

    def find_calling_library(self) -> str:
        """In an observer, return the path of the library that made the call, or "" for Python."""
        for address in self._list_stack_addresses():
            info = _AddressInfo()
            is_python = self._find_segment(address) is not None
            if not is_python and self._libdl.dladdr(_WORD(address), ctypes.byref(info)):
                return os.path.realpath(os.fsdecode(info.library_path))
        return ""

    def _list_stack_addresses(self) -> list[int]:
        addresses = (_WORD * _MAX_STACK_DEPTH)()
        depth = self._libc.backtrace(addresses, _MAX_STACK_DEPTH)
        return list(addresses)[:depth]

    def _create_trampolines(self, callbacks: Mapping[int, object]) -> list[_Trampoline]:
        """Create disabled trampolines in a page that is never freed, since libraries link to it."""
        self._libc.valloc.restype = _WORD
        page = self._libc.valloc(_WORD(mmap.PAGESIZE))
        trampolines = list((_Trampoline * len(callbacks)).from_address(page))
        for trampoline, (address, callback) in zip(trampolines, callbacks.items()):
            trampoline.code[:] = _TRAMPOLINE_CODE[os.uname().machine]
            trampoline.stack_limit = _MAX_ADDRESS
            trampoline.callback = _get_address(callback)
            trampoline.function = address
        self._protect_page(page, "rwx")
        return trampolines

    def _redirect_linked_calls(self, redirects: Mapping[int, int]) -> None:
        """Replace the addresses that the dynamic linker has written into the loaded libraries."""
        libraries = {segment.path for segment in self._segments if segment.permissions == "r-xp"}
        for segment in self._segments:
            if segment.path not in libraries or segment.permissions not in ("r--p", "rw-p"):
                continue
            content = ctypes.string_at(segment.start, segment.end - segment.start)
            for address, trampoline in redirects.items():
                for match in re.finditer(re.escape(struct.pack("N", address)), content):
                    self._write_word(segment.start + match.start(), trampoline)

    def _redirect_symbols(self, redirects: Mapping[int, int]) -> None:
        """Edit the C library's symbol table, from which later libraries get their addresses."""
        info = _AddressInfo()
        symbol = _WORD()
        for address, trampoline in redirects.items():
            arguments = (_WORD(address), ctypes.byref(info), ctypes.byref(symbol), _RTLD_DL_SYMENT)
            # Each iteration finds another alias.
            while self._libdl.dladdr1(*arguments) and info.symbol_address == address:
                offset = (trampoline - info.base_address) % 2**64
                self._write_word(symbol.value + _SYMBOL_VALUE_OFFSET, offset)

    def _write_word(self, address: int, value: int) -> None:
        segment = self._find_segment(address)
        assert segment
        self._protect_page(address, f"w{segment.permissions}")
        _WORD.from_address(address).value = value
        self._protect_page(address, segment.permissions)

    def _find_segment(self, address: int) -> _Segment | None:
        return next((each for each in self._segments if each.start <= address < each.end), None)

    def _protect_page(self, address: int, permissions: str) -> None:
        flags = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}
        protection = sum(flag for letter, flag in flags.items() if letter in permissions)
        page = address - address % mmap.PAGESIZE
        if self._libc.mprotect(_WORD(page), _WORD(mmap.PAGESIZE), protection):
            raise OSError(ctypes.get_errno(), "the node does not allow `mprotect`")


def _create_callback(observer: Observer, function: Callable[..., int]) -> object:
    def call_observed(*arguments: int) -> int:
        observer(*arguments)
        return function(*arguments)

    return _FUNCTION_TYPE(call_observed)


def _get_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _list_segments() -> list[_Segment]:
    """Return the memory segments that have a name."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        rows = re.findall(r"^(\w+)-(\w+) (\S+) [^/\[\n]*([/\[].*)", maps.read(), re.MULTILINE)
    return [_Segment(int(start, 16), int(end, 16), *rest) for start, end, *rest in rows]
