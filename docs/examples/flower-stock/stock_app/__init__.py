"""An ordinary Flower app: handwritten digits, and a small network."""
