"""Ways to see what the tracing layer does."""

from tf_optim_extras.full_batch.tracing import traces


def recordings(monkeypatch):
    """Return a list that grows whenever a loss is traced with its gradient."""
    seen, record = [], traces._record

    def spy(*args):
        seen.append(None)
        return record(*args)

    monkeypatch.setattr(traces, "_record", spy)
    return seen
