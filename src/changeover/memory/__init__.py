"""Memory that another process can map: CUDA IPC segments and memfd blocks."""
