"""Finds every name of vLLM's that the plugins use, from mypy's types. `make names` runs this."""

import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from mypy import build, nodes, types
from mypy.main import process_options
from mypy.server.subexpr import get_subexpressions

from tests.support.untyped import NOT_VLLMS, SPELLED, UNTYPED

ROOT = Path(__file__).parents[2]
LIST = ROOT / "plugins/turnstile_vllm/names.py"
PLUGINS = {"SERVER": "turnstile_vllm", "CPU": "turnstile_cpu"}
SPEEDUPS = "turnstile_vllm.speedups."
"""Each module in this package is optional, so each gets a list of its own."""
BAGS = ("argparse.Namespace", "starlette.datastructures.State")
"""These classes declare no attributes. Their instances have whatever vLLM has set on them."""

HEADER = '''\
"""Every name of vLLM's that the plugins use. `make names` writes this file for the start-up check.

A line has a module, a class or a function, and then the names that we use of it. Those of a function are
attributes that it reads or sets on another object. A call has its arguments: `_` for one given by position,
and `*` for any number that are passed on.
"""

# ruff: noqa: E501
'''


def is_vllms(name):
    return name.partition(".")[0] == "vllm"


class Uses:
    """What the modules of one plugin use."""

    def __init__(self, trees, types_of):
        self.names = defaultdict(set)
        self.untyped = defaultdict(set)
        """For each attribute of a value whose type is not known, where it is used."""
        self._types = types_of
        self._paths = {}
        for tree in trees:
            self._add_imports(tree)
        for tree in trees:
            for definition in tree.defs:
                if isinstance(definition, nodes.ClassDef):
                    self._add_overrides(definition.info)
            for expression in get_subexpressions(tree):
                if isinstance(expression, nodes.MemberExpr):
                    self._add_attribute(expression.expr, expression.name, f"{tree.path}:{expression.line}")
                elif isinstance(expression, nodes.CallExpr):
                    self._add_call(expression, f"{tree.path}:{expression.line}")
        for owner, attributes in UNTYPED.items():
            self.names[owner].update(self.untyped.keys() & attributes.split())

    def _add_imports(self, tree):
        for statement in tree.imports:
            if isinstance(statement, nodes.ImportFrom) and is_vllms(statement.id):
                for name, _ in statement.names:
                    # Record a class under the module that we import it from, which changes less often than
                    # the module that defines it.
                    if symbol := self._types.modules[statement.id].names.get(name):
                        self._paths.setdefault(symbol.fullname, (statement.id, name))
                    if not statement.is_mypy_only:
                        self.names[statement.id].add(name)
            elif isinstance(statement, nodes.Import):
                for module in filter(is_vllms, (module for module, _ in statement.ids)):
                    package, _, name = module.rpartition(".")
                    self.names[package].add(name)

    def _path(self, definition):
        """The module and name under which `definition` is listed."""
        return self._paths.get(definition.fullname) or tuple(definition.fullname.rsplit(".", 1))

    def _add_overrides(self, cls):
        for base in cls.mro[1:]:
            if is_vllms(base.fullname):
                overridden = (name for name in cls.names if base.get(name) and not name.startswith("__"))
                self.names[":".join(self._path(base))].update(overridden)
                return

    def _owners(self, receiver, name):
        """The modules and classes of vLLM's that `receiver` may be. None stands for an unknown one."""
        if isinstance(receiver, nodes.RefExpr) and isinstance(receiver.node, nodes.MypyFile):
            return [receiver.node.fullname] * is_vllms(receiver.node.fullname)
        if isinstance(receiver, nodes.RefExpr) and isinstance(receiver.node, nodes.TypeInfo):
            return self._classes(types.Instance(receiver.node, []), name)
        return self._classes(self._types.get(receiver), name)

    def _classes(self, type_, name):
        match types.get_proper_type(type_):
            case types.UnionType(items=items):
                return [owner for item in items for owner in self._classes(item, name)]
            case types.TypeType(item=item) | types.TypeVarType(upper_bound=item):
                return self._classes(item, name)
            case types.TupleType(partial_fallback=item) | types.LiteralType(fallback=item):
                return self._classes(item, name)
            case types.Instance(type=cls) if cls.fullname not in BAGS:
                # For a subclass of ours, count only what it inherits from vLLM. A field that we add to one of
                # vLLM's replies does not count either.
                base = next((base for base in cls.mro if is_vllms(base.fullname)), None)
                return [":".join(self._path(base))] if base and base.get(name) else []
            case types.AnyType() | types.Instance():
                return [None]
        return []

    def _add_attribute(self, receiver, name, place):
        for owner in self._owners(receiver, name):
            if owner:
                self.names[owner].add(name)
            else:
                self.untyped[name].add(place)

    def _add_call(self, call, place):
        callee, keywords = call.callee, list(filter(None, call.arg_names))
        definition = callee.node if isinstance(callee, nodes.RefExpr) else None
        words = (
            name or ("*" if kind.is_star() else "_")
            for name, kind in zip(call.arg_names, call.arg_kinds, strict=True)
        )
        arguments = f"({','.join(words)})"
        match definition and definition.fullname, call.args:
            case "builtins.getattr" | "builtins.hasattr" | "builtins.setattr", [
                receiver,
                nodes.StrExpr(value=name),
                *_,
            ]:
                self._add_attribute(receiver, name, place)
            case "dataclasses.replace" | "msgspec.structs.replace", [receiver, *_]:
                for name in keywords:
                    self._add_attribute(receiver, name, place)
        if isinstance(callee, nodes.NameExpr) and definition and is_vllms(definition.fullname):
            module, name = self._path(definition)
            if isinstance(definition, nodes.TypeInfo) and definition.has_base("pydantic.main.BaseModel"):
                # Check the fields by name, because the model would accept an unknown keyword as an extra
                # field.
                self.names[f"{module}:{name}"].update(keywords)
            if isinstance(definition, nodes.TypeInfo | nodes.FuncDef | nodes.Decorator):
                self.names[module].add(name + arguments)
        elif isinstance(callee, nodes.MemberExpr) and _is_function(self._types.get(callee)):
            for owner in filter(None, self._owners(callee.expr, callee.name)):
                self.names[owner].add(callee.name + arguments)

    def lines(self):
        for owner, used in sorted(self.names.items()):
            called = {use.partition("(")[0] for use in used if "(" in use}
            if used:
                yield " ".join([owner, *sorted(used - called)])


def _is_function(type_):
    """Whether this is a function of vLLM's. An attribute that holds one has no signature on its class."""
    definition = getattr(types.get_proper_type(type_), "definition", None)
    return definition is not None and is_vllms(definition.fullname)


class _Types(dict):
    modules = None


def find():
    """The `Uses` of each plugin, and of each speed-up."""
    # Fill mypy's cache first. The build below keeps every syntax tree, and would take many minutes if it had
    # to check vLLM too.
    subprocess.run([sys.executable, "-m", "mypy"], cwd=ROOT, capture_output=True, check=False)
    sources, options = process_options([])
    options.export_types = options.preserve_asts = True
    ours = [source for source in sources if source.module.partition(".")[0] in PLUGINS.values()]
    for source in ours:
        source.text = Path(source.path).read_text()  # With its text given, mypy does not use the cache.
    result = build.build(sources, options)
    types_of = _Types(result.types)
    types_of.modules = result.files
    trees = {one.module: result.files[one.module] for one in ours}
    speedups = {name: trees.pop(name) for name in sorted(trees) if name.startswith(SPEEDUPS)}
    uses = {
        name: Uses([tree for module, tree in trees.items() if module.startswith(package)], types_of)
        for name, package in PLUGINS.items()
    }
    uses |= {name.removeprefix(SPEEDUPS): Uses([tree], types_of) for name, tree in speedups.items()}
    for owner, names in SPELLED.items():
        uses["SERVER"].names[owner].update(names.split())
    return uses


def unexplained(uses):
    """Untyped attributes that tests/support/untyped.py lacks, and its entries that nothing uses."""
    found = {name: places for one in uses.values() for name, places in one.untyped.items()}
    explained = {name for names in (*UNTYPED.values(), *NOT_VLLMS.values()) for name in names.split()}
    for name in sorted(found.keys() - explained):
        yield f"{', '.join(sorted(found[name]))}: give `.{name}` a typed owner, or add it to untyped.py"
    for name in sorted(explained - found.keys()):
        yield f"untyped.py lists `{name}`, which no untyped value is asked for"


if __name__ == "__main__":
    uses = find()
    texts = {name: "\n".join(['"""', *one.lines(), '"""']) for name, one in uses.items()}
    lists = [f"\n{name} = {texts.pop(name)}\n" for name in PLUGINS]
    lists += ["\nSPEEDUPS = {\n", *(f'    "{name}": {text},\n' for name, text in texts.items()), "}\n"]
    Path(sys.argv[1] if sys.argv[1:] else LIST).write_text(HEADER + "".join(lists))
    sys.exit("\n".join(unexplained(uses)) or None)
