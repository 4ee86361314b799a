"""Rewrites that remove the differences between exporters."""

import numpy as np
import onnx.inliner
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from sparring.networks.onnx_graph import iterate_graphs, prune_graph, replace_nodes

# PyTorch has no 4-bit tensors, and half-precision gradients underflow.
_WIDER_TYPES: dict[int, int] = {
    TensorProto.FLOAT16: TensorProto.FLOAT,
    TensorProto.BFLOAT16: TensorProto.FLOAT,
    TensorProto.INT4: TensorProto.INT8,
    TensorProto.UINT4: TensorProto.UINT8,
}


def normalize_model(model: ModelProto, output_names: list[str]) -> ModelProto:
    """Return a sorted model with one input, the outputs `output_names`, no local functions,
    no Constant nodes and no narrow element types. `model` is modified."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    # Old exporters list the weights among the inputs.
    weights = {tensor.name for tensor in model.graph.initializer}
    (input_name,) = (tensor.name for tensor in model.graph.input if tensor.name not in weights)
    for tensors, names in ((model.graph.input, [input_name]), (model.graph.output, output_names)):
        del tensors[:]
        tensors.extend(map(helper.make_empty_tensor_value_info, names))
    for graph in iterate_graphs(model.graph):
        del graph.value_info[:]
        _extract_constants(graph)
        prune_graph(graph)
        _widen_types(graph)
    return model


def _extract_constants(graph: GraphProto) -> None:
    for node in graph.node:
        if node.op_type == "Constant":
            value = helper.get_attribute_value(node.attribute[0])
            if not isinstance(value, TensorProto):
                dtype = np.float32 if "float" in node.attribute[0].name else np.int64
                value = numpy_helper.from_array(np.array(value, dtype))
            graph.initializer.append(value)
            graph.initializer[-1].name = node.output[0]
    replace_nodes(graph, [node for node in graph.node if node.op_type != "Constant"])


def _widen_types(graph: GraphProto) -> None:
    tensors = list(graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                tensors.append(attribute.t)
            elif (node.op_type, attribute.name) == ("Cast", "to"):
                attribute.i = _WIDER_TYPES.get(attribute.i, attribute.i)
    for tensor in tensors:
        if tensor.data_type in _WIDER_TYPES:
            dtype = helper.tensor_dtype_to_np_dtype(_WIDER_TYPES[tensor.data_type])
            values = numpy_helper.to_array(tensor).astype(dtype)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def rename_tensors(root: GraphProto) -> dict[str, str]:
    """Give every tensor a unique Python identifier, and return the identifiers by old name.

    onnx2fx would map `a.b` and `a/b` to the same attribute.
    """
    identifiers = {"": ""}

    def get_identifier(name: str) -> str:
        return identifiers.setdefault(name, f"tensor_{len(identifiers)}")

    for graph in iterate_graphs(root):
        for tensors in (graph.input, graph.output, graph.initializer):
            for tensor in tensors:
                tensor.name = get_identifier(tensor.name)
        for node in graph.node:
            node.input[:] = map(get_identifier, list(node.input))
            node.output[:] = map(get_identifier, list(node.output))
    return identifiers
