"""Our errors. Each message gives the problem, its reason and a remedy."""


class FedAHPError(Exception):
    """Base of every error that this library raises on purpose."""


class ConfigError(FedAHPError, ValueError):
    """An option is unknown, out of range, or at odds with another."""


class MessageError(FedAHPError, ValueError):
    """A message or stored file is damaged, foreign or out of date. Nothing was changed."""


class ModelError(FedAHPError, ValueError):
    """A model or state dict does not fit what was asked of it."""


class PluginError(FedAHPError):
    """A plugin is missing, or raised an exception."""


class UsageError(FedAHPError):
    """A method was called out of order, or with an argument that makes no sense."""
