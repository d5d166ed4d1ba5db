"""Writing a traced model in each format, and reading it back."""

import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram

from skelbbc.classifiers.custom.black_boxes import onnx_function
from skelbbc.runs.deployment.onnx_victim import Placeholder

Reloaded = Callable[[Tensor], Tensor]


class Contents(NamedTuple):
    """What goes into a file beside the program."""

    notes: Mapping[str, object]
    input_name: str
    axes: Mapping[int, str]  # the names of the input's axes that may have any size
    victim: Placeholder | None = None


def write_pt2(program: ExportedProgram, path: Path, contents: Contents) -> Reloaded:
    program._example_inputs = None  # they are a person's recorded motion; torch 2.6's setter refuses None
    torch.export.save(program, saved := io.BytesIO(), extra_files={"skelbbc.json": json.dumps(contents.notes)})
    path.write_bytes(saved.getvalue())
    return torch.export.load(io.BytesIO(saved.getvalue())).module()  # loading can run code, so only these bytes


def write_onnx(program: ExportedProgram, path: Path, contents: Contents) -> Reloaded:
    converted = torch.onnx.export(
        program, dynamo=True, verbose=False, input_names=[contents.input_name], output_names=["logits"]
    )
    assert converted is not None
    converted.model.metadata_props["skelbbc"] = json.dumps(contents.notes)
    model = converted.model_proto
    names = {
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param: name for axis, name in contents.axes.items()
    }
    for value in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param and axis.dim_param in names:
                axis.dim_param = names[axis.dim_param]
    path.write_bytes((contents.victim.merged_into(model) if contents.victim else model).SerializeToString())
    run = onnx_function(path)
    return lambda inputs: torch.from_numpy(run(inputs.numpy()))
