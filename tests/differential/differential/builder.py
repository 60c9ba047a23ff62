"""Writes ONNX graphs, and decides at random how each tensor gets into them."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .draw import Draw
from .dtypes import F32, I4, I64, U4, Array, DType, code

MICROSOFT = "com.microsoft"

# A tensor that is yet to be placed, the name of a value, or an optional input that is left out.
Operand: TypeAlias = Array | str | None
Dims: TypeAlias = Sequence[int | str | None] | None


@dataclass
class Scope:
    """The main graph or a nested one, as far as it is written."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    inputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    outputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    weights: list[onnx.TensorProto] = field(default_factory=list)

    def graph(self) -> onnx.GraphProto:
        return helper.make_graph(self.nodes, "graph", self.inputs, self.outputs, self.weights)


def declare(name: str, dtype: DType, dims: Dims) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, code(dtype), dims)


class Builder(Draw):
    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self.opset = 17
        self.feeds: dict[str, Array] = {}
        self.operators: set[str] = set()
        self._domains: set[str] = set()
        self._scopes = [Scope()]
        self._counter = itertools.count()
        self._constant_share = self.pick(0, 0.3, 0.5, 0.5, 0.8)
        self._symbolic_share = self.pick(0, 0, 0.5, 1)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def place(self, array: Array) -> str:
        """As a constant or as an input."""
        is_constant = array.dtype in (I4, U4) or self.chance(self._constant_share)
        return self.constant(array) if is_constant else self.input(array)

    def input(self, array: Array) -> str:
        name = self.name("x")
        self.feeds[name] = np.array(array, order="C")
        self._scopes[0].inputs.append(declare(name, array.dtype, self.dims(name, array.shape)))
        return name

    def dims(self, name: str, shape: Sequence[int]) -> Dims:
        """A true declaration of `shape`, which may say little."""
        if self._symbolic_share == 1 and self.chance(0.15):
            return None
        return [
            # Inputs share a symbol only where they do have the same size.
            self.pick(f"size{size}", f"{name}_{axis}", None) if self.chance(self._symbolic_share) else size
            for axis, size in enumerate(shape)
        ]

    def constant(self, array: Array) -> str:
        array, name, scope = np.asarray(array), self.name("c"), self._scopes[-1]
        # Before opset 9, `Constant` holds only floats.
        if self.chance(0.7) or self.opset < 9 or array.dtype in (I4, U4) or array.dtype.kind == "V":
            scope.weights.append(self.tensor(array, name))
            return name
        value: dict[str, Any] = {"value": self.tensor(array)}
        if self.opset >= 12 and array.dtype in (F32, I64) and array.ndim < 2 and array.size and self.chance():
            kind = "value_float" if array.dtype == F32 else "value_int"
            value = {kind + "s" * array.ndim: array.tolist()}
        scope.nodes.append(helper.make_node("Constant", [], [name], **value))
        self.operators.add("Constant")
        return name

    def tensor(self, array: Array, name: str = "") -> onnx.TensorProto:
        """With its elements in `raw_data`, or in the field for their type."""
        if self.chance(0.7) or array.size > 200:
            return numpy_helper.from_array(array, name)
        return helper.make_tensor(name, code(array.dtype), array.shape, array.ravel())

    def node(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Adds an operator with one output. Attributes that are `None` are left out."""
        return self.nodes(operator, [True], *operands, **attributes)[0]

    def nodes(
        self, operator: str, wanted: Sequence[bool], *operands: Operand, **attributes: Any
    ) -> list[str]:
        """Adds an operator, such as `Relu` or `com.microsoft.Gelu`. Outputs that are not wanted are ""."""
        domain, _, operator = operator.rpartition(".")
        inputs = ["" if it is None else it if isinstance(it, str) else self.place(it) for it in operands]
        outputs = [self.name("v") if is_wanted else "" for is_wanted in wanted]
        node = helper.make_node(operator, _trimmed(inputs), _trimmed(outputs), domain=domain or None)
        for key, value in attributes.items():
            if value is not None:
                kind = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
                value = self.tensor(value) if isinstance(value, np.ndarray) else value
                node.attribute.append(helper.make_attribute(key, value, attr_type=kind))
        self._scopes[-1].nodes.append(node)
        self._domains.add(domain)
        self.operators.add(operator)
        return outputs

    def with_axes(self, operator: str, x: Operand, axes: Sequence[int], **attributes: Any) -> str:
        """Adds an operator whose constant `axes` turned from an attribute into an input."""
        if self.opset >= (13 if operator in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.node(operator, x, self.constant(np.array(axes, I64)), **attributes)
        return self.node(operator, x, axes=list(axes), **attributes)

    @contextmanager
    def nested(self) -> Iterator[Scope]:
        """Until the block ends, operators and constants go to a nested graph."""
        self._scopes.append(Scope())
        yield self._scopes[-1]
        self._scopes.pop()

    def parameter(self, dtype: DType, dims: Dims) -> str:
        """Adds an input to the nested graph."""
        name = self.name("p")
        self._scopes[-1].inputs.append(declare(name, dtype, dims))
        return name

    def result(self, name: str, dtype: DType, dims: Dims = None) -> None:
        """Adds an output to the nested graph."""
        self._scopes[-1].outputs.append(declare(name, dtype, dims))

    def model(self, outputs: Sequence[str]) -> onnx.ModelProto:
        """Its outputs have no types yet, as ONNX Runtime infers them."""
        graph = self._scopes[0].graph()
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(domain, 1) for domain in self._domains if domain]
        ir_version = max(7, helper.find_min_ir_version_for(opsets[:1]))
        return helper.make_model(graph, opset_imports=opsets, ir_version=min(ir_version, 13))


def _trimmed(names: list[str]) -> list[str]:
    while names and not names[-1]:
        names = names[:-1]
    return names
