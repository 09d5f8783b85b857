"""The dashboard and its JSON API. They only read, and make no request to another host."""

from gradsift.dashboard.server.asgi import listen, serve

__all__ = ["listen", "serve"]
