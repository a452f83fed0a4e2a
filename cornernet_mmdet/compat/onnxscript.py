"""Temporary patches that remove repeated work from onnxscript 0.7, without changing the exported graph.

Remove when its pattern matcher takes linear time. Only the export imports this module.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onnxscript import TracedOnnxFunction, ir
from onnxscript.rewriter.pattern import MatchResult, SimplePatternMatcher

from .patching import patch_attribute

_original_match = SimplePatternMatcher.match
# Every torch.onnx.export() reads this property twice for each of several hundred operators, and each read parses the
# operator's source code.
_cached_function_ir = property(functools.cache(vars(TracedOnnxFunction)['function_ir'].fget))


def _match_op_type_first(
    matcher: SimplePatternMatcher, model: ir.Model, graph: ir.Graph | ir.Function, node: ir.Node, **options: Any
) -> MatchResult:
    """Reject a ``node`` whose operator differs from that of the pattern's root, before any other work.

    For a pattern with several outputs, the original method first indexes the entire graph. It is called for every
    node, which makes the optimizer's time quadratic in the node count.
    """
    root_identifier = matcher.pattern.output_nodes[0].op_identifier()  # (domain, op_type, overload)
    if root_identifier is not None and root_identifier[1] != node.op_type:
        return MatchResult().fail()
    return _original_match(matcher, model, graph, node, **options)


@contextmanager
def patch_onnxscript() -> Iterator[None]:
    with (
        patch_attribute(SimplePatternMatcher, 'match', _match_op_type_first),
        patch_attribute(TracedOnnxFunction, 'function_ir', _cached_function_ir),
    ):
        yield
