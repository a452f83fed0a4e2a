"""Reading, validating and splitting annotated datasets. Nothing here imports torch or mmdet."""
