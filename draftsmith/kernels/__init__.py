"""Triton kernels, each registered as one torch operator in the `draftsmith` namespace. None has a backward pass.

An operator chooses its launch from shapes alone and reads every length on the device, so a CUDA graph that captured
it stays right when the lengths change. To run them on a CPU, set TRITON_INTERPRET=1 before triton is imported.
That interpreter multiplies matrices of bfloat16 wrongly, without an error, so give it float32 or float16.
"""
