_target_: gradgauge.backends.hybrid.HybridBackend
engine: onnxruntime
