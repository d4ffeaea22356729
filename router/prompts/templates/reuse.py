"""Finds what one pass of a loop depends on, so that its text can be reused for the same item.

A pass is a function of its item and of what it reads from outside: other variables, the loop's position, its
neighbours. We take those reads at their widest, as in `loop.index0 > last_question`, whose value stays the
same from turn to turn though its parts do not. With the item, they are the key. A pass that writes to an
outer namespace is not remembered.
"""

from collections.abc import Iterable
from typing import NamedTuple

from jinja2 import nodes

from router.prompts.templates.loops import counter_of, item_of

_PURE_GLOBALS = {"range", "namespace", "raise_exception"}
_HARMLESS = (
    *(nodes.Const, nodes.EnvironmentAttribute, nodes.Getattr, nodes.Getitem, nodes.Compare, nodes.CondExpr),
    *(nodes.Not, nodes.Neg, nodes.And, nodes.Or, nodes.Add, nodes.Sub, nodes.Mod),
)
_FEWEST_NODES = 60  # a shorter pass costs less to run than to look up


class Read(NamedTuple):
    expression: nodes.Node
    as_truth: bool
    """Only whether it is true matters."""
    moves: bool
    """It depends on the loop's position."""


class Dependencies(NamedTuple):
    item: nodes.Name
    reads: list[Read]
    writes: list[nodes.Assign]


class _UnknowableError(Exception):
    pass


def dependencies(loop: nodes.For, template: nodes.Template) -> Dependencies | None:
    """Of a loop at the top level, after `Loops` has rewritten it. None if it is no candidate."""
    body = nodes.Scope(loop.body)
    macros = {macro.name: macro for macro in template.body if isinstance(macro, nodes.Macro)}
    if not isinstance(item := item_of(loop), nodes.Name) or len(macros) != len(
        list(template.find_all(nodes.Macro))
    ):
        return None
    if not body.find(nodes.Output) or body.find(nodes.Break) or body.find(nodes.Continue):
        return None
    search = _Search(loop, item.name, macros)
    try:
        search.scope(loop.body, {item.name})
    except _UnknowableError:
        return None
    return (
        Dependencies(nodes.Name(item.name, "load"), list(search.reads.values()), search.writes)
        if search.size >= _FEWEST_NODES
        else None
    )


class _Search:
    def __init__(self, loop: nodes.For, item: str, macros: dict[str, nodes.Macro]) -> None:
        self.reads: dict[str, Read] = {}
        self.writes: list[nodes.Assign] = []
        self.size = 0
        self._counter = counter_of(loop)
        self._hidden = ("loop", item)
        self._unseen = dict(macros)
        self._functions = _PURE_GLOBALS | set(macros)
        self._assigned: set[str] = set()

    def scope(self, body: list[nodes.Node], given: set[str], defaults: Iterable[nodes.Node] = ()) -> None:
        """The loop's body, or a macro's."""
        outer = self._assigned
        self._assigned = given | _stored(nodes.Scope(body))
        self.size += len(list(nodes.Scope(body).find_all(nodes.Node)))
        self._block([*defaults, *body], given)
        self._assigned = outer

    def _block(self, body: Iterable[nodes.Node], bound: set[str]) -> None:
        """`bound` are the names that are surely the pass's own by now."""
        bound = set(bound)
        for node in body:
            self._visit(node, bound)

    def _visit(self, node: nodes.Node, bound: set[str], as_truth: bool = False) -> None:
        match node:
            case nodes.ExprStmt():
                pass
            case nodes.Assign():
                self._visit(node.node, bound)
                if any(target.name not in bound for target in node.find_all(nodes.NSRef)):
                    self.writes.append(node)
                bound |= _stored(node)
            case nodes.AssignBlock():
                self._block([*node.body, *filter(None, [node.filter])], bound)
                bound |= _stored(nodes.Scope([node.target]))
            case nodes.If():
                self._visit(node.test, bound, as_truth=True)
                for branch in (node.body, node.elif_, node.else_):
                    self._block(branch, bound)
            case nodes.For():
                self._visit(node.iter, bound)
                self._block(node.else_, bound)
                inner = bound | _stored(nodes.Scope([node.target]))
                self._block(filter(None, [node.test]), inner)
                self._block(node.body, inner | {"loop"})
            case nodes.Call(node=nodes.Name(name=name)):
                if name not in self._functions:
                    raise _UnknowableError  # it reads the clock
                self._block(node.iter_child_nodes(exclude=("node",)), bound)
                if macro := self._unseen.pop(name, None):
                    self.scope(macro.body, {parameter.name for parameter in macro.args}, macro.defaults)
            case nodes.Call(node=nodes.Getattr(node=owner)):
                self._block([owner, *node.iter_child_nodes(exclude=("node",))], bound)
            case nodes.Name(name=name) if name not in bound:
                if name in self._hidden:
                    raise _UnknowableError  # the loop's own object, or an outer variable that the item hides
                self._note(node, as_truth and name not in self._assigned)
            case nodes.Expr() if self._is_outer(node):
                if any(_varies(inner) for inner in (node, *node.find_all(nodes.Expr))):
                    self._note(node, as_truth)
            case nodes.Not() | nodes.And() | nodes.Or():
                for child in node.iter_child_nodes():
                    self._visit(child, bound, as_truth or isinstance(node, nodes.Not))
            case _:
                self._block(node.iter_child_nodes(), bound)

    def _note(self, node: nodes.Node, as_truth: bool) -> None:
        as_truth = as_truth or isinstance(node, nodes.Compare | nodes.Test | nodes.Not)
        read = Read(node, as_truth, self._counter in repr(node))
        self.reads[repr(read)] = read

    def _is_outer(self, node: nodes.Node) -> bool:
        """Whether it can be worked out before the pass, and with no effect, such as using up a generator."""
        match node:
            case nodes.Name(name=name):
                return name not in self._hidden and name not in self._assigned
            case nodes.EnvironmentAttribute(name=code):
                return self._counter in code
            case nodes.Operand():
                harmless = node.op not in ("in", "notin")
            case nodes.Test():
                harmless = node.name != "in" and not (node.dyn_args or node.dyn_kwargs)
            case nodes.Filter():
                harmless = node.name == "length" and node.node is not None
            case _:
                harmless = isinstance(node, _HARMLESS)
        return harmless and all(map(self._is_outer, node.iter_child_nodes()))


def _varies(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name | nodes.EnvironmentAttribute)


def _stored(node: nodes.Node) -> set[str]:
    return {name.name for name in node.find_all(nodes.Name) if name.ctx != "load"}
