_target_: gradgauge.backends.joint.Joint
engine: inductor
cudagraphs: true
