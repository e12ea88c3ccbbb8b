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
_GROUPED = re.compile(r"\+?[1-9]\d{0,2}([.,' \u00a0\u202f\u2019])\d{3}(\1\d{3})*((?!\1)[.,]\d*)?")
_AMBIGUOUS = re.compile(r"\+?[1-9]\d{0,2}([.,])\d{3}")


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
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    rows = [(start + 1 + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    point_is_decimal = _point_is_decimal([cell for _, row in rows for cell in row], separator)
    devices = []
    for number, cells in rows:
        place = f"{path}, line {number}"
        if _is_no_device([cell.lower() for cell in cells], header):
            continue
        last_named = max(index for index, name in enumerate(header) if name)
        if any(cells[last_named + 1 if separator == "," else len(header) :]):
            raise ConfigError(
                f"{place} has more cells than the header. Write decimals with a point."
            )
        named = dict(zip(header, cells, strict=False))
        values = (_number(named.get(c, ""), f"{place}, {c}", point_is_decimal) for c in _COLUMNS)
        devices.append(Device(*values))
    if not devices:
        raise ConfigError(f"{path} has no devices. Add a line for each under the header.")
    return devices


def _is_no_device(cells: list[str], header: list[str]) -> bool:
    """An empty row, a comment, the header again, or a spreadsheet's total."""
    filled = [cell for cell in cells if cell]
    if not filled or cells == header or (len(filled) == 1 and filled[0].startswith("#")):
        return True
    return filled[0].rstrip(":") in ("total", "totals", "sum", "average", "mean")


def _point_is_decimal(cells: list[str], separator: str) -> bool:
    """Where decimals take a comma, a point groups thousands, and commas do not separate cells."""
    plain = [cell for cell in cells if not _AMBIGUOUS.fullmatch(cell)]
    found = [re.fullmatch(r"[-+]?[\d.,' ]*([.,])\d+([eE][-+]?\d+)?", cell) for cell in plain]
    marks = {number[1] for number in found if number and number[0].count(number[1]) == 1}
    return "," not in marks and (separator == "," or "." in marks)


def _number(text: str, place: str, point_is_decimal: bool) -> float:
    digits = text
    if ambiguous := _AMBIGUOUS.fullmatch(text):
        mark = ambiguous[1]
        if mark == "," or not point_is_decimal:
            raise ConfigError(
                f"{place}: '{text}' is ambiguous, since its '{mark}' may mark decimals or "
                f"thousands. Write {text.replace(mark, '')} or {text}0."
            )
    elif grouped := _GROUPED.fullmatch(text):
        digits = text.replace(grouped[1], "")
    try:
        value = float(digits.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ConfigError(f"{place}: '{text}' is not a positive number. Write one, such as 2.5.")
    return value
