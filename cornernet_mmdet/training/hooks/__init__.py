"""The hooks that ``train()`` adds to the Runner of rank 0. They appear in no config."""
