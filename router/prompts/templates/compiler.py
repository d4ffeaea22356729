"""Compiles a tame template with Jinja's code generator, but with the common cases written inline.

Jinja still decides scopes and control flow. Each shortcut tests for a plain dict or string, and otherwise
does what the sandbox would, so the text is the same. At the top level, `a + b` is yielded as `(a, b)`: the
strings of earlier messages then reach the tokenizer's cache as the objects that it already knows.
"""

from collections.abc import Callable
from time import monotonic
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from router.prompts.cache import Cache, Value
from router.prompts.templates.guard import UNDEFINED, Guard, Namespace
from router.prompts.templates.sandbox import Sandbox
from router.prompts.templates.survey import DICT_METHODS, TEXT_METHODS, terms
from router.prompts.tokens.incremental import Piece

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
_TESTS = {
    "string": "isinstance({}, str)",
    "none": "({} is None)",
    "true": "({} is True)",
    "false": "({} is False)",
    "defined": "(not isinstance({}, Undefined))",
    "undefined": "isinstance({}, Undefined)",
    "mapping": "(type(_v := {}) is dict or (type(_v) is not list and environment.tests['mapping'](_v)))",
}
_CHECK_TIME = "if monotonic() > guard.until: guard.check_time()"


def _python(code: str) -> nodes.Expr:
    """A node that stands for Python code. Jinja allows no new kinds, and templates cannot spell this one."""
    return nodes.EnvironmentAttribute(code)


class _Loops(NodeTransformer):
    """Checks the time in each loop and macro, and replaces the `loop` object with a counter where it can."""

    def __init__(self) -> None:
        self._count = 0

    def visit_Macro(self, node: nodes.Macro) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_python(_CHECK_TIME)))
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_python(_CHECK_TIME)))
        body = nodes.Scope(node.body)
        uses = sum(name.name == "loop" for name in body.find_all(nodes.Name))
        plain = sum(map(_is_loop_value, body.find_all(nodes.Getattr)))
        inner_object = any(
            name.name == "loop" for inner in body.find_all(nodes.For) for name in _names_in(inner.body)
        )
        # Listing the items first would use up a generator that the loop leaves early.
        if not uses or uses != plain or inner_object or node.test or _has(body, nodes.Break, nodes.Macro):
            return node
        self._count += 1
        names = {"i": f"_index{self._count}", "all": f"_items{self._count}"}
        _LoopValues(names).visit(body)
        node.target = nodes.Tuple([_python(names["i"]), node.target], "store")
        node.iter = nodes.Call(_python(f"enumerate({names['all']} := list"), [node.iter], [], None, None)
        return node


class _LoopValues(NodeTransformer):
    def __init__(self, names: dict[str, str]) -> None:
        self._names = names

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if _is_loop_value(node):
            return _python(_LOOP_VALUES[node.attr].format_map(self._names))
        return self.generic_visit(node)


def _is_loop_value(node: nodes.Getattr) -> bool:
    return isinstance(node.node, nodes.Name) and node.node.name == "loop" and node.attr in _LOOP_VALUES


def _has(node: nodes.Node, *kinds: type[nodes.Node]) -> bool:
    return any(map(node.find, kinds))


def _names_in(body: list[nodes.Node]) -> list[nodes.Name]:
    return list(nodes.Scope(body).find_all(nodes.Name))


def _literal(node: nodes.Node) -> str | None:
    if isinstance(node, nodes.TemplateData):
        return node.data
    return node.value if isinstance(node, nodes.Const) and type(node.value) is str else None


class _Generator(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._parameters = {
            macro.name: [parameter.name for parameter in macro.args]
            for macro in node.find_all(nodes.Macro)
            if not any(name.name in ("varargs", "kwargs", "caller") for name in macro.find_all(nodes.Name))
        }
        super().visit_Template(node, frame)

    def _emit(self, frame: Frame, form: str, *operands: nodes.Node) -> None:
        """Writes `form`, with the code of an operand for each `{}`."""
        first, *others = form.split("{}")
        self.write(first)
        for operand, text in zip(operands, others, strict=True):
            self.visit(operand, frame)
            self.write(text)

    def pop_assign_tracking(self, frame: Frame) -> None:
        self._assign_stack.pop()  # only imports and includes read what Jinja would record here

    def visit_EnvironmentAttribute(self, node: nodes.EnvironmentAttribute, frame: Frame) -> None:
        self.write(node.name)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr.startswith("_") or hasattr(dict, node.attr):
            return super().visit_Getattr(node, frame)
        key = repr(node.attr)
        form = f"(_v.get({key}, UNDEFINED) if type(_v := {{}}) is dict else attribute(_v, {key}))"
        return self._emit(frame, form, node.node)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = _literal(node.arg)
        if key is None or not key.isidentifier() or hasattr(dict, key):
            return super().visit_Getitem(node, frame)
        form = (
            f"(_v.get({key!r}, UNDEFINED) if type(_v := {{}}) is dict else environment.getitem(_v, {key!r}))"
        )
        return self._emit(frame, form, node.node)

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name not in _TESTS or node.args or node.kwargs or node.dyn_args or node.dyn_kwargs:
            return super().visit_Test(node, frame)
        return self._emit(frame, _TESTS[node.name], node.node)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        callee = node.node
        if isinstance(callee, nodes.EnvironmentAttribute):
            return self._emit(frame, callee.name + "({}))", *node.args)
        if isinstance(callee, nodes.Getattr):
            name = callee.attr
            kind = "str" if name in TEXT_METHODS else "dict" if name in DICT_METHODS else "None"
            self._emit(
                frame, f"(_v.{name} if type(_v := {{}}) is {kind} else method(_v, {name!r}))(", callee.node
            )
        elif (arguments := self._macro_arguments(node)) is not None:
            return self._emit(frame, "{}._func(" + "{}, " * len(arguments) + ")", callee, *arguments)
        else:
            self._emit(frame, "{}(", callee)
        self.write("*()")  # Jinja starts each argument with a comma
        self.signature(node, frame)
        return self.write(")")

    def _macro_arguments(self, call: nodes.Call) -> list[nodes.Expr] | None:
        """One for each parameter, if the call gives them in order."""
        parameters = self._parameters.get(getattr(call.node, "name", ""))
        if parameters is None or call.dyn_args or call.dyn_kwargs or len(call.args) > len(parameters):
            return None
        rest = parameters[len(call.args) :]
        named = {keyword.key: keyword.value for keyword in call.kwargs}
        if [keyword.key for keyword in call.kwargs] != [name for name in rest if name in named]:
            return None
        return [*call.args, *(named.get(name) or _python("missing") for name in rest)]

    def visit_Add(self, node: nodes.BinExpr, frame: Frame) -> None:
        operands = terms(node)
        is_number = any(isinstance(term, nodes.Const) and type(term.value) is int for term in operands)
        self._emit(
            frame, ("(" if is_number else "grown(") + " + ".join(["{}"] * len(operands)) + ")", *operands
        )

    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:
        self._emit(frame, "concat((" + "str({}), " * len(node.nodes) + "))", *node.nodes)

    def visit_Mul(self, node: nodes.BinExpr, frame: Frame) -> None:
        self._emit(frame, "guard.multiply({}, {})", node.left, node.right)

    def visit_Mod(self, node: nodes.BinExpr, frame: Frame) -> None:
        self._emit(frame, "guard.modulo({}, {})", node.left, node.right)

    def _container(self, node: nodes.List | nodes.Tuple | nodes.Dict, frame: Frame) -> None:
        fixed = getattr(node, "ctx", "load") != "load" or not _has(
            node, nodes.Name, nodes.EnvironmentAttribute
        )
        self.write("" if fixed else "grown(")
        getattr(super(), f"visit_{type(node).__name__}")(node, frame)
        self.write("" if fixed else ")")

    visit_List = visit_Tuple = visit_Dict = _container

    def visit_Output(self, node: nodes.Output, frame: Frame) -> None:
        for child in node.nodes:
            parts, unknown = [], []
            for term in terms(child):
                if (text := _literal(term)) is not None:
                    parts.append(repr(text))
                    continue
                parts.append(name := self.temporary_identifier())
                unknown.append(f"type({name})")
                self.writeline(f"{name} = ")
                self._emit(frame, "str({})" if isinstance(child, nodes.Concat) else "{}", term)
            piece = parts[0] if len(parts) == 1 else f"({', '.join(parts)})"
            if frame.buffer is not None and len(parts) > 1:
                piece = f"grown({' + '.join(parts)})"
            if unknown:
                piece += f" if {' is '.join(unknown)} is str else str(grown({' + '.join(parts)}))"
            self.simple_write(piece, frame, node)


def compile_template(source: str, memo: Cache[Value]) -> Callable[[dict[str, Any], bool], list[Piece]]:
    """The result takes the variables, which it never changes, and whether it runs on the event loop."""
    sandbox = Sandbox()
    guard = Guard(sandbox, memo)
    sandbox.code_generator_class = _Generator
    sandbox.undefined = lambda *_, **__: UNDEFINED  # type: ignore[assignment]
    sandbox.concat = guard.concat  # type: ignore[assignment]
    sandbox.filters.update(guard.filters())
    defaults = {**sandbox.globals, "namespace": Namespace}
    tree = _Loops().visit(sandbox.parse(source)).set_environment(sandbox)
    module: dict[str, Any] = {"environment": sandbox}
    exec(sandbox.compile(tree), module)
    module.update(guard=guard, grown=guard.grown, attribute=guard.attribute, method=guard.method)
    module.update(monotonic=monotonic, UNDEFINED=UNDEFINED, Namespace=Namespace)
    root = module["root"]

    def render(variables: dict[str, Any], on_loop: bool) -> list[Piece]:
        guard.start(on_loop)
        return list(root(Context(sandbox, defaults | variables, None, {})))

    return render
