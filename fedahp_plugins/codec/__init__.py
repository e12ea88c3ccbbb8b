"""Named tensors in, bytes out. It knows no module, server or plugin."""
