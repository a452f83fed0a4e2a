"""Image decoding. Nothing here imports torch or mmdet."""
