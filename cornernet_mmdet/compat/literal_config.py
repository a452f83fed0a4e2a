"""A Config that is saved without template expansion. Use it through ``compat.copy_as_literal_config``."""

import ast
import copy
import re
from typing import Self

from mmengine.config import Config


class LiteralConfig(Config):
    """Escapes ``{{`` in its text, so that every string is unchanged when the saved file is loaded."""

    @classmethod
    def copy_from(cls, cfg: Config) -> Self:
        """Return a deep copy of ``cfg``, including its file name and source text."""
        literal_cfg = cls()
        literal_cfg.__setstate__(copy.deepcopy(cfg.__getstate__()))
        # mmengine's text is already indented, and yapf takes a second for each of the copies that a run saves.
        object.__setattr__(literal_cfg, '_format_python_code', False)
        return literal_cfg

    @property
    def pretty_text(self) -> str:
        text = re.sub(r'(?m)^(\w+)=', r'\1 = ', super().pretty_text).replace('{{', r'\x7b\x7b')
        ast.parse(text)  # rejects a value that has no literal form, as yapf would
        return f'{text}\n'
