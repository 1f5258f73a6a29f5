_target_: gradgauge.backends.joint.Joint
engine: onnxruntime
