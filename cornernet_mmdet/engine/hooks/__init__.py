"""The hooks that the Runner adds, or substitutes for those of mmengine."""
