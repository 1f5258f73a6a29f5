_target_: gradgauge.backends.cudagraphs.MakeFxCudaGraphs
mode: reduce-overhead
