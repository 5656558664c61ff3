"""The rules of docs/architecture.md that import-linter can't state."""

import ast
import sys
from pathlib import Path

import tokroof

PACKAGE = Path(tokroof.__file__).parent
IO_MODULES = {"io", "json", "pathlib", "socket", "subprocess", "tomllib", "importlib", "urllib"}


def test_the_core_imports_only_the_standard_library_and_nothing_that_reads_files():
    imported = set()
    for path in (PACKAGE / "core").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"tokroof"}
    assert not imported & IO_MODULES
