"""The public names and their arguments, one line each.

`python -m tests.contract.surface` prints them. Add its new lines to released.txt
at a release, and never take a line out.
"""

import inspect

import tf_optim_extras as toe


def _arguments(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        positional = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        kind = f"position {place}" if positional else parameter.kind.description
        empty = parameter.default is parameter.empty
        default = "" if empty else f" = {parameter.default!r}"
        yield f"{name}({parameter.name}{default}) {kind}"


def _own_members(kind):
    for base in reversed(kind.__mro__):
        if base.__module__.startswith(toe.__name__):
            yield from (item for item in vars(base).items() if item[0][0] != "_")


def surface():
    lines = []
    for name in toe.__all__:
        item = getattr(toe, name)
        lines.append(name)
        if not (inspect.isclass(item) and issubclass(item, Warning)):
            lines += _arguments(name, item)
        for key, member in dict(
            _own_members(item) if inspect.isclass(item) else ()
        ).items():
            lines.append(f"{name}.{key}")
            if inspect.isfunction(member):
                lines += _arguments(f"{name}.{key}", member)
    return [line for line in lines if "(self)" not in line]


if __name__ == "__main__":
    print(*surface(), sep="\n")
