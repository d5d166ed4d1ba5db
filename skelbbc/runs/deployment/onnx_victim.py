"""A victim that is an ONNX file, within an export: a placeholder while tracing, and then its own graph."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from skelbbc.classifiers.custom.model import CustomModel
from skelbbc.core.black_box import BlackBox
from skelbbc.core.errors import SkelbbcError

if TYPE_CHECKING:  # it is an extra
    from onnx import GraphProto, ModelProto, NodeProto

_DOMAIN = "skelbbc"


class Placeholder(BlackBox):
    """Leaves a node of our own in the traced graph. `inputs` are some that `custom` feeds to the file at `path`."""

    def __init__(self, path: Path, custom: CustomModel, inputs: Tensor) -> None:
        if torch.__version__ < "2.8":
            raise SkelbbcError(f"{path}: merging an ONNX victim into an export needs torch 2.8 or later.")
        assert isinstance(custom.model, BlackBox)
        super().__init__(custom.model.function, usual_item=custom.interface.item or custom.model.usual_item)
        answer = custom.raw(inputs)
        self.path, self.answer_type, self.answer_shape = path, answer.dtype, answer.shape[1:]

    def forward(self, inputs: Tensor) -> dict[object, Tensor]:
        shape = (inputs.shape[0], *self.answer_shape)
        answer = torch.onnx.ops.symbolic(
            f"{_DOMAIN}::Victim", (inputs,), dtype=self.answer_type, shape=shape, version=1
        )
        return {self.usual_item: answer}

    def merged_into(self, model: "ModelProto") -> "ModelProto":
        """`model`, with the victim's graph in the place of each such node."""
        import onnx
        from onnx import inliner, version_converter

        victim = inliner.inline_local_functions(onnx.load(self.path))
        newest = max(_version(each) or 0 for each in (model, victim))
        model, victim = (
            each if _version(each) in (None, newest) else version_converter.convert_version(each, newest)
            for each in (model, victim)
        )
        nodes = []
        for number, node in enumerate(model.graph.node):
            if node.domain != _DOMAIN:
                nodes.append(node)
                continue
            graph = onnx.compose.add_prefix_graph(victim.graph, prefix := f"victim{number}/")
            model.graph.initializer.extend(graph.initializer)
            nodes += _calling(graph, prefix, f"{prefix}{self.usual_item}", node)
        versions = {each.domain: each.version for each in (*victim.opset_import, *model.opset_import)}
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)
        model.ClearField("opset_import")
        model.opset_import.extend(onnx.helper.make_opsetid(*each) for each in versions.items() if each[0] != _DOMAIN)
        model.ir_version = max(model.ir_version, victim.ir_version)
        return model


def _version(model: "ModelProto") -> int | None:
    """Of the standard operators. A model from scikit-learn may use none."""
    return next((int(each.version) for each in model.opset_import if each.domain in ("", "ai.onnx")), None)


def _calling(graph: "GraphProto", prefix: str, output: str, placeholder: "NodeProto") -> list["NodeProto"]:
    """The nodes that do the placeholder's work. A graph with a fixed batch size is run once for each row."""
    from onnx import helper

    weights = {each.name for each in graph.initializer}
    (given,) = (each for each in graph.input if each.name not in weights)
    kind, (inputs,), (answer,) = given.type.tensor_type, placeholder.input, placeholder.output
    if not (fixed := kind.shape.dim[0].dim_value if kind.shape.dim else 0) > 0:
        cast = helper.make_node("Cast", [inputs], [given.name], to=kind.elem_type)
        return [cast, *graph.node, helper.make_node("Identity", [output], [answer])]

    row, cast_row, axis, batch, copies, first, result = (
        f"{prefix}scan/{name}" for name in ("row", "cast", "axis", "batch", "copies", "first", "result")
    )
    body = [
        helper.make_node("Cast", [row], [cast_row], to=kind.elem_type),
        helper.make_node("Constant", [], [axis], value_ints=[0]),
        helper.make_node("Unsqueeze", [cast_row, axis], [batch]),
        helper.make_node("Constant", [], [copies], value_ints=[0] * fixed),
        helper.make_node("Gather", [batch, copies], [given.name]),
        *graph.node,
        helper.make_node("Constant", [], [first], value_int=0),
        helper.make_node("Gather", [output, first], [result]),
    ]
    takes, gives = ([helper.make_empty_tensor_value_info(name)] for name in (row, result))
    return [
        helper.make_node(
            "Scan", [inputs], [answer], body=helper.make_graph(body, prefix, takes, gives), num_scan_inputs=1
        )
    ]
