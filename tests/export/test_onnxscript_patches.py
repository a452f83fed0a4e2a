"""The onnxscript patches do not change the optimized graph."""

import onnx
import onnxscript.optimizer

from cornernet_mmdet.compat.onnxscript import patch_onnxscript


def optimize_example():
    """Optimize a graph that has a match for a single-output pattern (Transpose) and a multi-output one (Slice)."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        example (float[4, 4] x) => (float[4, 4] negated, float[4, 2] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4}> {
            transposed = Transpose<perm = [1, 0]>(x)
            restored = Transpose<perm = [1, 0]>(transposed)
            negated = Neg(restored)
            right = Slice(x, two, four, one)
            left = Slice(x, zero, two, one)
            y = Add(left, right)
        }
    """)
    return onnxscript.optimizer.optimize(model)


def test_patched_optimizer_produces_identical_graph():
    expected = optimize_example()
    with patch_onnxscript():
        actual = optimize_example()
    assert [node.op_type for node in actual.graph.node] == ['Neg', 'Split', 'Add']
    assert actual == expected
