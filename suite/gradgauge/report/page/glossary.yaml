# What each name on the page means. `code` turns a backend on, given `model` and a tuple `args`.
# `serves` says why a row may leave the backend out.
uses:
  training: First derivatives in a training loop, though the loss may take gradients of its own.
  derivatives: Training, and also second derivatives or forward mode around the compiled model.
  per-sample: A gradient for each sample of a batch.
  deployment: Inference that may take gradients of its own, such as forces, from a saved model.
verdicts:
  ok: Compiled code ran, and agreed with eager.
  wrong: A value differs from eager's by more than rounding can explain, and nothing was raised.
  dropped: A gradient that eager has is missing, and nothing was raised.
  spurious: A gradient that eager does not have appears, and nothing was raised.
  error: The backend raised an error.
  crash: The process died.
  timeout: The cell ran out of time.
  not_compiled: The values agree, but only because the backend fell back to eager.
  unavailable: This machine or release of torch cannot run the backend.
  inconclusive: Nothing could be judged, or the probe does not fit the backend.
backends:
  eager:
    what: Plain PyTorch. It is the reference for every verdict and every speed-up.
    code: compiled = model
    serves: Every timing has eager as its baseline, so it needs no square of its own.
  aot_eager:
    what: Dynamo and AOTAutograd, on PyTorch's own kernels.
    code: compiled = torch.compile(model, backend="aot_eager")
    serves: &own_kernels It runs eager's kernels, so it has nothing to gain at a large size.
  inductor:
    what: torch.compile with its default settings.
    code: compiled = torch.compile(model)
  inductor_traced_autograd:
    what: torch.compile, set to keep the model's own autograd.grad in its graph.
    code: |-
      torch._dynamo.config.trace_autograd_ops = True
      compiled = torch.compile(model)
    serves: It differs from inductor only where the model calls autograd itself.
  inductor_cudagraphs:
    what: torch.compile with CUDA graphs.
    code: compiled = torch.compile(model, mode="reduce-overhead")
    serves: &gpu It needs a GPU.
  compiled_autograd:
    what: torch.compile, with each whole backward pass captured too.
    code: |-
      torch._dynamo.config.compiled_autograd = True
      compiled = torch.compile(model)
  precompile:
    what: torch.compiler.precompile, which writes one captured call to files.
  make_fx:
    what: A trace by make_fx, on PyTorch's own kernels.
    code: |-
      from torch.fx.experimental.proxy_tensor import make_fx
      compiled = make_fx(lambda *tensors: model(*tensors))(*args)
    serves: *own_kernels
  make_fx_inductor:
    what: The usual recipe for a model that calls autograd.grad. It traces with make_fx, and compiles the trace.
    code: |-
      from torch.fx.experimental.proxy_tensor import make_fx
      graph = make_fx(lambda *tensors: model(*tensors))(*args)
      for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
          node.replace_all_uses_with(node.args[0])
      graph.recompile()
      compiled = torch.compile(graph, dynamic=False)
  make_fx_cudagraphs:
    what: The recipe of make_fx_inductor, with CUDA graphs.
    code: |-
      from torch.fx.experimental.proxy_tensor import make_fx
      graph = make_fx(lambda *tensors: model(*tensors))(*args)
      for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
          node.replace_all_uses_with(node.args[0])
      graph.recompile()
      compiled = torch.compile(graph, dynamic=False, mode="reduce-overhead")
    serves: *gpu
  aot_inductor:
    what: AOTInductor, on a trace by make_fx. Its results have no backward.
    code: |-
      from torch.fx.experimental.proxy_tensor import make_fx
      program = torch.export.export(make_fx(lambda *tensors: model(*tensors))(*args), args, strict=False)
      compiled = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))
    serves: It cannot serve a model that is trained through its results.
  library:
    what: The way of compiling that the model's own library ships.
    serves: Only MACE and NequIP ship one.
  export:
    what: A graph from torch.export, on PyTorch's own kernels.
    code: compiled = torch.export.export(model, args, strict=False).module()
    serves: *own_kernels
  jit_script:
    what: TorchScript, from the model's source.
    code: compiled = torch.jit.script(model)
    serves: &unfused On a CPU it fuses nothing, so it has nothing to gain at a large size.
  jit_trace:
    what: TorchScript, from a trace.
    code: compiled = torch.jit.trace(model, args)
    serves: *unfused
  fuser_legacy:
    what: TorchScript with its first fuser, under the old executor.
    serves: It needs a model that jit_script accepts.
  fuser_nnc:
    what: TorchScript with the NNC fuser.
    serves: On a CPU its kernels run in a slow interpreter.
  fuser_nvfuser:
    what: TorchScript with nvFuser.
    serves: *gpu
  fuser_onednn:
    what: TorchScript with the oneDNN fuser.
    serves: It fuses only where no gradient is needed.
  tensorrt:
    what: Torch-TensorRT, as a backend of torch.compile.
    serves: *gpu
  tensorrt_aot:
    what: Torch-TensorRT through AOTAutograd, which also converts the backward.
    serves: *gpu
  joint_eager:
    what: This project's gradgauge.compile, on PyTorch's own kernels.
    code: compiled = gradgauge.compile(model, engine="eager")
    serves: It is meant for debugging, and fuses nothing.
  joint_inductor:
    what: This project's gradgauge.compile, which compiles a model together with its derivatives.
    code: compiled = gradgauge.compile(model)
  joint_onnxruntime:
    what: This project's gradgauge.compile, on ONNX Runtime.
    code: compiled = gradgauge.compile(model, engine="onnxruntime")
  joint_tensorrt:
    what: This project's gradgauge.compile, on TensorRT.
    serves: *gpu
  hybrid_onnxruntime:
    what: This project's hybrid route, which runs a model's frozen parts in ONNX Runtime.
    serves: It needs a model with frozen parts.
  hybrid_tensorrt:
    what: This project's hybrid route, which runs a model's frozen parts in TensorRT.
    serves: *gpu
