def run(rig):
    raise RuntimeError("CUDA error: an illegal memory access\nwas encountered")
