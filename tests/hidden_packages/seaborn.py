"""On the path of the tests' subprocesses. mmdet would take seconds to import seaborn, which they do not use."""

raise ModuleNotFoundError("No module named 'seaborn'", name='seaborn')
