"""How an extra pass is ended when it cannot be shown to be safe, or to be like the real one."""


class Refusal(BaseException):
    """Its text completes "left out, because". The model's `except Exception` does not catch it."""
