"""The parts of `triton_attention`: its kernels, their tiles, their launches and their compilation."""
