"""The public names and their arguments, one line each.

`python -m tests.contract.surface` prints them. At a release, add the new lines that
the manual shows to released.txt. A line goes or changes only with an upgrade step in
the changelog.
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
    """What Keras defines is Keras's to keep, except that our `apply` takes a loss."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith(toe.__name__)]
    hooks = {key for base in kind.__mro__ if base not in ours for key in vars(base)}
    return {
        key: member
        for base in reversed(ours)
        for key, member in vars(base).items()
        if key[0] != "_" and key not in hooks - {"apply"}
    }


def surface():
    lines = []
    for name in toe.__all__:
        item = getattr(toe, name)
        lines.append(name)
        if not (inspect.isclass(item) and issubclass(item, Warning)):
            lines += _arguments(name, item)
        for key, member in _own_members(item).items() if inspect.isclass(item) else ():
            lines.append(f"{name}.{key}")
            if inspect.isfunction(member):
                lines += _arguments(f"{name}.{key}", member)
    return [line for line in lines if "(self)" not in line]


if __name__ == "__main__":
    print(*surface(), sep="\n")
