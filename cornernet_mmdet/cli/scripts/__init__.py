"""The implementations of ``tools/train.py`` and ``tools/test.py``, which take the arguments of MMDetection 3.3's."""
