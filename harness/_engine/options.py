"""Brings a session's model, mode and provider to what a turn asks for."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

import attrs

from .._acp import messages
from .._util.aliases import Json
from .._values.errors import AgentError, AgentUnavailable, AuthRequired, UnsupportedOption
from .._values.info import Configuration, Resolution
from .process import AgentProcess
from .services import logger
from .view import Selection

_ORDER = ("provider", "model", "mode")  # A change of provider resets the model.

Request: TypeAlias = Callable[[str, Json], Awaitable[Json]]


@attrs.define
class _Control:
    """The agent's way to set one option."""

    method: str
    params: Json
    value_key: str
    current: str | None
    offered: dict[str, str]
    stands_for: dict[str, str] = attrs.Factory(dict)


class Negotiator:
    """One session's options on one process.

    `originals` holds what an option was before we changed it. It belongs to the conversation, and
    is stored with its name, since some agents keep a change across a load.
    """

    def __init__(self, process: AgentProcess, originals: dict[str, str]) -> None:
        self.settled: Selection | None = None  # A turn that asks for this needs no change.
        self._runtime, self._settings = process.view.runtime, process.view.settings
        self._notice = process.notice
        self._originals = originals
        self._controls: dict[str, _Control] = {}
        self._resolutions: dict[str, Resolution] = {}
        self._mechanisms: dict[str, str] = {}  # How each option was last changed.
        self._safe_modes = self._runtime.modes(self._settings)
        if fixed := self._runtime.provider(self._settings):
            self._controls["provider"] = _Control("", {}, "", fixed, {fixed: fixed})

    @property
    def configuration(self) -> Configuration:
        controls = self._controls.items()
        offered = {name: tuple(control.offered) for name, control in controls}
        provider, model = self._settings.provider, self._controls.get("model")
        if provider and provider.base_url and model and model.current:
            offered["model"] = (model.current,)  # The agent's catalogue is not this endpoint's.
        if self._safe_modes and "mode" in offered:
            offered["mode"] = tuple(mode for mode in offered["mode"] if mode in self._safe_modes)
        return Configuration(
            dict(self._resolutions),
            {name: control.current for name, control in controls if control.current},
            offered,
        )

    def absorb(self, state: messages.SessionState) -> None:
        """Take in what the agent says of its options."""
        self.settled = None
        if modes := state.modes:
            offered = {mode.id: mode.name for mode in modes.available_modes}
            control = _Control("session/set_mode", {}, "modeId", modes.current_mode_id, offered)
            self._controls["mode"] = control
        if models := state.models:
            offered = {model.model_id: model.name for model in models.available_models}
            control = _Control("session/set_model", {}, "modelId", models.current_model_id, offered)
            self._controls["model"] = control
        # Sorted so that the option named "model" wins over another of that category.
        for option in sorted(state.config_options or (), key=lambda option: option.id in _ORDER):
            name = option.id if option.id in _ORDER else option.category
            if name in _ORDER and isinstance(option.current_value, str):
                self._controls[name] = _Control(
                    "session/set_config_option",
                    {"configId": option.id},
                    "value",
                    option.current_value,
                    option.choices,
                )
        if self._runtime.models_name_their_provider and "model" in self._controls:
            self._controls["provider"] = _provider_control(self._controls["model"])

    def mode_changed(self, mode_id: str) -> None:
        self.settled = None
        if control := self._controls.get("mode"):
            control.current = mode_id

    async def apply(self, selection: Selection, request: Request) -> None:
        """Raises `UnsupportedOption`, unless the settings say to go on without."""
        self.settled = None
        settings = self._settings
        provider = settings.provider
        provider_id = provider.id if provider and not provider.base_url else None
        standing = (provider_id, settings.model, settings.mode)
        asked = [override or setting for override, setting in zip(selection, standing, strict=True)]
        # All first, and the model along with the provider, whose change resets it.
        moving = {"provider": asked[0], "model": asked[0] or asked[1], "mode": asked[2]}
        for name in filter(moving.get, _ORDER):
            if (control := self._controls.get(name)) and control.current:
                self._originals.setdefault(name, control.current)
        for name, requested, setting in zip(_ORDER, asked, standing, strict=True):
            if not requested:
                self._resolutions.pop(name, None)
                if not moving[name]:
                    await self._restore(name, request)
                    self._originals.pop(name, None)
            elif not await self._resolve(name, requested, request):
                unsupported = self._resolutions[name]
                falls_back = setting and setting != requested
                if not (falls_back and await self._resolve(name, setting or "", request)):
                    await self._restore(name, request)
                self._resolutions[name] = unsupported
        await self._keep_mode_safe(request)
        self.settled = selection

    async def _restore(self, name: str, request: Request) -> None:
        # Under other settings, the agent may no longer have it.
        if (control := self._controls.get(name)) and self._originals.get(name) in control.offered:
            await self._set(name, self._originals[name], request)

    async def _keep_mode_safe(self, request: Request) -> None:
        """Whatever `on_unsupported` says, no prompt goes out in a mode that the policy fails in."""
        if not self._safe_modes:
            return
        chosen = (how := self._resolutions.get("mode")) and how.mechanism
        if (control := self._controls.get("mode")) and not chosen:
            await self._set("mode", self._safe_modes[0], request)
        if not control or self._controls["mode"].current not in self._safe_modes:
            raise AgentUnavailable(
                f"{self._runtime.id} would not enter the mode {self._safe_modes[0]!r}, "
                "without which `permissions` would not hold"
            )

    async def _resolve(self, name: str, requested: str, request: Request) -> bool:
        runtime, settings = self._runtime, self._settings
        control = self._controls.get(name)
        offered = control.offered if control else {}
        problem = f"{runtime.id} does not offer the {name} {requested!r}"
        if name == "mode" and self._safe_modes:
            if runtime.match_option(settings, name, requested, offered):
                problem = f"`permissions` would not hold in {runtime.id}'s mode {requested!r}"
            offered = {id: title for id, title in offered.items() if id in self._safe_modes}
        if (
            name == "model"
            and "provider" in self._resolutions
            and runtime.models_name_their_provider
        ):
            prefix = f"{self._controls['provider'].current}/"
            offered = {id: title for id, title in offered.items() if id.startswith(prefix)}
        value = control and runtime.match_option(settings, name, requested, offered)
        if control and value:
            try:
                await self._set(name, value, request)
            except AuthRequired:
                raise
            except AgentError as error:
                problem = f"{runtime.id} refused the {name} {requested!r} ({error})"
            else:
                applied = self._controls[name].current
                mechanism = self._mechanisms.get(name, "launch")
                self._resolutions[name] = Resolution(name, requested, applied, mechanism)
                return True
        problem += f"; it offers {', '.join(offered)}" if offered else f"; it lists no {name}s"
        if settings.on_unsupported == "fail":
            raise UnsupportedOption(problem, name, list(offered))
        unsupported = Resolution(name, requested, control.current if control else None, None)
        if settings.on_unsupported == "warn" and self._resolutions.get(name) != unsupported:
            logger.warning("%s", problem)
            self._notice(problem)
        self._resolutions[name] = unsupported
        return False

    async def _set(self, name: str, value: str, request: Request) -> None:
        control = self._controls[name]
        if control.current != value:
            sent = control.stands_for.get(value, value)
            result = await request(control.method, control.params | {control.value_key: sent})
            self._controls[name].current = value
            self._mechanisms[name] = control.method
            self.absorb(messages.read(result, messages.SessionState))


def _provider_control(model: _Control) -> _Control:
    """Chooses a provider by choosing its first model."""
    first_models = {id.partition("/")[0]: id for id in reversed(model.offered)}
    return attrs.evolve(
        model,
        current=model.current and model.current.partition("/")[0],
        offered={name: name for name in sorted(first_models)},
        stands_for=first_models,
    )
