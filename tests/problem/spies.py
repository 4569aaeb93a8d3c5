"""Ways to see what the drivers trace, compile and run."""

from tf_optim_extras.drivers import loop
from tf_optim_extras.problem import programs, traces


def _spy(monkeypatch, owner, name, note):
    seen, original = [], getattr(owner, name)

    def spy(*args, **keywords):
        outcome = original(*args, **keywords)
        seen.append(note(outcome, *args))
        return outcome

    monkeypatch.setattr(owner, name, spy)
    return seen


def recordings(monkeypatch):
    """Return a list that grows whenever a loss is traced with its gradient."""
    return _spy(monkeypatch, traces, "_record", lambda *_: None)


def compilations(monkeypatch):
    """Return a list that gets the concrete function of each new program."""
    return _spy(monkeypatch, programs.Program, "_trace", lambda traced, *_: traced)


def problems(monkeypatch):
    """Return a list that gets each problem that a driver runs."""
    return _spy(
        monkeypatch, loop._Driver, "__init__", lambda _, __, run, *a: run.problem
    )


class Traced(Exception):
    """Carries a program's concrete function out of the driver, before it is run."""


def stop_at_the_first_program(monkeypatch):
    """Make the drivers raise `Traced` in place of running a program."""

    def stop(program, *_):
        raise Traced(program._compiled.concrete)

    monkeypatch.setattr(programs.Program, "__call__", stop)
