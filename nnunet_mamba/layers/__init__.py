"""The parts of the networks. Each is written once for 2D and 3D, on tensors shaped (batch, channels, *grid)."""
