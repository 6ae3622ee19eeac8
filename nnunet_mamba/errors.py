"""The exception for mistakes that a user can mend."""


class UserError(ValueError):
    """Its message names the file or setting, the cause and the remedy. Commands print it without a traceback."""
