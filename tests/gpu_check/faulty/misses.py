from gpu_check.figure import Figure, MissingError, near


def run(rig):
    yield near("ratio", 0.9, 1, 0.03)
    yield Figure("quotient", float("nan"))
    raise MissingError("a miss is not excused by what the machine lacks later")
