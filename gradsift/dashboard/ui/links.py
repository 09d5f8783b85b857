"""The pages' addresses. A name goes in the query, where any text is safe."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import urlencode

#: Controls whose value holds for a whole run. A link to another of its pages takes them along.
RUN_WIDE = ("cosine",)


@dataclass(frozen=True)
class Links:
    """Builds the addresses of the dashboard's pages."""

    #: The path prefix, with no slash at its end.
    root: str = ""

    def to(self, *path: str | int, **query: object) -> str:
        given = {name: value for name, value in query.items() if value is not None}
        address = "/".join([self.root, *(str(part) for part in path if part != "")])
        return f"{address}?{urlencode(given)}" if given else address

    def run(self, run: int, page: str = "", **query: object) -> str:
        return self.to("runs", run, page, **query)

    def layer(self, run: int, name: str, **query: object) -> str:
        return self.run(run, "layer", name=name, **query)
