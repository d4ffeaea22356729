"""Rewrites a template's loops: each checks the time, and counts without Jinja's `loop` object."""

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

_LOOP_VALUES = {
    "index0": "{i}",
    "index": "({i} + 1)",
    "first": "({i} == 0)",
    "last": "({i} + 1 == len({all}))",
    "length": "len({all})",
    "revindex": "(len({all}) - {i})",
    "revindex0": "(len({all}) - {i} - 1)",
    "previtem": "({all}[{i} - 1] if {i} else UNDEFINED)",
    "nextitem": "({all}[{i} + 1] if {i} + 1 < len({all}) else UNDEFINED)",
}
_CHECK_TIME = "if monotonic() > guard.until: guard.check_time()"


def python(code: str) -> nodes.Expr:
    """A node that stands for Python code. Jinja allows no new kinds, and templates cannot spell this one."""
    return nodes.EnvironmentAttribute(code)


class Loops(NodeTransformer):
    """Checks the time in each loop and macro, and replaces the `loop` object with a counter where it can."""

    def visit_Macro(self, node: nodes.Macro) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(python(_CHECK_TIME)))
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(python(_CHECK_TIME)))
        body = nodes.Scope(node.body)
        uses = sum(name.name == "loop" for name in body.find_all(nodes.Name))
        plain = sum(map(_is_loop_value, body.find_all(nodes.Getattr)))
        inner_object = any(
            name.name == "loop" for inner in body.find_all(nodes.For) for name in _names_in(inner.body)
        )
        # Listing the items first would use up a generator that the loop leaves early.
        if not uses or uses != plain or inner_object or node.test or has(body, nodes.Break, nodes.Macro):
            return node
        names = {"i": f"{counter_of(node)}index", "all": f"{counter_of(node)}items"}
        _LoopValues(names).visit(body)
        node.target = nodes.Tuple([python(names["i"]), node.target], "store")
        node.iter = nodes.Call(python(f"enumerate({names['all']} := list"), [node.iter], [], None, None)
        return node


class _LoopValues(NodeTransformer):
    def __init__(self, names: dict[str, str]) -> None:
        self._names = names

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if _is_loop_value(node):
            return python(_LOOP_VALUES[node.attr].format_map(self._names))
        return self.generic_visit(node)


def _is_loop_value(node: nodes.Getattr) -> bool:
    return isinstance(node.node, nodes.Name) and node.node.name == "loop" and node.attr in _LOOP_VALUES


def counter_of(loop: nodes.For) -> str:
    """A part of every name in the code that stands for this loop's position, and of no other loop's."""
    return f"_{id(loop)}_"


def item_of(loop: nodes.For) -> nodes.Node:
    """The loop's target, without the counter."""
    match loop.target:
        case nodes.Tuple(items=[nodes.EnvironmentAttribute(), item]):
            return item
    return loop.target


def has(node: nodes.Node, *kinds: type[nodes.Node]) -> bool:
    return any(map(node.find, kinds))


def _names_in(body: list[nodes.Node]) -> list[nodes.Name]:
    return list(nodes.Scope(body).find_all(nodes.Name))
