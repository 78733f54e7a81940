"""The library's own warning and error."""


class ConvergenceWarning(RuntimeWarning):
    """The solver reached its iteration limit before its tolerance."""


class BackendError(RuntimeError):
    """The requested back end cannot run on this machine."""
