"""Compiles a tame template with Jinja's code generator, but with the common cases written inline.

Jinja still decides scopes and control flow. Each shortcut tests for a plain dict or string, and otherwise
does what the sandbox would, so the text is the same. At the top level, `a + b` is yielded as `(a, b)`: the
strings of earlier messages then reach the tokenizer's cache as the objects that it already knows.
A long pass of a top-level loop is not run again for the same item: see `reuse`.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import count
from time import monotonic
from typing import Any

from jinja2 import Undefined, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.idtracking import VAR_LOAD_ALIAS, VAR_LOAD_PARAMETER, VAR_LOAD_RESOLVE
from jinja2.runtime import Context

from router.prompts.cache import Cache, Value
from router.prompts.templates.guard import UNDEFINED, Guard, Namespace, scalar
from router.prompts.templates.loops import Loops, has, python
from router.prompts.templates.reuse import Dependencies, Read, dependencies
from router.prompts.templates.sandbox import Sandbox
from router.prompts.templates.survey import DICT_METHODS, TEXT_METHODS, terms
from router.prompts.tokens.incremental import Piece

_LOOP_NUMBERS = count()  # all templates share one cache
_TESTS = {
    "string": "isinstance({}, str)",
    "none": "({} is None)",
    "true": "({} is True)",
    "false": "({} is False)",
    "defined": "(not isinstance({}, Undefined))",
    "undefined": "isinstance({}, Undefined)",
    "mapping": "(type(_v := {}) is dict or (type(_v) is not list and environment.tests['mapping'](_v)))",
}


def _literal(node: nodes.Node) -> str | None:
    if isinstance(node, nodes.TemplateData):
        return node.data
    return node.value if isinstance(node, nodes.Const) and type(node.value) is str else None


def _top_level_loops(body: Iterable[nodes.Node]) -> Iterator[nodes.For]:
    for node in body:
        if isinstance(node, nodes.For):
            yield node
        elif isinstance(node, nodes.If):
            yield from _top_level_loops([*node.body, *node.elif_, *node.else_])


class _Generator(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._parameters = {
            macro.name: [parameter.name for parameter in macro.args]
            for macro in node.find_all(nodes.Macro)
            if not any(name.name in ("varargs", "kwargs", "caller") for name in macro.find_all(nodes.Name))
        }
        self._namespaces = {target.name for target in node.find_all(nodes.NSRef)}
        self._reusable: dict[int, Dependencies] = {}
        for loop in _top_level_loops(node.body):
            if found := dependencies(loop, node):
                self._reusable[id(loop)] = found
                # Jinja must see the key's names, to have them in scope.
                key = [found.item, *(read.expression for read in found.reads)]
                loop.body.insert(0, nodes.ExprStmt(nodes.List(key)))
        self._outer_writes = {id(write) for found in self._reusable.values() for write in found.writes}
        self._pass: nodes.For | None = None
        super().visit_Template(node, frame)

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        if id(node) in self._reusable:
            self._pass = node
            self.writeline("_fixed = None")
            node.body.append(nodes.ExprStmt(python("yield guard.remember(_key, _item, _pieces)")))
        super().visit_For(node, frame)

    def visit_ExprStmt(self, node: nodes.ExprStmt, frame: Frame) -> None:
        if self._pass is not None and node is self._pass.body[0]:
            self._recall(self._pass, frame)
            return
        super().visit_ExprStmt(node, frame)
        if self._pass is not None and node is self._pass.body[-1]:
            self._pass = None

    def _recall(self, loop: nodes.For, frame: Frame) -> None:
        """Starts a pass, and ends it at once if its text is known."""
        item, reads, _ = self._reusable[id(loop)]
        self.writeline("_item = ")
        self.visit(item, frame)
        self.writeline("try:")
        self.indent()
        # Only a pass that runs can change what does not depend on the position.
        self.writeline(f"if _fixed is None: _fixed = ({next(_LOOP_NUMBERS)}, ")
        self._write_reads([read for read in reads if not read.moves], frame)
        self.writeline("_key = (_fixed, id(_item), ")
        self._write_reads([read for read in reads if read.moves], frame)
        self.outdent()
        self.writeline("except Exception: _key = None")  # the pass itself may never come to that read
        self.writeline("_known = recall(_key)")
        self.writeline("if _known is not None: _known.used = True; yield _known.value[0]; continue")
        self.writeline("_pieces = []; _fixed = None; guard.wrote = False")

    def _write_reads(self, reads: list[Read], frame: Frame) -> None:
        for read in reads:
            self._emit(frame, "not ({}), " if read.as_truth else "scalar({}), ", read.expression)
        self.write(")")

    def visit_Assign(self, node: nodes.Assign, frame: Frame) -> None:
        if id(node) in self._outer_writes:
            self.writeline("guard.wrote = True")
        super().visit_Assign(node, frame)

    def _emit(self, frame: Frame, form: str, *operands: nodes.Node) -> None:
        """Writes `form`, with the code of an operand for each `{}`."""
        first, *others = form.split("{}")
        self.write(first)
        for operand, text in zip(operands, others, strict=True):
            self.visit(operand, frame)
            self.write(text)

    def write_commons(self) -> None:
        self.writeline("if 0: yield None")  # the names that Jinja would bind on each render are the module's

    def enter_frame(self, frame: Frame) -> None:
        for target, (action, name) in frame.symbols.loads.items():
            if action == VAR_LOAD_RESOLVE:
                key = repr(name)
                self.writeline(
                    f"{target} = given[{key}] if {key} in given else defaults.get({key}, UNDEFINED)"
                )
            elif action != VAR_LOAD_PARAMETER:
                self.writeline(f"{target} = {name if action == VAR_LOAD_ALIAS else 'missing'}")

    def pop_assign_tracking(self, frame: Frame) -> None:
        self._assign_stack.pop()  # only imports and includes read what Jinja would record here

    def visit_EnvironmentAttribute(self, node: nodes.EnvironmentAttribute, frame: Frame) -> None:
        self.write(node.name)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr.startswith("_") or hasattr(dict, node.attr):
            return super().visit_Getattr(node, frame)
        key = repr(node.attr)
        is_namespace = isinstance(node.node, nodes.Name) and node.node.name in self._namespaces
        values, kind = ("_v.__dict__", "Namespace") if is_namespace else ("_v", "dict")
        form = f"({values}.get({key}, UNDEFINED) if type(_v := {{}}) is {kind} else attribute(_v, {key}))"
        return self._emit(frame, form, node.node)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = _literal(node.arg)
        if isinstance(node.arg, nodes.Const) and type(at := node.arg.value) is int and at >= 0:
            has_it = f"type(_v := {{}}) is list and len(_v) > {at}"
            return self._emit(frame, f"(_v[{at}] if {has_it} else environment.getitem(_v, {at}))", node.node)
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
        if not (node.kwargs or node.dyn_args or node.dyn_kwargs):
            return self._emit(frame, "{}, " * len(node.args) + ")", *node.args)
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
        return [*call.args, *(named.get(name) or python("missing") for name in rest)]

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
        fixed = getattr(node, "ctx", "load") != "load" or not has(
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
            if self._pass is not None and frame.buffer is None:
                self.writeline(f"_pieces.append({piece})")
            else:
                self.simple_write(piece, frame, node)


def compile_template(source: str, memo: Cache[Value]) -> Callable[[dict[str, Any], bool], list[Piece]]:
    """The result takes the variables, which it never changes, and whether it runs on the event loop."""
    sandbox = Sandbox()
    guard = Guard(sandbox, memo)
    sandbox.code_generator_class = _Generator
    sandbox.undefined = lambda *_, **__: UNDEFINED  # type: ignore[assignment]
    sandbox.concat = guard.concat  # type: ignore[assignment]
    sandbox.filters.update(guard.filters())
    context = Context(sandbox, {}, None, {})
    tree = Loops().visit(sandbox.parse(source)).set_environment(sandbox)
    module: dict[str, Any] = {"environment": sandbox}
    exec(sandbox.compile(tree), module)
    module.update(guard=guard, grown=guard.grown, attribute=guard.attribute, method=guard.method)
    module.update(
        monotonic=monotonic, UNDEFINED=UNDEFINED, Namespace=Namespace, recall=memo.get, scalar=scalar
    )
    module.update(undefined=sandbox.undefined, concat=guard.concat, cond_expr_undefined=Undefined)
    module["defaults"] = {**sandbox.globals, "namespace": Namespace}
    root = module["root"]

    def render(variables: dict[str, Any], on_loop: bool) -> list[Piece]:
        guard.start(on_loop)
        module["given"] = variables
        try:
            return [*root(context)]
        finally:  # it must not keep a prompt alive
            module["given"] = None
            context.vars.clear()

    return render
