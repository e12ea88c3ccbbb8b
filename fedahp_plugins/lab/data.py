"""Image data sets as arrays of bytes, (count, channels, height, width), with their labels."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedahp_plugins import ConfigError
from fedahp_plugins.options import nearest

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
_MAX_SIDE_UNASKED = 256


@dataclass(frozen=True)
class Images:
    pixels: NDArray[np.uint8]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Images:
        return Images(self.pixels[index], self.labels[index])


def load(name: str, data_dir: str, image_size: int | None) -> tuple[Images, Images]:
    """The training and test images. A set without a test part gives up a fixed fifth."""
    if name.lower() in _TORCHVISION:
        return _torchvision(name.lower(), data_dir, True), _torchvision(
            name.lower(), data_dir, False
        )
    if name.lower() == "digits":
        return _split(_digits())
    if not Path(name).is_dir():
        choices = nearest(name, [*_TORCHVISION, "digits"])
        raise ConfigError(f"'{name}' is neither a folder nor a data set that we know. {choices}")
    folders = _subfolders(Path(name))
    parts = {key.lower(): path for key, path in folders.items()}
    if "train" not in parts:
        return _split(_folder(Path(name), list(folders), image_size))
    classes = list(_subfolders(parts["train"]))
    train = _folder(parts["train"], classes, image_size)
    for test in "test", "val", "valid", "validation":
        if test in parts:
            return train, _folder(parts[test], classes, train.pixels.shape[-1])
    return _split(train)


def _torchvision(name: str, data_dir: str, train: bool) -> Images:
    from torchvision import datasets

    try:
        found = getattr(datasets, _TORCHVISION[name.lower()])(data_dir, train, download=True)
    except (OSError, RuntimeError) as error:
        raise ConfigError(
            f"{name} is not in '{data_dir}', and downloading it failed ({error}). Point data_dir "
            "at torchvision's files, or data at a folder of images."
        ) from error
    pixels = np.asarray(found.data)
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
    return Images(np.ascontiguousarray(pixels), np.asarray(found.targets, np.int64))


def _digits() -> Images:
    from sklearn.datasets import load_digits

    digits = load_digits()
    doubled = digits.images.repeat(2, 1).repeat(2, 2)  # 16 pixels: the least that the CNN takes
    return Images((doubled[:, None] * 255 / 16).astype(np.uint8), digits.target.astype(np.int64))


def _split(images: Images) -> tuple[Images, Images]:
    order = np.random.default_rng(0).permutation(len(images))
    test = max(len(images) // 5, 1)
    return images[order[test:]], images[order[:test]]


def _is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "__MACOSX"))


def _subfolders(root: Path) -> dict[str, Path]:
    return {p.name: p for p in sorted(root.iterdir()) if p.is_dir() and not _is_hidden(p)}


def _folder(root: Path, classes: list[str], side: int | None) -> Images:
    """One subfolder for each class. Images are cropped square, to the first one's size."""
    from PIL import Image, ImageOps

    found = []
    for name, folder in _subfolders(root).items():
        if name not in classes:
            raise ConfigError(f"{folder} is a class that the training images lack. Remove it.")
        found += [
            (path, classes.index(name))
            for path in sorted(folder.rglob("*"))
            if path.suffix.lower() in Image.registered_extensions() and not _is_hidden(path)
        ]
    if not found:
        raise ConfigError(f"{root} has no images in subfolders. Use one subfolder for each class.")
    pixels = []
    for path, _ in found:
        try:
            with Image.open(path) as opened:
                image = ImageOps.exif_transpose(opened).convert("RGB")
        except OSError as error:
            raise ConfigError(f"{path} cannot be read as an image ({error}). Remove it.") from error
        if side is None and min(image.size) > _MAX_SIDE_UNASKED:
            raise ConfigError(
                f"{path} is {image.size[0]} by {image.size[1]}, and all images are kept in "
                "memory. Set image_size to the side that your model takes."
            )
        side = side or min(image.size)
        pixels.append(np.asarray(ImageOps.fit(image, (side, side))).transpose(2, 0, 1))
    return Images(np.stack(pixels), np.array([label for _, label in found], np.int64))
