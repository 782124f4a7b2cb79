"""From hal's graph to an ONNX Runtime session."""

import re
from typing import Mapping, Sequence

import onnx
import onnxruntime as ort
import torch
from torch.export import Dim

from hal import UnavailableError
from hal.graph import unsupported
from hal.plugin import Executable, IndexRangeError, Request, stage
from hal_ort.operators import is_supported, mended


def to_onnx(request: Request) -> bytes:
    """A model whose first inputs are the weights, so that it holds whatever their values."""
    graph = request.graph()
    missing = [node for node in graph.module.graph.nodes if node.op == "call_function" and not is_supported(node)]
    if missing:
        raise unsupported("ort", dict.fromkeys(missing, ""))
    arguments = (*(weight.read(request.module) for weight in graph.weights), *(request.inputs or ()))
    shapes = (*[()] * len(graph.weights), *(request.symbolic_shapes or [()] * len(request.input_names)))
    varying = [{dim: Dim.AUTO for dim, size in enumerate(shape) if isinstance(size, str)} for shape in shapes]
    with stage("onnx"):
        module, dims = mended(graph.in_dtypes({})).eval(), varying if request.symbolic_shapes else None
        try:
            program = torch.onnx.export(module, arguments, dynamo=True, dynamic_shapes=dims, verbose=False)
        except torch.onnx.OnnxExporterError as error:  # Its own message names no cause.
            raise error.__cause__ or error from None
    assert program is not None
    return bytes(program.model_proto.SerializeToString())


class Session(Executable):
    def __init__(self, request: Request, model: bytes) -> None:
        self._model = model
        self.refresh(request)

    def refresh(self, request: Request) -> bool:
        """The weights become initializers, which ONNX Runtime folds and packs ahead of the calls."""
        model, options = onnx.load_from_string(self._model), ort.SessionOptions()
        for weight in request.graph().weights:
            like, array = model.graph.input.pop(0), weight.read(request.module).cpu().contiguous().numpy()
            tensor = model.graph.initializer.add(name=like.name, data_type=like.type.tensor_type.elem_type)
            tensor.dims[:], tensor.raw_data = array.shape, array.tobytes()
        options.intra_op_num_threads = request.options.threads or 0
        provider = request.device.description if request.device else "CPUExecutionProvider"
        if provider != "CPUExecutionProvider":
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        providers = [(provider, request.options.provider_options)]
        session = ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=False)
        if provider not in session.get_providers():
            raise UnavailableError(f"{provider} did not start", code="sdk-broken", help="see ONNX Runtime's log")
        self._session, self._names = session, [argument.name for argument in model.graph.input]
        return True

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        feed = {name: tensor.cpu().numpy() for name, tensor in zip(self._names, inputs)}
        try:
            return [torch.from_numpy(result) for result in self._session.run(None, feed)]
        except Exception as error:
            if not re.search("invalid ind|out of (data )?(bounds|range)", str(error), re.I):
                raise
            raise IndexRangeError(f"an index is out of range: {error}", help="check the inputs' values") from error

    def save(self) -> Mapping[str, bytes]:
        return {"model.onnx": self._model}

    def close(self) -> None:
        del self._session
