"""Which versions of a named agent the policy is known to hold on."""

import re

import attrs

from .._values.errors import AgentUnavailable


@attrs.frozen
class Releases:
    """One npm package: the oldest version that may run, and the one that was tested."""

    package: str
    least: str
    tested: str

    def refuse_older(self, agent: str, version: str) -> None:
        # Agents began to tell their version long before any that is allowed.
        if not version or () < numbers(version) < numbers(self.least):
            raise AgentUnavailable(
                f"{agent} {version or 'of unknown version'} is older than {self.least}, the first "
                f"on which the policy is known to hold: "
                f"upgrade with `npm install -g {self.package}@latest`"
            )

    def warning(self, agent: str, version: str) -> str | None:
        if () < numbers(version) <= numbers(self.tested):
            return None
        return (
            f"{agent} {version} is newer than {self.tested}, the last that was tested: "
            "it may have tools or settings that the policy does not know of"
        )


def numbers(version: str) -> tuple[int, ...]:
    """A version's leading numbers. One that was built from source may have none."""
    found = re.match(r"v?(\d{1,9}(?:\.\d{1,9})*)", version)
    return tuple(map(int, found[1].split("."))) if found else ()
