"""The one error that the library raises."""


class ChangeoverError(RuntimeError):
    """Its message names the tensor or rank concerned, the cause and the remedy."""


def describe(error: BaseException) -> str:
    """The text of any exception, fit to be shown on another rank."""
    if isinstance(error, ChangeoverError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def some(names: list[str], most: int = 5) -> str:
    """The first few of a list that may be thousands long."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
