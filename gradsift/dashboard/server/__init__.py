"""The web server: the Dash app, the JSON API, and who may connect."""

from gradsift.dashboard.server.asgi import create_app, listen, serve

__all__ = ["create_app", "listen", "serve"]
