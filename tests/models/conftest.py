from ops.conftest import few_points_are_fused  # noqa: F401
