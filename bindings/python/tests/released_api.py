"""Checks a module against released_api.txt, which lists what release 0.1.0 offered.

Frozen: a failure means that a user's program would break, so change the package and not this.
New names and new optional parameters are allowed.
"""

import importlib
import inspect
import operator
import sys
from pathlib import Path

Parameter = inspect.Parameter
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def check(*module_names):
    faults = [fault for name in module_names for fault in faults_of_module(name)]
    assert not faults, "\n".join(faults)


def faults_of_module(module_name):
    module = importlib.import_module(module_name)
    # A default is a literal, a framework's type, or a public name of this module.
    scope = {**sys.modules, **vars(module)}
    for entry in entries(module_name):
        name, is_callable, parameters = entry.partition("(")
        try:
            found = operator.attrgetter(name)(module)
        except AttributeError:
            yield f"{module_name}.{name} is gone"
            continue
        if is_callable:
            old = inspect.signature(eval(f"lambda {parameters[:-1]}: None", scope))
            new = inspect.signature(found)
            if not accepts_every_call(list(new.parameters.values()), list(old.parameters.values())):
                yield f"{module_name}.{entry} now takes {new}"


def entries(module_name):
    found, modules = [], []
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        if line.startswith("["):
            modules = line[1:-1].split()
        elif module_name in modules:
            found += [line] if "(" in line else line.split()
    assert found, f"nothing is listed for {module_name}"
    return found


def accepts_every_call(new, old):
    unmatched = dict(enumerate(new))
    for place, before in enumerate(old):
        if before.kind in POSITIONAL:
            is_named = before.kind == Parameter.POSITIONAL_OR_KEYWORD
            kinds = [before.kind] if is_named else POSITIONAL
        else:
            is_named = before.kind == Parameter.KEYWORD_ONLY
            kinds = [before.kind, Parameter.POSITIONAL_OR_KEYWORD] if is_named else [before.kind]
        moves_freely = before.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD)
        matches = [
            at
            for at, now in unmatched.items()
            if now.kind in kinds
            and (moves_freely or at == place)
            and (not is_named or now.name == before.name)
            and (before.default is Parameter.empty or now.default == before.default)
        ]
        if not matches:
            return False
        del unmatched[matches[0]]
    return all(
        added.default is not Parameter.empty or added.kind in VARIADIC
        for added in unmatched.values()
    )
