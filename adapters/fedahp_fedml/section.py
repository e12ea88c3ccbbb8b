"""Find our section in the job's YAML."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

import fedahp_plugins as ahp
from fedahp_fedml.switches import solution_of
from fedahp_plugins.hosting.settings import Settings, read_settings

_KEY = "fedahp"
_FORM = "Write it like this:\n\nfedahp_args:\n  fedahp:\n    method: fedahp"


def read_section(args: Any) -> Settings | None:
    """None if there is no section, or it says "off"."""
    for path in map(Path, getattr(args, "yaml_paths", ())):
        if path.is_file():
            _check_file(path, args)
    if strays := [name for name in vars(args) if _looks_ours(name) and name != _KEY]:
        raise ahp.ConfigError(f"The setting '{strays[0]}' would be ignored. {_FORM}")
    section = getattr(args, _KEY, False)
    if section is None or section is True:
        section = {}
    elif section is False or isinstance(section, str):
        section = {"method": section}
    if not isinstance(section, Mapping):
        raise ahp.ConfigError(f"'{_KEY}' is {section!r}, and not a mapping of options. {_FORM}")
    # Our seed is in every download, and FedML draws its privacy noise from its own.
    seed = 0 if solution_of(args) else getattr(args, "random_seed", 0)
    defaults = {"num_rounds": args.comm_round, "seed": seed}
    return read_settings(section, own=["max_parameters"], **defaults)


def _looks_ours(name: object) -> bool:
    return str(name).lower().replace("_", "").replace("-", "").startswith(_KEY)


def _check_file(path: Path, args: Any) -> None:
    """FedML skips a file that it cannot read, and drops section names: we would be off, unsaid."""
    text = path.read_bytes()
    if _KEY.encode() not in text.lower():
        return
    try:
        sections = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ahp.ConfigError(
            f"{path} is not valid YAML, so FedML has ignored all of it. Mend it: {error}"
        ) from error
    for name, section in sections.items():
        if _KEY in section and not hasattr(args, _KEY):
            raise ahp.ConfigError(
                f"{path} switches FedAHP on, but FedML has not read it: it skips a file that is "
                "not in this system's encoding. Keep the file to ASCII, or set PYTHONUTF8=1."
            )
        if _looks_ours(name) and (strays := [key for key in section if key != _KEY]):
            raise ahp.ConfigError(
                f"In {path}, {strays} under '{name}' would be taken for FedML's own settings, "
                f"since FedML flattens each section. {_FORM}"
            )
