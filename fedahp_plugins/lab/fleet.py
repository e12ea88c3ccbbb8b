"""Devices on a virtual clock: a generated fleet, or the user's own CSV."""

from __future__ import annotations

import csv
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedahp_plugins import ConfigError

_COLUMNS = ("slowdown", "up", "down")
_LINK_JITTER = 0.4


@dataclass(frozen=True)
class Device:
    slowdown: float
    up: float  # MB/s
    down: float


class Fleet:
    """With fewer devices than clients, the devices repeat."""

    def __init__(self, source: str, clients: int, seed: int) -> None:
        self._seed = seed
        if source == "mixed":
            draws = np.random.default_rng([seed, 0]).uniform((0, 1, 3), (1, 5, 15), (clients, 3))
            self.devices = [Device(10**power, up, down) for power, up, down in draws.tolist()]
        else:
            self.devices = read_devices(Path(source))

    def slowdown(self, client: int) -> float:
        return self.devices[client % len(self.devices)].slowdown

    def link_seconds(self, client: int, round_number: int, bytes_down: int, bytes_up: int) -> float:
        device = self.devices[client % len(self.devices)]
        rng = np.random.default_rng([self._seed, round_number, client, 1])
        down, up = 1 + _LINK_JITTER * rng.uniform(-1, 1, 2)
        return float(bytes_down / (device.down * down) + bytes_up / (device.up * up)) / 1e6


def read_devices(path: Path) -> list[Device]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot read the fleet {path} ({error}). Give 'mixed', or a CSV file in UTF-8."
        ) from error
    for start, line in enumerate(lines):
        for separator in ",;\t|":
            header = [
                cell.strip().lower()
                for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            ]
            if all(header.count(column) == 1 for column in _COLUMNS):
                return _devices(path, lines, start, separator, header)
    raise ConfigError(
        f"{path} has no header line that names the columns slowdown, up and down, once each. "
        "Add one; speeds are in MB/s."
    )


def _devices(
    path: Path, lines: list[str], start: int, separator: str, header: list[str]
) -> list[Device]:
    devices = []
    rows = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    for row in rows:
        cells, place = [cell.strip() for cell in row], f"{path}, line {start + 1 + rows.line_num}"
        if _is_no_device([cell.lower() for cell in cells], header):
            continue
        if any(cells[len(header) :]):
            raise ConfigError(
                f"{place} has more cells than the header. Write decimals with a point."
            )
        named = dict(zip(header, cells, strict=False))
        devices.append(Device(*(_number(named.get(c, ""), f"{place}, {c}") for c in _COLUMNS)))
    if not devices:
        raise ConfigError(f"{path} has no devices. Add a line for each under the header.")
    return devices


def _is_no_device(cells: list[str], header: list[str]) -> bool:
    """An empty row, a comment, the header again, or a spreadsheet's total."""
    filled = [cell for cell in cells if cell]
    if not filled or cells == header or (len(filled) == 1 and filled[0].startswith("#")):
        return True
    return filled[0].rstrip(":") in ("total", "totals", "sum", "average", "mean")


def _number(text: str, place: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ConfigError(
            f"{place}: the comma in '{text}' may mark decimals or thousands. Drop it."
        )
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ConfigError(f"{place}: '{text}' is not a positive number. Write one, such as 2.5.")
    return value
