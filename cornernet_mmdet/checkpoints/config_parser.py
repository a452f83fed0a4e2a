"""Parse the config text that mmengine dumps as data, without executing it."""

import ast
from typing import Any


def parse_config_text(text: str, *names: str) -> dict[str, Any]:
    """Return the top-level settings ``names`` that ``text`` assigns.

    Raises:
        SyntaxError: If ``text`` is not Python.
        ValueError: If one of the values has more than literals and ``dict(...)`` calls, which is all mmengine writes.
    """
    return {name: _evaluate_node(node) for name, node in _find_assignments(text).items() if name in names}


def list_config_keys(text: str | bytes) -> list[str]:
    """Return the top-level names that ``text`` assigns. Raises ``SyntaxError`` if it is not Python."""
    return list(_find_assignments(text))


def _find_assignments(text: str | bytes) -> dict[str, ast.expr]:
    return {
        statement.targets[0].id: statement.value
        for statement in ast.parse(text).body
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
    }


def _evaluate_node(node: Any) -> Any:
    match node:
        case ast.Call(func=ast.Name(id='dict')):
            keywords = {str(keyword.arg): _evaluate_node(keyword.value) for keyword in node.keywords}
            return dict(*map(_evaluate_node, node.args), **keywords)
        case ast.Dict():
            return dict(zip(map(_evaluate_node, node.keys), map(_evaluate_node, node.values), strict=True))
        case ast.List():
            return list(map(_evaluate_node, node.elts))
        case ast.Tuple():
            return tuple(map(_evaluate_node, node.elts))
    return ast.literal_eval(node)
