"""Import modules and run the code blocks of Markdown pages, each in a process of its own.

It needs only the standard library, since it runs in the environment under test. Importing torch
takes seconds, so the processes are forks of one that has imported torch and torchao, if they are
installed, and nothing of ours.

A page's `python` blocks run in order, in one namespace and an empty folder, unless the line before
one is `<!-- skip -->`. A shell block runs too if the line before it is `<!-- run -->`.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import io
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
import types
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

SLOW_IMPORTS = ("torch", "torch._dynamo", "torchao.quantization.pt2e.quantize_pt2e")
BLOCK = re.compile(
    r"^(?: *<!-- (?P<order>skip|run) -->\n\n?)?"
    r"(?P<indent> *)```(?P<language>\w*).*\n(?P<code>(?s:.*?))^(?P=indent)```$",
    flags=re.MULTILINE,
)


def blocks(page: Path) -> Iterator[tuple[str, int, str]]:
    """The language, first line and code of each block that runs."""
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        if block["order"] == "run" or (block["language"] == "python" and not block["order"]):
            line = text.count("\n", 0, block.start("code"))
            yield block["language"], line, textwrap.dedent(block["code"])


def run_page(page: Path) -> None:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    for language, line, code in blocks(page):
        if language == "python":
            exec(compile("\n" * line + code, page, "exec", dont_inherit=True), vars(module))
        else:
            subprocess.run(["bash", "-euc", code], check=True)


def succeeds_apart(label: str, job: Callable[[], object]) -> bool:
    """Run a job in a child process and an empty folder. Its output shows only if it fails."""
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        if (child := os.fork()) == 0:
            status = 1
            try:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                os.chdir(folder)
                job()
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(status)
        if os.waitpid(child, 0)[1] == 0:
            return True
        output.seek(0)
        print(f"FAILED {label}\n{output.read().decode(errors='replace')}")
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=Path, help="a file with one module's name a line")
    parser.add_argument("pages", nargs="*", type=Path)
    arguments = parser.parse_args()
    for name in SLOW_IMPORTS:
        with contextlib.suppress(ModuleNotFoundError), contextlib.redirect_stderr(io.StringIO()):
            importlib.import_module(name)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)  # the examples have random weights, and must give one verdict
    gc.freeze()  # or each child's collector would copy the whole heap
    results = []
    if arguments.modules:
        modules = arguments.modules.read_text().split()
        results += [succeeds_apart(name, partial(__import__, name)) for name in modules]
        print(f"{sum(results)} of {len(modules)} modules import alone")
    for page in arguments.pages:
        count, start = len(list(blocks(page))), time.monotonic()
        if arguments.modules and not count:
            print(f"FAILED {page} has no example")
            results.append(False)
        elif count:
            results.append(succeeds_apart(str(page), partial(run_page, page.resolve())))
            print(f"{page}: {count} code blocks in {time.monotonic() - start:.1f} s")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
