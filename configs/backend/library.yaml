_target_: gradgauge.backends.library.LibraryCompile
