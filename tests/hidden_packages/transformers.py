"""On the path of the tests' subprocesses. mmdet would take seconds to import transformers, which they do not use."""

raise ModuleNotFoundError("No module named 'transformers'", name='transformers')
