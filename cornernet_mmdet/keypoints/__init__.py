"""CornerNet's targets, losses and decoding, as functions on tensors.

Shapes: B images, C classes, F feature channels, an H x W feature map, N padded objects, K peaks, P candidate boxes.
Points are x, y and boxes are x1, y1, x2, y2, in cells of the feature map unless stated otherwise. No shape depends on
the data and no function synchronizes with the device, so all of them can run in a CUDA graph.
"""
