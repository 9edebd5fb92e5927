"""Ways to make a matrix of at least 128 x 128 hard to round. Each changes it in place, by a `random.Random`."""


def outlier(matrix, rng):
    matrix[rng.randrange(128), rng.randrange(128)] = rng.choice([-1, 1]) * 10 ** rng.uniform(0, 6)


def outlier_column(matrix, rng):
    matrix[:, rng.randrange(128)] = 10 ** rng.uniform(0, 3)


def dead_rows(matrix, rng):
    matrix[: rng.randrange(120)] *= 10 ** rng.uniform(-40, -3)


def dead_columns(matrix, rng):
    matrix[:, : rng.randrange(120)] *= 10 ** rng.uniform(-40, -3)


def constant(matrix, rng):
    matrix.fill_(rng.uniform(0.01, 0.05))


def two_valued(matrix, rng):
    matrix.sign_().mul_(rng.uniform(0.01, 0.05))


def heavy_tails(matrix, rng):
    matrix.mul_((matrix / 0.03).abs() ** rng.uniform(0, 2))


def sparse(matrix, rng):
    matrix.masked_fill_(matrix.abs() < rng.uniform(0, 0.08), 0)


def vanishing(matrix, rng):
    matrix.mul_(10 ** rng.uniform(-39, -12))


DISTORTIONS = [outlier, outlier_column, dead_rows, dead_columns, constant, two_valued, heavy_tails, sparse, vanishing]
