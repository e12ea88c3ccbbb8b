"""Find plugins by name, check them against the hooks, and call them, each with its own state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module, metadata
from typing import Any

import pluggy

from fedahp_plugins import hooks
from fedahp_plugins.codec.layout import Layout, Tensors
from fedahp_plugins.codec.packing import check_packable
from fedahp_plugins.errors import ConfigError, FedAHPError, PluginError
from fedahp_plugins.methods import BUILT_IN
from fedahp_plugins.values import State

_NESTED = dict, list


def load_built_in(name: str) -> object:
    module, _, factory = BUILT_IN[name].partition(":")
    return getattr(import_module(f"fedahp_plugins.policies.{module}"), factory)()


def load_plugin(name: str) -> object:
    """One of ours, or one that an installed package offers in the entry-point group `fedahp`."""
    if name in BUILT_IN:
        return load_built_in(name)
    offered = metadata.entry_points(group=hooks.PROJECT)
    if name not in offered.names:
        raise PluginError(
            f"No plugin named '{name}' is installed. Install the package that offers it in the "
            f"entry-point group '{hooks.PROJECT}', or choose from "
            f"{sorted({*BUILT_IN, *offered.names})}."
        )
    try:
        found = offered[name].load()
        plugin = found() if isinstance(found, type) else found
    except Exception as error:
        raise PluginError(f"The plugin '{name}' failed to load: {error!r}. Mend it.") from error
    if (own_name := getattr(plugin, "name", name)) != name:
        raise PluginError(
            f"The entry point '{name}' gives a plugin named '{own_name}', so a client "
            f"could not find it. Set its attribute name = '{name}'."
        )
    return plugin


def copy_containers(value: Any) -> Any:
    """A copy of nested dicts and lists that shares their tensors."""
    if isinstance(value, dict):
        return {k: copy_containers(v) if isinstance(v, _NESTED) else v for k, v in value.items()}
    return [copy_containers(item) for item in value] if isinstance(value, list) else value


class Plugins:
    """The plugins of one server or client."""

    def __init__(self, plugins: Iterable[object | str] = ()) -> None:
        self._manager = pluggy.PluginManager(hooks.PROJECT)
        self._manager.add_hookspecs(hooks)
        self.states: dict[str, State] = {}
        for plugin in plugins:
            if isinstance(plugin, str):
                self.add(load_plugin(plugin), plugin)
            else:
                made = plugin() if isinstance(plugin, type) else plugin
                self.add(made, getattr(made, "name", type(made).__name__))

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self._manager.list_name_plugin()]

    def add(self, plugin: object, name: str) -> None:
        try:
            self._manager.register(plugin, name)
            self._manager.check_pending()
        except (ValueError, pluggy.PluginValidationError) as error:
            raise PluginError(
                f"The plugin '{name}' cannot be used: {error}. Give each plugin a name of its "
                "own, and only the hooks and arguments in fedahp_plugins.hooks."
            ) from error
        callers = self._manager.get_hookcallers(plugin) or []
        impls = [impl for caller in callers for impl in caller.get_hookimpls()]
        if not impls or any(impl.wrapper or impl.hookwrapper for impl in impls):
            raise PluginError(
                f"The plugin '{name}' has no plain hook, or has a wrapper, which we do not call. "
                "Mark its methods with @hookimpl; tryfirst and trylast set the order."
            )

    def require(self, names: Iterable[str]) -> None:
        """Be ready for what a message names. Only our own plugins are loaded on its word."""
        for name in names:
            if name in self.names:
                continue
            if name not in BUILT_IN:
                raise PluginError(
                    f"The server's method needs the plugin '{name}' on this client, which was not "
                    f"given it. Install it here, and pass Client(plugins=['{name}'])."
                )
            self.add(load_built_in(name), name)

    def call(self, hook: str, **arguments: Any) -> Any:
        """Call every plugin, in order. Gives the last answer that is not None."""
        answers = [self._invoke(hook, impl, arguments) for impl in self._ordered(hook, self.names)]
        return next((answer for answer in reversed(answers) if answer is not None), None)

    def having(self, hook: str) -> list[Any]:
        return [impl.plugin for impl in self._ordered(hook, self.names)]

    def call_named(self, hook: str, settings: Mapping[str, Any], **arguments: Any) -> None:
        """Call the plugins that have settings, in the order of those."""
        for impl in self._ordered(hook, list(settings)):
            self._invoke(hook, impl, arguments | {"settings": settings[impl.plugin_name]})

    def masks(self, layout: Layout, received: Tensors, notes: Mapping[str, Any]) -> Tensors:
        masks: Tensors = {}
        for impl in self._ordered("on_select", list(notes)):
            arguments = {"layout": layout, "received": received, "note": notes[impl.plugin_name]}
            for name, mask in (self._invoke("on_select", impl, arguments) or {}).items():
                masks[name] = masks[name] & mask if name in masks else mask
        return masks

    def with_personal_state(self) -> list[str]:
        """Those whose client side takes a `state`, unless they set `personal_state = False`."""
        return sorted(
            {
                impl.plugin_name
                for hook in ("on_client_receive", "on_client_update", "on_client_sent")
                for impl in self._ordered(hook, self.names)
                if {"state", "companions"} & {*impl.argnames}
                and getattr(impl.plugin, "personal_state", True)
            }
        )

    def dump(self) -> dict[str, State]:
        """The states, once it is sure that each can be stored."""
        for name, state in self.states.items():
            try:
                check_packable(state)
            except TypeError as error:
                raise PluginError(f"In the state of the plugin '{name}', {error}.") from error
        return self.states

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        saved = copy_containers(self.states)
        try:
            yield
        except BaseException:
            self.states = saved
            raise

    def _ordered(self, hook: str, names: Sequence[str]) -> list[pluggy.HookImpl]:
        impls = getattr(self._manager.hook, hook).get_hookimpls()
        return sorted(
            (impl for impl in impls if impl.plugin_name in names),
            key=lambda impl: (impl.trylast - impl.tryfirst, names.index(impl.plugin_name)),
        )

    def _invoke(self, hook: str, impl: pluggy.HookImpl, arguments: dict[str, Any]) -> Any:
        # pluggy's own call would hand every plugin the same state, and not say which one raised.
        arguments = arguments | {"state": self.states.setdefault(impl.plugin_name, {})}
        try:
            return impl.function(*(arguments[name] for name in impl.argnames))
        except Exception as error:
            if hook == "on_start" and isinstance(error, ConfigError):  # a refusal, not a failure
                raise
            reason = str(error) if isinstance(error, FedAHPError) else repr(error)
            raise PluginError(
                f"The plugin '{impl.plugin_name}' failed in {hook}, so that step was undone: "
                f"{reason}"
            ) from error
