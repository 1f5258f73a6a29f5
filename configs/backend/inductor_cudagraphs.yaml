_target_: gradgauge.backends.cudagraphs.CudaGraphs
