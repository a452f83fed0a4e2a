"""The output files of ``cornernet predict``, which are written incrementally."""
