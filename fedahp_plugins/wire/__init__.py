"""The codec: quantising, entropy coding and framing. docs/formats.md describes the bytes."""
