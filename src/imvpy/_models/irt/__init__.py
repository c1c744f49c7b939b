"""Item response theory (IRT) models."""
