"""The trainers, and what keeps a run safe."""
