"""What can be told about a template from its syntax tree."""

from collections.abc import Iterator

from jinja2 import nodes

_TAME_NODES = (
    *(nodes.Template, nodes.Output, nodes.If, nodes.For, nodes.Break, nodes.Continue, nodes.Scope),
    *(nodes.Assign, nodes.AssignBlock, nodes.Macro, nodes.Name, nodes.NSRef, nodes.Literal, nodes.Helper),
    *(nodes.Getattr, nodes.Getitem, nodes.Slice, nodes.Call, nodes.Filter, nodes.Test, nodes.CondExpr),
    *(nodes.Compare, nodes.Concat, nodes.BinExpr, nodes.UnaryExpr),
)
_TAME_FILTERS = {
    *("trim", "tojson", "join", "replace", "string", "safe", "lower", "upper", "capitalize", "default", "d"),
    *(
        "length",
        "count",
        "list",
        "items",
        "dictsort",
        "sort",
        "reverse",
        "first",
        "last",
        "min",
        "max",
        "int",
    ),
    *("unique", "map", "select", "reject", "selectattr", "rejectattr"),
}
TEXT_METHODS = {
    *("startswith", "endswith", "strip", "lstrip", "rstrip", "split", "rsplit", "splitlines", "partition"),
    *("rpartition", "lower", "upper", "title", "capitalize", "find", "rfind", "removeprefix", "removesuffix"),
}
DICT_METHODS = {"get", "items", "keys", "values"}
GUARDED_METHODS = {"replace", "join"}
_TAME_GLOBALS = {"range", "namespace", "raise_exception", "strftime_now"}
_MOST_TERMS = 64


def is_tame(tree: nodes.Template) -> bool:
    """Whether every step is either cheap or checked by `Guard`, so that it may run on the event loop."""
    macros = [macro.name for macro in tree.find_all(nodes.Macro)]
    assigned = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
    functions = (_TAME_GLOBALS | set(macros)) - assigned
    if len(set(macros)) < len(macros) or _TAME_GLOBALS & set(macros):
        return False
    return all(
        isinstance(node, _TAME_NODES) and _is_tame(node, functions) for node in tree.find_all(nodes.Node)
    )


def _is_tame(node: nodes.Node, functions: set[str]) -> bool:
    match node:
        case nodes.Call(node=nodes.Name(name=name)):
            return name in functions
        case nodes.Call(node=nodes.Getattr(attr=name)):
            return name in TEXT_METHODS | DICT_METHODS | GUARDED_METHODS
        case nodes.Filter(name="map", args=[first, *_]):
            return isinstance(first, nodes.Const) and first.value in _TAME_FILTERS - {"map"}
        case nodes.Filter():
            return node.name in _TAME_FILTERS and node.dyn_args is None
        case nodes.Test(name="sameas"):  # our caches change which objects are the same
            return all(isinstance(arg, nodes.Const) and arg.value in (None, True, False) for arg in node.args)
        case nodes.Add() | nodes.Concat():
            return len(terms(node)) <= _MOST_TERMS
        case nodes.For():
            return not node.recursive
        case nodes.AssignBlock():
            return isinstance(node.target, nodes.Name)  # Jinja lets the other form write into a dict
        case nodes.Name():
            return node.name != "self"
    return not isinstance(node, nodes.Call | nodes.Pow)


def terms(node: nodes.Expr) -> list[nodes.Expr]:
    """Of `a + b + c` or `a ~ b ~ c`."""
    if isinstance(node, nodes.Concat):
        return node.nodes
    found = []
    while isinstance(node, nodes.Add):
        found.append(node.right)
        node = node.left
    return [node, *reversed(found)]


def loops_over_content(tree: nodes.Template) -> bool:
    """vLLM's test for whether to pass a message's content as parts. Where it guesses wrong, so must we."""
    lists = {"messages"}
    aliases = list(_aliases(tree))
    while more := {name for name, source in aliases if source in lists} - lists:
        lists |= more
    loops = list(tree.find_all(nodes.For))
    targets = [loop.target for loop in loops if _path(_bare(loop.iter)) in lists]
    messages = {target.name for target in targets if isinstance(target, nodes.Name)}
    if not all(isinstance(target, nodes.Name) for target in targets):
        return False

    def is_content(node: nodes.Node) -> bool:
        match _bare(node):
            case nodes.Getattr(node=nodes.Name(name=name), attr="content"):
                return name in messages
            case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value="content")):
                return name in messages
        return False

    holders: dict[int, set[str]] = {}  # for each loop in a macro, the parameters that are given content
    for macro in tree.find_all(nodes.Macro):
        parameters = [parameter.name for parameter in macro.args]
        given = set()
        for call in tree.find_all(nodes.Call):
            if _path(call.node) == macro.name:
                pairs = [*zip(parameters, call.args, strict=False), *((k.key, k.value) for k in call.kwargs)]
                given |= {name for name, value in pairs if name in parameters and is_content(value)}
        holders.update({id(loop): given for loop in macro.find_all(nodes.For)})
    for loop in loops:
        if is_content(loop.iter) or _path(loop.iter) in holders.get(id(loop), {"content"}):
            return isinstance(loop.target, nodes.Name)
    return False


def _aliases(tree: nodes.Template) -> Iterator[tuple[str, str | None]]:
    for assign in tree.find_all(nodes.Assign):
        name, value = _path(assign.target), assign.node
        if name is None:
            continue
        yield name, _path(_bare(value))
        if isinstance(value, nodes.Call) and _path(value.node) == "namespace":
            yield from ((f"{name}.{keyword.key}", _path(_bare(keyword.value))) for keyword in value.kwargs)


def _bare(node: nodes.Node) -> nodes.Node:
    """Without the filters, tests and slices around it."""
    match node:
        case nodes.Filter(node=inner) | nodes.Test(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return node if inner is None else _bare(inner)
    return node


def _path(node: nodes.Node) -> str | None:
    match node:
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Getattr() if base := _path(node.node):
            return f"{base}.{node.attr}"
    return None
