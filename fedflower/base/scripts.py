"""Load a class from a script without running the script: only the statements that its definition needs."""

import ast
import symtable
import sys
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import ModuleType

import xxhash

is_loading = ContextVar("is_loading", default=False)
"""True while such statements run, when starting a run would go round in circles."""

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def load_definitions(script: Path, name: str) -> ModuleType:
    """A process keeps to the version that it loaded first, as it does with an imported module."""
    return _load(script, name)


def definitions_source(script: Path, name: str) -> bytes:
    lines = script.read_bytes().splitlines(keepends=True)
    spans = (
        (min([s.lineno, *(d.lineno for d in getattr(s, "decorator_list", ()))]) - 1, s.end_lineno)
        for s in _statements_for(script, name)[0]
    )
    return b"".join(b"".join(lines[start:end]) for start, end in spans)


def globals_read(script: Path, name: str) -> set[str]:
    return _statements_for(script, name)[1]


@cache
def _load(script: Path, name: str) -> ModuleType:
    module = ModuleType(f"fedflower_script_{xxhash.xxh3_64_hexdigest(f'{script}:{name}'.encode())}")
    module.__file__, sys.modules[module.__name__] = str(script), module
    if str(script.parent) not in sys.path:
        sys.path.append(str(script.parent))
    token = is_loading.set(True)
    try:
        exec(compile(ast.Module(_statements_for(script, name)[0], []), script, "exec"), vars(module))
    finally:
        is_loading.reset(token)
    return module


def _statements_for(script: Path, name: str) -> tuple[list[ast.stmt], set[str]]:
    """The top-level statements that set `name` or anything that it reads, and the globals that they read."""
    body = [statement for statement in ast.parse(script.read_bytes(), script).body if _may_define(statement)]
    imported = {name for s in body if isinstance(s, ast.Import | ast.ImportFrom) for name in _names_set(s, set())}
    needed, kept = {name, "*", "sys.path"}, set[int]()
    while new := [i for i, s in enumerate(body) if i not in kept and _names_set(s, imported) & needed]:
        kept.update(new)
        for index in new:
            needed |= _globals_in(symtable.symtable(ast.unparse(body[index]), str(script), "exec"))
    return [body[index] for index in sorted(kept)], needed


def _may_define(statement: ast.stmt) -> bool:
    """Loops and the `__main__` block are what drives a script."""
    if isinstance(statement, ast.If):
        return "__name__" not in ast.unparse(statement.test)
    return not isinstance(statement, ast.For | ast.While | ast.With)


def _names_set(node: ast.AST, imported: set[str]) -> set[str]:
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        is_future = getattr(node, "module", "") == "__future__"
        return {"*"} if is_future else {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Expr):  # such as TABLE.append(1), but not shutil.rmtree(out)
        owner = ast.unparse(node.value.func).rpartition(".")[0] if isinstance(node.value, ast.Call) else ""
        return {owner} if owner == "sys.path" else {owner.partition(".")[0]} - imported
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        return {node.id} if isinstance(node, ast.Name) else set()
    if isinstance(node, ast.comprehension):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _names_set(child, imported)}


def _globals_in(table: symtable.SymbolTable) -> set[str]:
    is_top = table.get_type() == "module"
    names = {s.get_name() for s in table.get_symbols() if s.is_referenced() and (is_top or s.is_global())}
    return names.union(*map(_globals_in, table.get_children()))
